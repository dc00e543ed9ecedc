"""What rank 0 reads from: a DCP folder through our own lazy tensors, or any other `StorageReader`."""

import io
from abc import ABC, abstractmethod
from collections.abc import Collection
from math import prod
from pathlib import Path

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import StorageReader

from ckptjobs.core.errors import Refusal
from ckptjobs.engine import copier
from ckptjobs.formats import dcp
from ckptjobs.live.shards import window
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE, require_unchanged, watching
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.boxes import Shape, regions
from ckptjobs.tensors.dtypes import Array, DType
from ckptjobs.tensors.lazy import Held, Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.tiles import assemble

_SLAB = 128 << 20  # most readers load a whole chunk for any part of it, so ask them seldom


class Storage(ABC):
    where: str
    tensors: Collection[str]
    objects: Collection[str]
    threads: int
    """How many may read at once."""

    @abstractmethod
    def tensor(self, name: str, wanted: DType | None) -> Lazy:
        """`wanted` is the dtype that the ranks hold it in, if they agree. The result may have another."""

    @abstractmethod
    def raw(self, name: str) -> bytes:
        """One of `objects`, as `torch.save` wrote it."""

    @abstractmethod
    def finish(self) -> None:
        """All has been read."""


class _Folder(Storage):
    def __init__(self, folder: Location) -> None:
        with watching() as self._files:
            self._saved = dcp.Contents(folder)
        self.where, self.tensors, self.objects = str(folder), self._saved, set(self._saved.objects)
        self.threads = copier.default_workers()

    def tensor(self, name: str, wanted: DType | None) -> Lazy:
        return self._saved[name]

    def raw(self, name: str) -> bytes:
        return self._saved.raw(name)

    def finish(self) -> None:
        require_unchanged(self._files)


class _Catcher(DefaultLoadPlanner):
    """Takes what a reader delivers for one request. Values that are no tensors stay bytes."""

    def __init__(self, metadata: Metadata, name: str, into: torch.Tensor) -> None:
        super().__init__()
        self.metadata, self.state_dict, self.is_coordinator = metadata, {name: into}, True
        self.into, self.raw = into, b""

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return window(self.into, tuple(read_item.dest_offsets), tuple(read_item.lengths))

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.raw = value.read()


class _Slab(Lazy):
    __slots__ = ("corner", "name", "storage")

    def __init__(self, storage: "_Foreign", name: str, dtype: DType, corner: Shape, shape: Shape) -> None:
        self.storage, self.name, self.dtype, self.corner, self.shape = storage, name, dtype, corner, shape

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        self.storage.loaded(self).fill(start, out, reader)


class _Foreign(Storage):
    threads = 1

    def __init__(self, reader: StorageReader) -> None:
        self._reader, self._metadata = reader, reader.read_metadata()
        reader.set_up_storage_reader(self._metadata, True)
        entries = self._metadata.state_dict_metadata
        self._entries = {name: entry for name, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
        self.where = str(getattr(reader, "path", type(reader).__name__))
        self.tensors, self.objects = self._entries.keys(), entries.keys() - self._entries.keys()
        self._last: dict[_Slab, Lazy] = {}

    def tensor(self, name: str, wanted: DType | None) -> Lazy:
        # A reader that dequantises delivers other values than its metadata's dtype can hold.
        entry = self._entries[name]
        dtype, shape = wanted or dtypes.BY_NAME.get(dtype_name(entry.properties.dtype)), tuple(entry.size)
        if dtype is None:
            cause = f"{name} has dtype {entry.properties.dtype}, which we cannot send"
            raise Refusal(self.where, cause, f"The dtypes that work are {', '.join(dtypes.BY_NAME)}.")
        slabs = [(at, _Slab(self, name, dtype, at, size)) for at, size in regions(shape, _SLAB // dtype.size)]
        return assemble(dtype, shape, slabs, Path(self.where), name)

    def _ask(self, name: str, items: list[ReadItem], into: torch.Tensor) -> _Catcher:
        catcher = _Catcher(self._metadata, name, into)
        [plan] = self._reader.prepare_global_plan([self._reader.prepare_local_plan(LoadPlan(items))])
        try:
            self._reader.read_data(plan, catcher).wait()
        except Exception as error:
            notes = vars(error).setdefault("__notes__", [])  # `add_note`, which Python 3.10 lacks
            notes.append(f"while reading {name} from {self.where}")
            raise
        return catcher

    def loaded(self, slab: _Slab) -> Lazy:
        if slab not in self._last:
            self._last.clear()
            box = ChunkStorageMetadata(torch.Size(slab.corner), torch.Size(slab.shape))
            items = create_read_items_for_chunk_list(slab.name, self._entries[slab.name], [box])
            items = [item for item in items if prod(item.lengths)]
            if sum(prod(size) for _, size in {(item.dest_offsets, item.lengths) for item in items}) != prod(slab.shape):
                raise Refusal(self.where, f"the chunks of {slab.name} overlap or leave a gap", RESTORE)
            data = torch.empty(slab.nbytes, dtype=torch.uint8, device="cpu")
            self._ask(slab.name, items, data.view(getattr(torch, slab.dtype.name)).view(slab.shape))
            self._last[slab] = Held(data.numpy().view(slab.dtype.raw).reshape(slab.shape), slab.dtype)
        return self._last[slab]

    def raw(self, name: str) -> bytes:
        index, zero = MetadataIndex(name), torch.Size([0])
        item = ReadItem(LoadItemType.BYTE_IO, index, zero, index, zero, zero)
        return self._ask(name, [item], torch.empty(0)).raw

    def finish(self) -> None:
        self._last.clear()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class LocationReader(FileSystemReader):
    """Names a checkpoint in any of our stores, for `open_storage` alone."""

    def __init__(self, folder: Location) -> None:
        super().__init__(str(folder))
        self.folder = folder


def open_storage(reader: StorageReader) -> Storage:
    """A subclass of `FileSystemReader` may read another format or another place, so it is asked like any other."""
    if isinstance(reader, LocationReader):
        return _Folder(reader.folder)
    return _Folder(Path(reader.path)) if type(reader) is FileSystemReader else _Foreign(reader)
