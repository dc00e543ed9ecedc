"""verl's FSDP checkpoints: each rank's `state_dict()` of DTensors in a `torch.save` file of its own."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.lazy import Lazy, Shape
from ckptjobs.core.sources import RESTORE, SourceFile, read_json
from ckptjobs.core.stored import checked_shape
from ckptjobs.core.tiles import Tile, assemble
from ckptjobs.formats import torch_file
from ckptjobs.formats.pickles import Foreign, attributes, name_of

_RANK_FILE = re.compile(r"model_world_size_([0-9]+)_rank_[0-9]+\.pt")


class _Shard(NamedTuple):
    local: Lazy
    whole: Shape
    cuts: tuple[int | None, ...] = ()
    """For each axis of the mesh, the tensor's axis that it cuts, or None where it replicates."""
    coordinates: Shape = ()


class Checkpoint(NamedTuple):
    tensors: dict[str, Lazy]
    copies: dict[str, list[Lazy]]
    """The same tensors as further replicas hold them."""
    ranks: int


def world_sizes(names: Iterable[str]) -> set[int]:
    return {int(found[1]) for found in map(_RANK_FILE.fullmatch, names) if found}


def _shard(name: str, value: Any, file: SourceFile) -> _Shard:
    if isinstance(value, Lazy):
        return _Shard(value, value.shape)
    fix = "Merge it with verl's model merger."
    if not (isinstance(value, Foreign) and len(value.args) == 4 and name_of(value.args[1]) == "DTensor"):
        raise Refusal(file.path, f"{name} is neither a tensor nor a DTensor", fix)
    state = value.args[3]
    state = state if isinstance(state, dict) else state[-1] if isinstance(state, tuple) and state else None
    try:
        local, spec = state["_local_tensor"], attributes(state["_spec"])  # type: ignore[index]
        whole = checked_shape(value.args[2][2], file, "shape")
        coordinates = checked_shape(attributes(spec["mesh"])["_coordinate_on_dim"], file, "offsets")
        kinds = [name_of(placement) for placement in spec["placements"]]
        if others := set(kinds) - {"Shard", "Replicate"}:
            raise Refusal(file.path, f"{name} has a placement that we cannot read: {some(others)}", fix)
        axes = range(len(whole))
        cuts = tuple(axes[attributes(p)["dim"]] if name_of(p) == "Shard" else None for p in spec["placements"])
    except (KeyError, IndexError, TypeError):
        raise file.damaged(f"the DTensor {name} is damaged") from None
    if not isinstance(local, Lazy) or len(cuts) != len(coordinates):
        raise file.damaged(f"the DTensor {name} is damaged")
    return _Shard(local, whole, cuts, coordinates)


def _replicas(name: str, shards: list[_Shard], folder: Path) -> list[Lazy]:
    first = shards[0]
    if any((shard.whole, shard.cuts) != (first.whole, first.cuts) for shard in shards):
        raise Refusal(folder, f"the ranks disagree on the shape or placement of {name}", RESTORE)
    if not first.cuts:
        return [shard.local for shard in shards]
    mesh = [max(column) + 1 for column in zip(*(shard.coordinates for shard in shards), strict=True)]
    replicas: dict[Shape, dict[Shape, Tile]] = {}
    for shard in shards:
        start, size = [0] * len(first.whole), list(first.whole)
        for axis, ranks, place in zip(shard.cuts, mesh, shard.coordinates, strict=True):
            if axis is not None:  # as torch.chunk cuts: the last shards are short or empty
                step = -(-size[axis] // ranks)
                start[axis] += step * place
                size[axis] = max(0, min(step, size[axis] - step * place))
        replica = tuple(place for axis, place in zip(shard.cuts, shard.coordinates, strict=True) if axis is None)
        replicas.setdefault(replica, {}).setdefault(shard.coordinates, (tuple(start), shard.local))
    return [assemble(first.local.dtype, first.whole, [*tiles.values()], folder, name) for tiles in replicas.values()]


def read(folder: Path, names: Iterable[str]) -> Checkpoint:
    sizes = world_sizes(names)
    if len(sizes) > 1 and (folder / "fsdp_config.json").exists():
        sizes = {size for size in sizes if size == read_json(folder / "fsdp_config.json").get("world_size")}
    if len(sizes) != 1 or not 0 < (ranks := min(sizes)) <= limits.RANKS:
        cause = f"its rank files do not give one world size from 1 to {limits.RANKS}: {some(world_sizes(names))}"
        raise Refusal(folder, cause, "Remove the files of the older save.")
    paths = [folder / f"model_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
    if missing := [path.name for path in paths if not path.exists()]:
        raise Refusal(folder, f"saved on {ranks} ranks, but these files are missing: {some(missing)}", RESTORE)
    shards: dict[str, list[_Shard]] = {}
    for path in paths:
        file, tree = SourceFile(path), torch_file.read(path).tree
        if not isinstance(tree, dict) or not all(type(name) is str for name in tree):
            raise file.damaged("it is not a model's state dict")
        if shards and (odd := shards.keys() ^ tree.keys()):
            raise file.damaged(f"it differs from rank 0 in having or lacking {some(sorted(odd))}")
        for name, value in tree.items():
            shards.setdefault(name, []).append(_shard(name, value, file))
    found = {name: _replicas(name, parts, folder) for name, parts in shards.items()}
    return Checkpoint(
        {name: each[0] for name, each in found.items()}, {n: each[1:] for n, each in found.items()}, ranks
    )
