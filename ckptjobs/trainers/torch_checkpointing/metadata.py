"""`metadata.pkl`: how many ranks saved, where each put its file of an item, and how their bare shards fit together."""

import json
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal
from ckptjobs.formats import pickles, sharded_tensors
from ckptjobs.formats.sharded_tensors import Held, Placement
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile, named_by
from ckptjobs.tensors.boxes import Shape, lies_within
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.stored import checked_shape
from ckptjobs.tensors.tiles import Tile
from ckptjobs.trainers.agreement import brief, dotted, section

FILE = "metadata.pkl"
TORCH, SAFETENSORS = "TorchSerialization", "SafetensorsSerialization"

_VERSION = "2.0"
_BY_DCP = "Load it with torch_checkpointing, and save it with torch.distributed.checkpoint."


class ItemFile(NamedTuple):
    item: str
    rank: int
    name: str
    """Its path in the save."""
    serialization: str = TORCH


def is_in(folder: Location) -> bool:
    """Whether the folder's file of this name is `torch_checkpointing`'s."""
    return b"nested_path_to_metadata" in storage.read_bytes(folder / FILE, 1 << 12)


class Metadata:
    """It lists only the items that were given a resharder."""

    def __init__(self, folder: Location) -> None:
        self._file = SourceFile(folder / FILE)
        tree = section(pickles.loads(self._file.whole(limits.PICKLE_BYTES), self._file))
        if tree.get("version") != _VERSION:
            cause = f"its version is {brief(tree.get('version'))}, and we read torch_checkpointing's {_VERSION}"
            raise Refusal(self._file.path, cause, _BY_DCP)
        self.ranks: int = tree.get("world_size", 0)
        self._items = section(tree, "metadata")
        if type(self.ranks) is not int or not 0 < self.ranks <= limits.RANKS:
            raise self._file.damaged(f"its world_size is no count of ranks from 1 to {limits.RANKS}")
        self._shardings: dict[str, dict[str, Any]] = {}

    def files(self) -> list[ItemFile]:
        return [
            self._item_file(item, rank, layout)
            for item in self._items
            for rank, layout in section(self._items, item, "rank_to_layout_info").items()
        ]

    def _item_file(self, item: object, rank: object, layout: object) -> ItemFile:
        if type(item) is not str or type(rank) is not int:
            raise self._file.damaged("it does not list its files by item and rank")
        name = f"{item}_{rank}.pt" if layout is None else str(section(layout).get("file_path"))
        named_by(self._file.path, name)
        return ItemFile(item, rank, name, brief(section(layout, "serialization_format").get("type", TORCH)))

    def _groups(self, item: str, name: str) -> Any:
        """The ranks that hold a tensor, in groups that have one sharding. Keys are nested paths as JSON lists."""
        if item not in self._shardings:
            nested = section(self._items, item, "nested_path_to_metadata")
            self._shardings[item] = {dotted(json.loads(path)): groups for path, groups in nested.items()}
        return self._shardings[item].get(name, ())

    def placed(self, file: ItemFile, name: str, local: Lazy, source: SourceFile) -> Held:
        """A bare shard of a safetensors file, with its place in the whole tensor. One that is not listed is whole."""
        try:
            groups = [group for group in self._groups(file.item, name) if file.rank in group["ranks"]]
            if not groups:
                return sharded_tensors.held_in(local, name, source)
            kind, data = (groups[0]["sharding_metadata"][key] for key in ("type", "data"))
            shape = checked_shape(data["global_shape"], self._file, "shape")
            if kind == "DTensorShardingMetadata":
                return Held(local.dtype, shape, self._on_mesh(data, shape, file.rank, name, local, source))
            if kind == "default_tensor_v1":
                return Held(local.dtype, shape, self._at_offsets(data, local))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError):
            raise self._file.damaged(f"it does not say how the shards of {name} fit together") from None
        raise Refusal(self._file.path, f"{name} is sharded by {brief(kind)}, which we do not know", _BY_DCP)

    def _on_mesh(
        self, data: Mapping[str, Any], shape: Shape, rank: int, name: str, local: Lazy, source: SourceFile
    ) -> list[Tile]:
        mesh = data["mesh_spec"]
        sizes = checked_shape(mesh["mesh_shape"], self._file, "shape")
        if rank not in mesh["mesh_data"]:
            return []
        coordinates = np.unravel_index(mesh["mesh_data"].index(rank), sizes)
        placements = [
            Placement(placement["type"], placement, ranks, int(coordinate))
            for placement, ranks, coordinate in zip(data["placements"], sizes, coordinates, strict=True)
        ]
        return sharded_tensors.tiles_of(local, shape, placements, name, source)

    def _at_offsets(self, data: Mapping[str, Any], local: Lazy) -> list[Tile]:
        tiles = []
        for box in zip(data["global_offsets"], data["local_offsets"], data["local_sizes"], strict=True):
            start, inner, size = (checked_shape(counts, self._file, "offsets") for counts in box)
            if not lies_within(inner, size, local.shape):
                raise ValueError
            if prod(size):
                tiles.append((start, local.crop(inner, size)))
        return tiles
