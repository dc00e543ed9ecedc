"""A DCP folder's `.metadata`, pickled as its entries are added. As objects, they would take ten times the memory."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from ckptjobs.formats import pickles
from ckptjobs.formats.pickles import instance, named
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import DType

_METADATA = "torch.distributed.checkpoint.metadata"


def _opcodes(value: Any) -> bytes:
    return pickles.fragment(value, lambda _: None)


def _plain(value: int | str) -> bytes:
    """As `_opcodes`, but quick."""
    if not isinstance(value, str):
        return pickle.dumps(int(value), 2)[2:-1]
    data = value.encode(errors="surrogatepass")
    return pickle.SHORT_BINUNICODE + bytes([len(data)]) + data if len(data) < 256 else _opcodes(value)


def _tuple(items: Sequence[bytes]) -> bytes:
    short = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
    return b"".join([*items, short[len(items)]] if len(items) < len(short) else [pickle.MARK, *items, pickle.TUPLE])


def _dict(items: Iterable[bytes | bytearray]) -> bytes:
    """Each item is a key and its value."""
    return b"".join([pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS])


def _properties(dtype: DType) -> bytes:
    layout = named("torch.serialization", "_get_layout")("torch.strided")
    contiguous = named(_METADATA, "_MEM_FORMAT_ENCODING")(0)
    state = named("torch", dtype.name), layout, False, contiguous, False
    return _opcodes(instance(_METADATA, "TensorProperties", state))


class IndexWriter:
    """Values that recur are put in the pickle's memo before all else, so the entries may come in any order."""

    def __init__(self) -> None:
        self._memo: list[bytes] = []
        self._entries: dict[str, bytes] = {}
        self._places = bytearray()
        self._text = cache(lambda text: self._memoized(_plain(text)))
        self._class = cache(lambda name, module=_METADATA: self._memoized(_opcodes(named(module, name))))
        self._shape = cache(lambda shape: self._memoized(self._size(shape)))
        self._properties = cache(lambda dtype: self._memoized(_properties(dtype)))

    def _memoized(self, opcodes: bytes) -> bytes:
        """Gives the opcodes that fetch it."""
        index = len(self._memo)
        self._memo.append(opcodes + pickle.MEMOIZE + pickle.POP)
        return pickle.BINGET + bytes([index]) if index < 256 else pickle.LONG_BINGET + index.to_bytes(4, "little")

    def _size(self, counts: Shape) -> bytes:
        return self._class("Size", "torch") + _tuple(list(map(_plain, counts))) + pickle.TUPLE1 + pickle.REDUCE

    def _object(self, kind: bytes, **fields: bytes) -> bytes:
        items = [self._text(name) + value for name, value in fields.items()]
        return kind + pickle.EMPTY_TUPLE + pickle.NEWOBJ + _dict(items) + pickle.BUILD

    def add_tensor(self, name: str, dtype: DType, shape: Shape, chunks: Iterable[tuple[Shape, Shape]]) -> None:
        kind = self._class("ChunkStorageMetadata")
        boxes = [self._object(kind, offsets=self._size(at), sizes=self._shape(size)) for at, size in chunks]
        self._entries[name] = self._object(
            self._class("TensorStorageMetadata"),
            properties=self._properties(dtype),
            size=self._shape(shape),
            chunks=b"".join([pickle.MARK, *boxes, pickle.LIST]),
        )

    def add_object(self, name: str) -> None:
        self._entries[name] = self._class("BytesStorageMetadata") + pickle.EMPTY_TUPLE + pickle.NEWOBJ

    def add_place(self, name: str, chunk: tuple[int, Shape] | None, file: str, start: int, size: int) -> None:
        """`chunk` is a tensor's chunk's number and offsets."""
        key = {"index": _plain(chunk[0]), "offset": self._size(chunk[1])} if chunk else {"index": pickle.NONE}
        self._places += self._object(self._class("MetadataIndex"), fqn=self._text(name), **key)
        kind = self._class("_StorageInfo", "torch.distributed.checkpoint.filesystem")
        self._places += self._object(kind, relative_path=self._text(file), offset=_plain(start), length=_plain(size))

    def pickled(self, paths: Mapping[str, tuple[str | int, ...]] | None) -> bytes:
        """`paths` are the keys that lead to each entry in the nested state dict. By default that is its name alone."""
        keys = paths.items() if paths else ((name, (name,)) for name in self._entries)
        metadata = self._object(
            self._class("Metadata"),
            state_dict_metadata=_dict(self._text(name) + entry for name, entry in self._entries.items()),
            planner_data=_dict(self._text(name) + _tuple(list(map(self._text, path))) for name, path in keys),
            storage_data=_dict([self._places]),
            storage_meta=pickle.NONE,
            version=_plain("1.0.0"),
        )
        return b"".join([pickle.PROTO, b"\x04", *self._memo, metadata, pickle.STOP])
