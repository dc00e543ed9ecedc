"""Casts between floating-point types, with torch's bits, in one pass of SIMD code that releases the GIL.

NumKong rounds as torch does within a type's range. It saturates beyond that, and can turn a NaN into a number, so
such values take numpy's slow path.
"""

import functools

import numkong
import numpy as np

from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, Array, DType

_CODES = {FLOAT32: "f32", BFLOAT16: "bf16", FLOAT16: "f16", FLOAT8: "e4m3"}


@functools.cache
def _largest_bits(source: DType, target: DType) -> int:
    """The bits of a value of `source` up to which both types are finite. Magnitudes are ordered as their bits are."""
    import ml_dtypes

    largest = min(float(ml_dtypes.finfo(one.numeric).max) for one in (source, target))  # type: ignore[no-untyped-call]
    rounded = np.array(largest, source.numeric)
    return int(rounded.view(source.raw)) - (float(rounded) > largest)


def _in_range(bits: Array, source: DType, target: DType) -> bool:
    largest, sign = _largest_bits(source, target), 1 << 8 * source.size - 1
    return bool(bits.view(f"i{source.size}").max() <= largest and bits.max() <= sign | largest)


def convert_in_range(values: Array, dtype: DType, out: Array | None = None) -> Array:
    """For values that are known to be finite. One that is too large becomes the dtype's largest."""
    direct = out is not None and out.flags.c_contiguous and out.flags.aligned  # a DCP chunk may lie at any byte
    made = out.view(dtype.numeric) if out is not None and direct else np.empty(values.shape, dtype.numeric)
    numkong.astype(values.reshape(-1), _CODES[dtype], out=made.reshape(-1))  # type: ignore[arg-type]
    if out is not None and not direct:
        out.view(dtype.numeric)[...] = made
    return made


def convert(bits: Array, source: DType, target: DType, out: Array) -> bool:
    """Round to the nearest even, into `out`. True if all values are known to have been in the target's range."""
    bits = bits.view(source.raw)
    if source is not target and source in _CODES and target in _CODES and _in_range(bits, source, target):
        convert_in_range(bits.view(source.numeric), target, out)
        return True
    values = bits.view(source.numeric)
    with np.errstate(all="ignore"):
        if target.size <= 4:
            values = values.astype(np.float32, copy=False)
        out.view(target.numeric)[...] = values.astype(target.numeric, copy=False)
    return False


def widened(bits: Array, dtype: DType) -> Array:
    """The values in a new float32 array."""
    if dtype is BFLOAT16:  # a shift, which keeps every NaN and needs no look at the range
        return bits.view(dtype.numeric).astype(np.float32)
    out = np.empty(bits.shape, np.float32)
    convert(bits, dtype, FLOAT32, out)
    return out


def narrowed(values: Array, dtype: DType) -> Array:
    """The bits of float32 values in this dtype."""
    out = np.empty(values.shape, dtype.raw)
    convert(values, FLOAT32, dtype, out)
    return out


def rounded(values: Array, dtype: DType) -> Array:
    """float32 values, as torch's arithmetic in this dtype leaves them."""
    return values if dtype is FLOAT32 else widened(narrowed(values, dtype), dtype)


def peaks(bits: Array, dtype: DType, axis: int) -> Array:
    """The bits of the largest magnitudes along an axis. Those of a NaN are larger than any number's.

    As signed integers the largest is the largest positive value, and as unsigned ones the most negative.
    """
    without_sign = (1 << 8 * dtype.size - 1) - 1
    positive = bits.view(f"i{dtype.size}").max(axis).view(dtype.raw)
    found: Array = np.maximum(positive & without_sign, bits.max(axis) & without_sign)
    return found


def to_int8(values: Array) -> Array:
    """Of finite float32 values: rounded to the nearest even, and clipped."""
    out = np.empty(values.shape, np.int8)
    numkong.astype(values.reshape(-1), "int8", out=out.reshape(-1))
    return out
