"""A matrix as small codes, each of which is multiplied by the scale of its group of rows and columns.

As in `fused.py`, each function first tries its compiled loop, and the numpy code after that defines the result. Groups
at the matrix's edges may be cut short.
"""

from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ckptjobs.tensors import casts, fused
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT8, FLOAT32, Array, DType

with suppress(ImportError):  # `fused.compiled` is then false
    from ckptjobs.tensors import _loops

_AT_ONCE = 1 << 17  # elements
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Code(IntEnum):
    """Two codes of 4 bits share a byte, with the even column in the low half."""

    E4M3 = 0
    INT8 = 1
    """From -128 to 127, plus 128."""
    INT4 = 2
    """From -8 to 7, plus 8."""
    E2M1 = 3
    """FP4. A tie takes the even code, and -0 loses its sign."""
    E2M1_TIES_AWAY = 4
    """FP4. A tie takes the larger magnitude."""

    @property
    def bits(self) -> int:
        return 8 if self in (Code.E4M3, Code.INT8) else 4


class Scaling(NamedTuple):
    """How values are brought into a code's range. The arrays are float32, with a number for each group."""

    scales: Array
    multipliers: Array | None = None
    """If given, values are multiplied by these, and not divided by the scales."""
    rounding: DType = FLOAT32
    """What the results are rounded to, before they are rounded to codes."""


class Squares(NamedTuple):
    """Sums of squares."""

    errors: float
    values: float


def grid(shape: Shape, group: Shape) -> Shape:
    """How many groups there are along the last two axes."""
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], group, strict=True)))


def peaks(bits: Array, dtype: DType, group: Shape) -> Array:
    """The largest magnitude in each group, as float32. It is NaN for a group that holds one."""
    out = np.zeros(grid(bits.shape, group), dtype.raw)
    if not (fused.has_loop_for(out, dtype) and _loops.peaks(bits, out, group)):
        magnitudes = bits & dtype.raw.type((1 << 8 * dtype.size - 1) - 1)
        of_rows = np.maximum.reduceat(magnitudes, np.arange(0, bits.shape[1], group[1]), 1)
        out = of_rows if group[0] == 1 else np.maximum.reduceat(of_rows, np.arange(0, len(bits), group[0]), 0)
    return casts.widened(out, dtype)


def encode(bits: Array, dtype: DType, code: Code, group: Shape, scaling: Scaling) -> tuple[Array, Squares]:
    """The bytes of the codes that are nearest to finite values, and how far they are off."""
    out = np.empty((len(bits), bits.shape[1] * code.bits // 8), np.uint8)
    scales, multipliers, rounding = scaling
    sums = np.zeros((1, 2))
    if fused.has_loop_for(out, dtype):
        kind, rounding_kind = fused.KINDS[dtype], fused.KINDS[rounding]
        if _loops.encode(bits, kind, out, code, scales, multipliers, group, rounding_kind, sums):
            return out, Squares(*sums[0].tolist())
    for rows in _tiles(bits.shape):
        values = casts.widened(bits[rows], dtype)
        corner = rows.start, 0
        own_scales = _spread(scales, group, corner, values.shape)
        with np.errstate(all="ignore"):
            if multipliers is None:
                scaled = values / own_scales
            else:
                scaled = values * _spread(multipliers, group, corner, values.shape)
            codes = _nearest(casts.rounded(scaled.clip(-448, 448, out=scaled), rounding), code)
            errors = _worth(codes, code)
            errors *= own_scales
            errors -= values
            sums += _sum_of_squares(errors), _sum_of_squares(values)
        out[rows] = codes if code.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return out, Squares(*sums[0].tolist())


def decode(packed: Array, code: Code, out: Array, dtype: DType, scales: Array, group: Shape, corner: Shape) -> None:
    """Each product is made in float32, and rounded once. `corner` is how far into its group the first code lies."""
    if fused.has_loop_for(out, dtype) and _loops.decode(packed, code, out, fused.KINDS[dtype], scales, group, corner):
        return
    for rows in _tiles(out.shape):
        codes = packed[rows]
        if code.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
        values = _worth(codes, code)
        with np.errstate(all="ignore"):
            values *= _spread(scales, group, (corner[0] + rows.start, corner[1]), values.shape)
        casts.convert(values, FLOAT32, dtype, out[rows])


def _sum_of_squares(values: Array) -> float:
    """Each row is summed in float32, unless its squares leave that range."""
    total = float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))
    return total if 1e-20 < total < np.inf else float(np.square(values, dtype=np.float64).sum())


def _tiles(shape: Shape) -> Iterator[slice]:
    step = max(1, _AT_ONCE // shape[1])
    return (slice(first, first + step) for first in range(0, shape[0], step))


def _spread(of_groups: Array, group: Shape, corner: Shape, shape: Shape) -> Array:
    """For each element of a region, its group's number."""
    rows, columns = (np.arange(at, at + size) // side for at, size, side in zip(corner, shape, group, strict=True))
    spread: Array = of_groups[rows].repeat(np.bincount(columns), 1)
    return spread


def _nearest(values: Array, code: Code) -> Array:
    """One code in each byte."""
    if code is Code.E4M3:
        return casts.convert_in_range(values, FLOAT8).view(np.uint8)
    if code in (Code.INT8, Code.INT4):
        half = 1 << code.bits - 1
        biased: Array = casts.to_int8(values.clip(-half, half - 1)).view(np.uint8) + np.uint8(half)
        return biased
    is_negative = values < 0 if code is Code.E2M1 else np.signbit(values)
    codes: Array = is_negative.view(np.uint8) << 3
    magnitudes = np.abs(values)
    for upper in range(1, 8):
        tie = (_E2M1[upper - 1] + _E2M1[upper]) / 2
        takes_the_tie = code is Code.E2M1_TIES_AWAY or upper % 2 == 0
        codes += magnitudes >= tie if takes_the_tie else magnitudes > tie
    return codes


def _worth(codes: Array, code: Code) -> Array:
    if code is Code.E4M3:
        return casts.widened(codes, FLOAT8)
    if code in (Code.INT8, Code.INT4):
        integers: Array = codes.astype(np.float32) - np.float32(1 << code.bits - 1)
        return integers
    return _E2M1.take(codes)
