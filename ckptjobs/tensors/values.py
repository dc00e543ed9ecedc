"""The few things that need a tensor's values: casts and comparisons, both in bounded blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.tensors import casts
from ckptjobs.tensors.boxes import Shape, regions
from ckptjobs.tensors.dtypes import Array, DType
from ckptjobs.tensors.lazy import Computed, Lazy
from ckptjobs.tensors.reader import BLOCK, Reader
from ckptjobs.tensors.stored import Stored


def blocks(tensor: Lazy, reader: Reader) -> Iterator[Array]:
    """The raw bits in row order. Tensors of one shape are cut alike, whatever their dtypes."""
    return (tensor.crop(start, shape).read(reader) for start, shape in regions(tensor.shape, BLOCK // 4))


def cast(tensor: Lazy, dtype: DType, name: str, check: bool = True) -> Lazy:
    """Round to the nearest even, as torch does. With `check`, a finite value that overflows is refused."""

    def compute(start: Shape, out: Array, reader: Reader) -> None:
        before = tensor.crop(start, out.shape).values(reader)
        in_range = casts.convert(before, tensor.dtype, dtype, out)
        if check and not in_range and dtype.size <= tensor.dtype.size:
            with np.errstate(invalid="ignore"):
                lost = before[np.isfinite(before) & ~np.isfinite(out.view(dtype.numeric))]
            if lost.size:
                cause = f"it holds {float(lost[0]):g}, which {dtype} cannot hold"
                raise Refusal(name, cause, "Choose a dtype of wider range, such as bfloat16, or cast nothing.")

    return tensor if tensor.dtype is dtype else Computed(dtype, tensor.shape, compute)


def _stored_sum(tensor: Lazy) -> object:
    """What identifies the bytes of a tensor whose writer summed them. None for any other."""
    if isinstance(tensor, Stored) and tensor.record.crc:
        return tensor.record.crc, tensor.record.size, tensor.offset, tensor.strides
    return None


def same_bits(one: Lazy, other: Lazy, trust_crcs: bool = False) -> bool:
    """`trust_crcs` takes records with equal stored CRCs for equal, so that a hundred replicas need not be read."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if trust_crcs and _stored_sum(one) is not None and _stored_sum(one) == _stored_sum(other):
        return True
    with Reader() as reader:
        return one is other or all(map(np.array_equal, blocks(one, reader), blocks(other, reader)))


@dataclass(frozen=True)
class Gap:
    """How two tensors of one shape differ."""

    count: int
    largest: float
    """Infinite where a NaN meets anything else, and 0 where only the sign of a zero differs."""


def gap(one: Lazy, other: Lazy, reader: Reader) -> Gap:
    """Tensors of one dtype are compared by their bits, and others by their values."""
    count, largest = 0, 0.0
    wide = np.complex128 if "complex" in one.dtype.name + other.dtype.name else np.float64
    for ours, theirs in zip(blocks(one, reader), blocks(other, reader), strict=True):
        if one.dtype is other.dtype and np.array_equal(ours, theirs):
            continue
        with np.errstate(all="ignore"):
            a, b = ours.view(one.dtype.numeric).astype(wide), theirs.view(other.dtype.numeric).astype(wide)
            differs = ours != theirs if one.dtype is other.dtype else (a != b) & ~(np.isnan(a) & np.isnan(b))
            distance = np.nan_to_num(np.abs(a[differs] - b[differs]), nan=np.inf, posinf=np.inf)
        count, largest = count + distance.size, max(largest, float(distance.max(initial=0)))
    return Gap(count, largest)
