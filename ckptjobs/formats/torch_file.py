"""What `torch.save` writes, read into a tree whose tensors are lazy, and such a tree laid out as a file.

In a tree, dicts, lists, tuples and scalars are themselves, a tensor is a `Lazy`, and all else is a `pickles.Foreign`.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from pathlib import Path
from pickle import PicklingError
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.plan import File, Part
from ckptjobs.formats import pickle_scan, pickles, zips
from ckptjobs.formats.pickles import named
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import Record, SourceFile
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.stored import Stored, checked_shape, row_strides

_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_LONGEST_HEAD = 2048
_KEY = "\0key\0"
_SUBCLASS = "_rebuild_from_type_v2"

# torchao's wrappers that quantise a weight on the fly -> the attribute that holds the weight itself.
_FULL_PRECISION_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "WeightWithDelayedFloat8CastTensor": "_tensor",
    "WeightWithStaticFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "ScaledGroupedMMTensor": "_data",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
}


class Saved(Stored):
    """A tensor of a tree that was read, with what the pickle says of it besides its place."""

    __slots__ = ("parameter", "requires_grad")
    parameter: bool
    requires_grad: bool

    def __setstate__(self, state: object) -> None:
        raise ValueError("it sets attributes on a tensor")


@dataclass(frozen=True)
class TorchFile:
    tree: Any
    protocol: int
    """Write the tree back with this: stand-ins keep the names that this protocol uses."""
    saved_as: str = ""
    """The name that `torch.save` was given, less its folder and suffix. The format from before torch 1.6 has none."""


class _Storage(NamedTuple):
    record: Record
    dtype: DType


def _tree(data: bytes, file: SourceFile, record_of: Callable[[str, int], Record]) -> Any:
    """Unpickle. `record_of(key, size)` finds a storage's bytes."""
    record_of = functools.cache(record_of)

    def storage(key: Any) -> _Storage:
        kind, dtype = pickles.name_of(key[1]), dtypes.BY_STORAGE.get(pickles.name_of(key[1]), dtypes.UINT8)
        if kind not in (dtype.storage, "UntypedStorage") or type(key[4]) is not int or any(key[5:]):
            cause = f"it holds a storage of the class {kind[:100]}, which we cannot read"
            raise Refusal(file.path, cause, "Load it with torch, and save plain tensors.")
        return _Storage(record_of(key[2] + "", key[4] * dtype.size), dtype)

    @functools.cache  # tied weights stay one tensor
    def view(record: Record, dtype: DType, shape: Any, strides: Any, offset: int, grad: bool, parameter: bool) -> Saved:
        made = Saved(record, dtype, shape, strides, offset)
        made.requires_grad, made.parameter = grad, parameter
        return made

    def tensor(
        of: _Storage, offset: int, shape: Any, strides: Any, grad: Any = False, _: Any = None, *more: Any
    ) -> Saved:
        if any(more) or type(of) is not _Storage:  # the conjugate and negative bits change what the bytes mean
            raise file.damaged("it holds a tensor whose bytes are not its values")
        [offset] = checked_shape([offset], file, "offsets")
        shape, strides = checked_shape(shape, file, "shape"), checked_shape(strides, file, "strides")
        return view(of.record, of.dtype, shape, strides, offset, bool(grad), False)

    def tensor_v3(
        of: _Storage, offset: int, shape: Any, strides: Any, grad: Any, _: Any, kind: Any, *more: Any
    ) -> Saved:
        return tensor(_Storage(of.record, dtype_named(kind, file)), offset, shape, strides, grad, None, *more)

    def parameter(data: Any, grad: Any, *_: Any) -> Any:
        if not isinstance(data, Saved):
            return data
        return view(data.record, data.dtype, data.shape, data.strides, data.offset, bool(grad), True)

    def subclass(rebuild: Any, kind: Any, args: Any, state: Any) -> Any:
        """A tensor with Python attributes, as Megatron's have, is its data. A wrapper such as `DTensor` is foreign."""
        if not pickles.name_of(rebuild):
            return rebuild(*args)
        inner = state.get(_FULL_PRECISION_WRAPPERS.get(pickles.name_of(kind), "")) if isinstance(state, dict) else None
        if isinstance(inner, Saved):
            return inner
        return named("torch._tensor", _SUBCLASS)(rebuild, kind, args, state)

    builders: pickles.Builders = {
        ("torch._utils", "_rebuild_tensor"): tensor,
        ("torch._utils", "_rebuild_tensor_v2"): tensor,
        ("torch._utils", "_rebuild_tensor_v3"): tensor_v3,
        ("torch._utils", "_rebuild_parameter"): parameter,
        ("torch._utils", "_rebuild_parameter_with_state"): parameter,
        ("torch._tensor", _SUBCLASS): subclass,
    }
    return pickles.loads(data, file, builders, storage)


def subclass_of(value: object) -> str:
    """The class of a tensor that is no `Lazy`, such as `DTensor`. Empty for other values."""
    if isinstance(value, pickles.Foreign) and pickles.name_of(value) == _SUBCLASS and len(value.args) == 4:
        return pickles.name_of(value.args[1])
    return ""


def unknown_class(path: Location, name: str, value: object) -> Refusal:
    kind = subclass_of(value) or pickles.name_of(value) or type(value).__name__
    cause = f"{name} is of the class {kind[:100]}, which we cannot read as a tensor"
    return Refusal(path, cause, "Load it with the library that has that class, and save plain tensors.")


def dtype_named(value: object, file: SourceFile) -> DType:
    """The dtype for a pickled `torch.dtype`."""
    if (dtype := dtypes.BY_NAME.get(pickles.name_of(value))) is None:
        cause = f"it holds a tensor of dtype {pickles.name_of(value)[:100] or '?'}, which we cannot read"
        raise Refusal(file.path, cause, f"The dtypes that work are {', '.join(dtypes.BY_NAME)}.")
    return dtype


def _protocol(data: bytes) -> int:
    return max(data[1], 2) if data.startswith(b"\x80") else 2


def _opened(where: Record, bytes_at: zips.BytesAt) -> zips.Archive:
    archive = zips.Archive(where, bytes_at)
    if "byteorder" in archive.entries and archive.read("byteorder") != b"little":
        fix = "Load it with torch.load on a little-endian machine and save it again."
        raise Refusal(where.file.path, "it was saved on a big-endian machine", fix)
    return archive


def read_record(where: Record, reader: Reader) -> TorchFile:
    """An archive inside a larger file."""
    archive = _opened(where, reader.bytes_at)
    data = archive.read("data.pkl")
    tree = _tree(data, where.file, lambda key, size: archive.record(f"data/{key}"))
    return TorchFile(tree, _protocol(data), archive.folder)


class Pattern(NamedTuple):
    """An archive of one tensor that has been parsed."""

    head: bytes
    """All that comes before the data: the pickle, and the data's own header."""
    crc_at: int
    tensor: Stored

    def crc_of_twin(self, bytes_at: Callable[[int, int], bytes]) -> int | None:
        """The CRC of an archive's data, or None if its head is another. `bytes_at` counts from its start."""
        if bytes_at(0, len(self.head)) != self.head:
            return None
        return int.from_bytes(bytes_at(self.crc_at, 4), "little")


def pattern_for(size: int, like_shape: Shape, patterns: Mapping[Hashable, Any]) -> Pattern | None:
    return patterns.get((size, like_shape))


def read_tensor(where: Record, bytes_at: zips.BytesAt, patterns: dict[Hashable, Any], like_shape: Shape = ()) -> Stored:
    """An archive of one tensor. One of the same size and head as an earlier one differs only in data and CRC.

    `like_shape` keeps apart the patterns of tensors that are equally large.
    """
    known = pattern_for(where.size, like_shape, patterns)
    if known and (crc := known.crc_of_twin(lambda at, size: bytes_at(where.file, where.start + at, size))) is not None:
        like = known.tensor
        record = Record(where.file, where.start + len(known.head), like.record.size, crc, where.name)
        return Stored(record, like.dtype, like.shape, like.strides, like.offset)
    archive, names = _opened(where, bytes_at), []

    def record_of(key: str, size: int) -> Record:
        names.append(f"data/{key}")
        return replace(archive.record(names[-1]), name=where.name)

    tensor = _tree(archive.read("data.pkl"), where.file, record_of)
    if not isinstance(tensor, Stored):
        raise unknown_class(where.file.path, where.name, tensor)
    length = tensor.record.start - where.start
    if len(names) == 1 and archive.entries["data.pkl"].offset < length <= _LONGEST_HEAD:
        head = bytes_at(where.file, where.start, length)
        patterns[where.size, like_shape] = Pattern(head, archive.entries[names[0]].crc_at, tensor)
    return tensor


def _read_unzipped(file: SourceFile, reader: Reader) -> TorchFile:
    """The format from before torch 1.6: five pickles, then each storage after its count of elements."""
    head, ends = b"", [0]
    while len(ends) < 6:
        try:
            ends.append(pickle_scan.end_of(head, ends[-1]))
        except ValueError as error:
            if not isinstance(error, pickle_scan.CutShort) or len(head) >= min(file.size, limits.PICKLE_BYTES):
                raise file.damaged("it is cut short, or is not what torch.save writes") from None
            head = reader.bytes_at(file, 0, min(file.size, max(1 << 18, 4 * len(head))))
    magic, _, system, data, keys = (head[start:end] for start, end in pairwise(ends))
    system, keys = pickles.loads(system, file), pickles.loads(keys, file)
    if pickles.loads(magic, file) != _OLD_MAGIC or not isinstance(system, dict) or not system.get("little_endian"):
        raise file.damaged("it is not what torch.save writes on a little-endian machine")
    records: dict[str, Record] = {}
    tree = _tree(data, file, lambda key, size: records.setdefault(key, Record(file, 0, size, name=f"storage {key}")))
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(records):
        raise file.damaged("its list of storages is not that of its tensors")
    position = ends[-1]
    for key in keys:
        records[key].start = position + 8
        position += 8 + max(records[key].size, 0)
    if position > file.size:
        raise file.damaged(f"it is cut short: it has {file.size} of {position} bytes")
    return TorchFile(tree, _protocol(data))


def read(path: Location) -> TorchFile:
    """Headers alone: no tensor's data is read."""
    file = SourceFile(path)
    with Reader() as reader:
        if reader.bytes_at(file, 0, min(4, file.size)) == zips.MAGIC:
            return read_record(Record(file, 0, file.size, name="the archive"), reader)
        return _read_unzipped(file, reader)


def is_cut_short(path: Location) -> bool:
    """Whether the file lacks the zip directory, which `torch.save` writes last."""
    file = SourceFile(path)
    with Reader() as reader:
        if not zips.MAGIC.startswith(reader.bytes_at(file, 0, min(4, file.size))):
            return False
        try:
            zips.Archive(Record(file, 0, file.size), reader.bytes_at)
        except Refusal:
            return True
    return False


def name_and_pickle_digest(path: Location) -> tuple[str, str]:
    """`saved_as`, and a digest that is equal only for trees that differ in nothing but their tensors' values.

    Much quicker than `read`.
    """
    file = SourceFile(path)
    with Reader() as reader:
        if reader.bytes_at(file, 0, min(4, file.size)) != zips.MAGIC:
            return "", str(path)
        archive = zips.Archive(Record(file, 0, file.size, name="the archive"), reader.bytes_at)
        return archive.folder, xxh3_64_hexdigest(archive.read("data.pkl"))


def leaves(tree: Any, where: Location) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each value that is no dict, list or tuple, with the keys and indices that lead to it."""
    todo: list[tuple[tuple[Any, ...], Any]] = [((), tree)]
    for _ in range(8 * limits.TENSORS):
        if not todo:
            return
        path, value = todo.pop()
        if len(path) > limits.NESTING or len(todo) > 8 * limits.TENSORS:
            break
        if isinstance(value, dict | list | tuple):
            inside = value.items() if isinstance(value, dict) else enumerate(value)
            todo += reversed([((*path, key), item) for key, item in inside])
        else:
            yield path, value
    cause = f"its values nest more than {limits.NESTING} deep, or number more than {8 * limits.TENSORS}"
    raise Refusal(where, cause, "Use a file as a trainer saves it.")


class _Reference(NamedTuple):
    """What a pickle holds in place of a storage."""

    key: tuple[Any, ...]


def _reference(key: str, dtype: DType, shape: Shape) -> _Reference:
    if dtype.storage:
        return _Reference(("storage", named("torch", dtype.storage), key, "cpu", prod(shape)))
    return _Reference(("storage", named("torch.storage", "UntypedStorage"), key, "cpu", prod(shape) * dtype.size))


@functools.lru_cache(1024)
def _opcodes(dtype: DType, shape: Shape, grad: bool, parameter: bool, bare: bool) -> tuple[bytes, ...]:
    """What rebuilds such a tensor, or its `bare` storage: the opcodes before the storage's key, and those after."""
    made: Any = _reference(_KEY, dtype, shape)
    if not bare:
        strides = row_strides(tuple(max(size, 1) for size in shape))
        args: tuple[Any, ...] = made, 0, (*shape,), strides, grad and not parameter, OrderedDict()
        if dtype.storage:
            made = named("torch._utils", "_rebuild_tensor_v2")(*args)
        else:
            made = named("torch._utils", "_rebuild_tensor_v3")(*args, named("torch", dtype.name))
        made = named("torch._utils", "_rebuild_parameter")(made, grad, OrderedDict()) if parameter else made
    opcodes = pickles.fragment(made, lambda value: value.key if isinstance(value, _Reference) else None)
    return tuple(opcodes.split(pickles.text(_KEY)))


def parts(tree: Any, *, protocol: int = 2, data: Mapping[Lazy, Lazy] | None = None) -> list[Part]:
    """The bytes of `torch.save(tree)`, with each tensor in row order in a storage of its own, on the CPU.

    `data` maps tensors of the tree to others whose values are to be written in their place.
    """
    records: list[tuple[str, bytes | Lazy]] = []

    def opcodes(value: Any) -> bytes | None:
        if isinstance(value, _Storage):  # saved bare, or inside a kind of tensor that we only pass through
            tensor: Lazy = Stored(value.record, value.dtype, (value.record.size // value.dtype.size,))
        elif isinstance(value, Lazy):
            tensor = (data or {}).get(value, value)
        else:
            return None
        flags = (value.requires_grad, value.parameter) if isinstance(value, Saved) else (False, False)
        key = len(records)
        records.append((f"data/{key}", tensor))
        return pickles.text(str(key)).join(_opcodes(tensor.dtype, tensor.shape, *flags, isinstance(value, _Storage)))

    try:
        pickled = pickles.dumps(tree, protocol, opcodes)
    except (RecursionError, PicklingError, TypeError, ValueError) as error:
        cause = f"it holds a value that cannot be written back ({type(error).__name__}: {str(error)[:200]})"
        raise Refusal("the checkpoint", cause, "Use a file as a trainer saves it.") from None
    return zips.archive([("data.pkl", pickled), ("byteorder", b"little"), *records, ("version", b"3\n")])


def tensor_names(tree: Any, data: Mapping[Lazy, Lazy] | None = None) -> dict[Lazy, str]:
    """For `File.tensor_names`. One at the top of the tree is a trainer's note, such as a best loss of infinity."""
    return {
        (data or {}).get(value, value): ".".join(map(str, keys))
        for keys, value in leaves(tree, Path("the checkpoint"))
        if isinstance(value, Lazy) and len(keys) > 1
    }


def file(name: str, tree: Any, *, protocol: int = 2, data: Mapping[Lazy, Lazy] | None = None) -> File:
    return File(name, parts(tree, protocol=protocol, data=data), functools.partial(tensor_names, tree, data))
