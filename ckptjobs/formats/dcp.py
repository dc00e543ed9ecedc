"""Reading a PyTorch distributed checkpoint: its index at once, and each chunk's own header when it is first needed."""

import marshal
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.formats import dcp_index, pickles, torch_file
from ckptjobs.formats.dcp_chunk import Chunk
from ckptjobs.formats.dcp_index import Box, Key, Place, seen_as
from ckptjobs.formats.pickles import attributes
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE, Record, SourceFile, named_by
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.stored import checked_shape, checked_shapes
from ckptjobs.tensors.tiles import Tile, assemble

INDEX = ".metadata"
_INDEX_NAME = re.compile(r"(__[0-9]+)?\.metadata")


class Header(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size


def index_names(names: Sequence[str]) -> list[str]:
    """Of a folder's names, the index, and each rank's own where ranks saved without talking to each other."""
    return list(filter(_INDEX_NAME.fullmatch, names))


def is_among(names: Sequence[str]) -> bool:
    """Whether a folder with these names is DCP, finished or not."""
    return bool(index_names(names)) or any(name.endswith(".distcp") for name in names)


class Contents(Mapping[str, Lazy]):
    """The tensors by name. A tensor's chunks are checked when it is looked up, so dropped ones never are."""

    def __init__(self, folder: Location) -> None:
        names = storage.names(folder)
        indexes = [INDEX] if INDEX in names else sorted(index_names(names), key=natural)
        if not indexes:
            raise Refusal(folder, f"it has no {INDEX}, so the save did not finish or this is no DCP folder", RESTORE)
        self.folder = folder
        self.objects: dict[str, Place | None] = {}
        """By name, the values that are no tensors."""
        self.paths: dict[str, tuple[Any, ...]] = {}
        """Name -> the keys that led to it in the nested state dict, where the index gives others than the name."""
        self._entries: dict[str, list[dict[str, Any]]] = {}
        self._places: dict[str, dict[Shape, Place]] = defaultdict(dict)
        """By name and offsets. Each has been checked, and its `file` is a `SourceFile`."""
        self._files: set[Location] = set()
        self._chunks: dict[str, tuple[bytes, list[Lazy]]] = {}
        """Offsets, packed, and chunks. They replace a tensor's boxes and places, which take three times the memory."""
        self._tensors: dict[str, Lazy] = {}
        self._repeated: list[tuple[str, Shape, Place]] = []
        for name in indexes:
            self._index = SourceFile(folder / name)
            self._add(dcp_index.read(self._index))

    def _add(self, metadata: dict[str, Any]) -> None:
        index = self._index
        entries, places = metadata.get("state_dict_metadata"), metadata.get("storage_data")
        if not isinstance(entries, dict) or not isinstance(places, dict) or not all(type(n) is str for n in entries):
            raise index.damaged("this is not the index of a DCP checkpoint")
        if len(entries) > limits.TENSORS or len(places) > limits.CHUNKS:
            raise index.damaged(f"it lists more than {limits.TENSORS} tensors or {limits.CHUNKS} chunks")
        for name, entry in entries.items():
            if fields := attributes(entry):
                self._entries.setdefault(name, []).append(fields)
            elif name not in self._entries:
                self.objects.setdefault(name)
        if isinstance(paths := metadata.get("planner_data"), dict):
            self.paths |= {name: path for name, path in paths.items() if isinstance(path, tuple) and path != (name,)}
        metadata.clear()
        del entries, paths  # so that the places can have their memory
        self._add_places(seen_as(Key, places), seen_as(Place, places.values()))

    def _add_places(self, keys: list[Key], places: list[Place]) -> None:
        if not dcp_index.are_sound(keys, places):
            raise self._index.damaged("the place of one of its chunks is damaged")
        ends = dict.fromkeys([place.file for place in places], 0)
        for place in places:
            if place.start + place.size > ends[place.file]:
                ends[place.file] = place.start + place.size
        files = _data_files(self._index.path, ends)
        self._files |= {file.path for file in files.values()}
        all_offsets = checked_shapes([key.offsets for key in keys], self._index, "offsets")
        for key, offsets, place in zip(keys, all_offsets, places, strict=True):
            place.file = files.get(place.file, place.file)  # two keys may share a place
            if not offsets and key.name in self.objects:
                self.objects[key.name] = self.objects[key.name] or place
            elif self._places[key.name].setdefault(offsets, place) is not place:
                self._repeated.append((key.name, offsets, place))

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def header(self, name: str) -> Header:
        entry = self._entries[name][0]
        properties = entry.get("properties")
        state = properties.state if isinstance(properties, pickles.Foreign) else None
        dtype = state[0] if isinstance(state, tuple) and state else attributes(properties).get("dtype")
        return Header(
            torch_file.dtype_named(dtype, self._index), checked_shape(entry.get("size"), self._index, "shape")
        )

    def headers(self) -> dict[str, Header]:
        """Dtypes and shapes, without looking at any chunk."""
        return {name: self.header(name) for name in self}

    def replicas(self) -> Iterator[tuple[str, Lazy, Lazy]]:
        """Ranks with an index each all save what they replicate. Gives the name, the chunk used, and the other."""
        by_offsets = cache(lambda name: dict(self.chunks(name)))
        for name, offsets, place in self._repeated:
            if name in self and (used := by_offsets(name).get(offsets)):
                yield name, used, _chunk(name, used.dtype, used.shape, place)

    def _boxes(self, name: str) -> list[tuple[Shape, Shape]]:
        """The offsets and shape of each chunk. Replicas, which several indexes may list, count once."""
        found: dict[tuple[Shape, Shape], None] = {}
        for entry in self._entries[name]:
            chunks = entry.get("chunks")
            if not isinstance(chunks, list):
                raise self._index.damaged(f"the chunks of {name} are damaged")
            boxes = seen_as(Box, chunks)
            offsets = checked_shapes([getattr(box, "offsets", None) for box in boxes], self._index, "offsets")
            shapes = checked_shapes([getattr(box, "sizes", None) for box in boxes], self._index, "shape")
            found |= dict.fromkeys(zip(offsets, shapes, strict=True))
        return list(found)

    def __getitem__(self, name: str) -> Lazy:
        if name not in self._tensors:
            dtype, shape = self.header(name)
            self._tensors[name] = assemble(dtype, shape, self._tiles(name, dtype), self._index.path, name)
        return self._tensors[name]

    def chunks(self, name: str) -> list[Tile]:
        """Each with its offsets, and not yet compared with the tensor's shape."""
        return self._tiles(name, self.header(name).dtype)

    def _tiles(self, name: str, dtype: DType) -> list[Tile]:
        if name in self._chunks:
            packed, chunks = self._chunks[name]
            return list(zip(marshal.loads(packed), chunks, strict=True))
        boxes = [(at, shape) for at, shape in self._boxes(name) if 0 not in shape]
        chunks = [_chunk(name, dtype, shape, self._place(name, at)) for at, shape in boxes]
        offsets = [at for at, _ in boxes]
        self._chunks[name] = marshal.dumps(offsets), chunks
        self._places.pop(name, None)
        self._entries[name] = [self._entries[name][0] | {"chunks": None}]
        return list(zip(offsets, chunks, strict=True))

    def _place(self, name: str, offsets: Shape) -> Place:
        place = self.objects[name] if not offsets and name in self.objects else self._places[name].get(offsets)
        if place is None:
            raise self._index.damaged(f"it does not say where the chunk of {name} at {list(offsets)} is stored")
        if place.transformed:
            fix = "Load it with torch.distributed.checkpoint and save it without extensions."
            raise Refusal(place.file.path, f"{name} was saved through a stream extension such as zstd", fix)
        return place

    def _record(self, name: str) -> Record:
        place = self._place(name, ())
        return Record(place.file, place.start, place.size, name=name)

    def load(self, name: str) -> Any:
        """One of `objects`, as a tree of `torch_file`. No code runs."""
        with Reader() as reader:
            return torch_file.read_record(self._record(name), reader).tree

    def raw(self, name: str) -> bytes:
        """One of `objects`, as `torch.save` wrote it."""
        where = self._record(name)
        where.file.require_within(where.size, limits.PICKLE_BYTES, name)
        with Reader() as reader:
            return reader.bytes_at(where.file, where.start, where.size)

    @property
    def writers(self) -> int:
        """How many ranks wrote data."""
        return len({path.name.rpartition("_")[0] for path in self._files})


def _chunk(name: str, dtype: DType, shape: Shape, place: Place) -> Lazy:
    return Chunk(dtype, shape, place.file, place.start, place.size, name)


def _data_files(index: Location, ends: Mapping[str, int]) -> dict[str, SourceFile]:
    paths = {name: named_by(index, name) for name in sorted(ends, key=natural)}
    found = overlapped(storage.exists, paths.values())
    if missing := [name for name, exists in zip(paths, found, strict=True) if not exists]:
        raise Refusal(index.parent, f"{index.name} names files that are missing: {some(missing)}", RESTORE)
    files = dict(zip(paths, overlapped(SourceFile, paths.values()), strict=True))
    short = [f"{name} ({file.size} of {ends[name]} bytes)" for name, file in files.items() if file.size < ends[name]]
    if short:
        raise Refusal(index.parent, f"these files are cut short: {some(short)}", RESTORE)
    return files
