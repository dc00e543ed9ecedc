"""The leaves of a lazy tensor: bytes in a file."""

from functools import lru_cache, partial
from itertools import accumulate, chain
from math import prod
from operator import mul
from typing import Any

import numpy as np

from ckptjobs.core import limits
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import Record, SourceFile
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import UINT8, Array, DType
from ckptjobs.tensors.lazy import Lazy, Moved, assign
from ckptjobs.tensors.reader import REQUEST
from ckptjobs.tensors.reads import Reads

_SPAN = REQUEST  # the most bytes read at once to pick a strided region from
_SKIP = 128 << 10  # a gap of more bytes than this is cheaper to skip than to read


@lru_cache(1 << 12)
def row_strides(shape: Shape) -> Shape:
    return tuple(accumulate(reversed(shape), mul, initial=1))[-2::-1]


@lru_cache(1 << 12)
def _in_file_order(region: Shape, strides: Shape) -> tuple[Shape, Shape, bool]:
    """A region's axes as the file nests them, the strides of those longer than 1, and whether they leave no gaps."""
    long = sorted([axis for axis, size in enumerate(region) if size > 1], key=lambda axis: -strides[axis])
    steps = tuple(strides[axis] for axis in long)
    order = (*long, *(axis for axis, size in enumerate(region) if size == 1))
    return order, steps, steps == row_strides(tuple(region[axis] for axis in long))


@lru_cache(1 << 12)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """How many elements a view has, and how many lie from its first to its last."""
    return prod(shape), 1 + sum(map(mul, shape, strides)) - sum(strides)


def checked_shape(value: object, file: SourceFile, what: str) -> Shape:
    """A shape, strides or offsets from a header, refused unless they are a few counts."""
    if isinstance(value, tuple | list) and len(value) <= limits.AXES:
        size = 1
        for count in value:
            if type(count) is not int or not 0 <= count <= limits.TENSOR_BYTES:
                break
            size *= count or 1
        else:
            if what in ("strides", "offsets") or size <= limits.TENSOR_BYTES:
                return tuple(value)
    raise file.damaged(f"the {what} of a tensor must be up to {limits.AXES} counts, of a size that can exist")


def checked_shapes(values: list[Any], file: SourceFile, what: str) -> list[Shape]:
    """`checked_shape` of each, without a Python loop where many are all tuples of integers."""
    if len(values) > 2 and set(map(type, values)) <= {tuple} and max(map(len, values), default=0) <= limits.AXES:
        counts = list(chain.from_iterable(values))
        if set(map(type, counts)) <= {int}:
            for value in set(values) if what == "shape" else zip(set(counts)):
                checked_shape(value, file, what)
            return values
    return [checked_shape(value, file, what) for value in values]


class Stored(Moved):
    """A strided view of a record. `offset` and `strides` count elements."""

    __slots__ = ("offset", "record", "strides")

    def __init__(self, record: Record, dtype: DType, shape: Shape, strides: Shape | None = None, offset: int = 0):
        self.record, self.dtype, self.shape, self.offset = record, dtype, shape, offset
        self.strides = row_strides(shape) if strides is None else strides
        if len(self.strides) != len(shape):
            raise record.file.damaged(f"{record.name} has {len(shape)} axes but {len(self.strides)} strides")
        count, reach = _reach(shape, self.strides)
        fits = offset >= 0 and (offset + reach) * dtype.size <= record.size
        if count and not (fits and count * dtype.size <= max(record.size, limits.REPEATED_BYTES)):
            raise record.file.damaged(f"{record.name} has {record.size} bytes, too few for a tensor of {self}")

    def crop(self, start: Shape, shape: Shape) -> Lazy:
        if self.strides != (1,) or shape == self.shape:
            return super().crop(start, shape)
        assert 0 <= start[0] <= start[0] + shape[0] <= self.shape[0], self
        return Stored(self.record, self.dtype, shape, self.strides, self.offset + start[0])

    def reshape(self, *shape: int) -> Lazy:
        if self.strides != row_strides(self.shape) or shape == self.shape:
            return super().reshape(*shape)
        assert prod(shape) == prod(self.shape), (shape, self)
        return Stored(self.record, self.dtype, shape, offset=self.offset)

    def stored_run(self, first: int) -> Lazy | None:
        return self.narrow(0, first, self.shape[0] - first) if self.strides == (1,) else None

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        first = self.offset + sum(map(mul, start, self.strides))
        order, strides, is_run = _in_file_order(out.shape, self.strides)
        view = out.transpose(order).squeeze()
        if is_run and view.flags.c_contiguous:
            reads.into(self.record, first * self.dtype.size, view.reshape(-1).view(np.uint8).data)
        else:
            lead = sum(at * stride for at, stride in zip(start, self.strides, strict=True) if stride < strides[0])
            self._gather(first, lead, strides, view, reads)

    def _gather(self, first: int, lead: int, strides: Shape, out: Array, reads: Reads) -> None:
        """Copy through the scratch buffer. `lead` is how far into its row of the file the region begins."""
        size, pitch = self.dtype.size, strides[0]
        row = 1 + sum((count - 1) * stride for count, stride in zip(out.shape[1:], strides[1:], strict=True))
        if out.ndim > 1 and ((pitch - row) * size > _SKIP or max(row, pitch) * size > _SPAN):
            for index in range(len(out)):
                self._gather(first + index * pitch, 0, strides[1:], out[index], reads)
            return
        step = max(1, _SPAN // (max(pitch, 1) * size))
        for index in range(0, len(out), step):
            part = out[index : index + step]
            # Whole rows, so that those who want the other columns share the read, and the CRC has no holes.
            begin = first + index * pitch - lead
            length = (len(part) - 1) * pitch + max(lead + row, min(pitch, _SKIP // size))
            pick = partial(_pick, part, lead, strides)
            reads.span(self.record, begin * size, min(length * size, self.record.size - begin * size), pick)


def _pick(out: Array, first: int, strides: Shape, data: Array) -> None:
    size = out.itemsize
    assign(out, np.ndarray(out.shape, out.dtype, data, first * size, [stride * size for stride in strides]))


def whole_file(path: Location) -> Lazy:
    file = SourceFile(path)
    return Stored(Record(file, 0, file.size, name=path.name), UINT8, (file.size,))
