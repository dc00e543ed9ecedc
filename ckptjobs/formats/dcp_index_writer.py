"""A DCP folder's `.metadata`, pickled as its entries are added. As objects, they would take ten times the memory."""

import pickle
import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from ckptjobs.formats import pickles
from ckptjobs.formats.pickles import instance, named
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import DType

_METADATA = "torch.distributed.checkpoint.metadata"
_FILE_SYSTEM = "torch.distributed.checkpoint.filesystem"
_BININT = struct.Struct("<ci")

Place = tuple[str, int, int]
"""A data file's name, and a start and a size in it."""


def _opcodes(value: Any) -> bytes:
    return pickles.fragment(value, lambda _: None)


def _integer(value: int) -> bytes:
    return _BININT.pack(pickle.BININT, value) if 0 <= value < 1 << 31 else _opcodes(int(value))


def _key(value: str | int) -> bytes:
    """As `_opcodes`, but quick."""
    if not isinstance(value, str):
        return _integer(value)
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
        self._text = cache(lambda text: self._memoized(_key(text)))
        self._shape = cache(lambda shape: self._memoized(self._size(shape)))
        self._properties = cache(lambda dtype: self._memoized(_properties(dtype)))
        self._size_class = self._memoized(_opcodes(named("torch", "Size")))
        self._box = self._template("ChunkStorageMetadata", "offsets", "sizes")
        self._tensor = self._template("TensorStorageMetadata", "properties", "size", "chunks")
        self._no_tensor = self._template("BytesStorageMetadata") % ()
        self._chunk_key = self._template("MetadataIndex", "fqn", "index", "offset")
        self._object_key = self._template("MetadataIndex", "fqn", "index")
        self._place = self._template("_StorageInfo", "relative_path", "offset", "length", module=_FILE_SYSTEM)

    def _memoized(self, opcodes: bytes) -> bytes:
        """Gives the opcodes that fetch it."""
        index = len(self._memo)
        self._memo.append(opcodes + pickle.MEMOIZE + pickle.POP)
        return pickle.BINGET + bytes([index]) if index < 256 else _BININT.pack(pickle.LONG_BINGET, index)

    def _template(self, name: str, *fields: str, module: str = _METADATA) -> bytes:
        """The opcodes of an object of this class, with a `%b` for each field's value."""
        kind, *keys = self._memoized(_opcodes(named(module, name))), *map(self._text, fields)
        state = _dict(key.replace(b"%", b"%%") + b"%b" for key in keys) + pickle.BUILD if keys else b""
        return kind.replace(b"%", b"%%") + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state

    def _size(self, counts: Shape) -> bytes:
        return self._size_class + _tuple(list(map(_integer, counts))) + pickle.TUPLE1 + pickle.REDUCE

    def add_tensor(self, name: str, dtype: DType, shape: Shape, chunks: Iterable[tuple[Shape, Shape, Place]]) -> None:
        """Each chunk has its offsets, its shape and its place."""
        boxes = bytearray(pickle.MARK)
        for number, (start, size, place) in enumerate(chunks):
            offsets = self._size(start)
            boxes += self._box % (offsets, self._shape(size))
            self._add_place(self._chunk_key % (self._text(name), _integer(number), offsets), *place)
        self._entries[name] = self._tensor % (self._properties(dtype), self._shape(shape), boxes + pickle.LIST)

    def add_object(self, name: str, place: Place) -> None:
        self._entries[name] = self._no_tensor
        self._add_place(self._object_key % (self._text(name), pickle.NONE), *place)

    def _add_place(self, key: bytes, file: str, start: int, size: int) -> None:
        self._places += key + self._place % (self._text(file), _integer(start), _integer(size))

    def pickled(self, paths: Mapping[str, tuple[str | int, ...]] | None) -> bytes:
        """`paths` are the keys that lead to each entry in the nested state dict. By default that is its name alone."""
        keys = paths.items() if paths else ((name, (name,)) for name in self._entries)
        fields = {
            "state_dict_metadata": _dict(self._text(name) + entry for name, entry in self._entries.items()),
            "planner_data": _dict(self._text(name) + _tuple(list(map(self._text, path))) for name, path in keys),
            "storage_data": _dict([self._places]),
            "storage_meta": pickle.NONE,
            "version": _key("1.0.0"),
        }
        metadata = self._template("Metadata", *fields) % tuple(fields.values())
        return b"".join([pickle.PROTO, b"\x04", *self._memo, metadata, pickle.STOP])
