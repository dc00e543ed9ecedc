"""Arithmetic of several steps on a matrix of raw bits, and transposing one.

Each function first tries its loop in `_loops.c`, which needs one pass and no temporaries. The numpy code after that
defines the result. It runs where the loops are not compiled, and for the dtypes and values that they leave alone.
"""

from itertools import pairwise, product

import numpy as np

from ckptjobs.tensors import casts
from ckptjobs.tensors.dtypes import BFLOAT16, BY_NAME, FLOAT8, FLOAT16, FLOAT32, Array, DType

try:
    from ckptjobs.tensors import _loops

    compiled = True
except ImportError:
    compiled = False

KINDS = {FLOAT32: 0, BFLOAT16: 1, FLOAT16: 2, FLOAT8: 3}
_WIDENED_AT_ONCE = 1 << 19  # elements. With fewer, threads would spend their time passing the GIL.
_SUMMED_AT_ONCE = 1 << 17  # elements, whose float64 sums stay in the processor's cache
_STRIP = 256, 1024
_LINE = 64  # bytes, of the processor's cache


def has_loop_for(out: Array, *dtypes: DType) -> bool:
    return compiled and out.strides[1] == out.itemsize and all(dtype in KINDS for dtype in dtypes)


def _tiles(first: int, stop: int, columns: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise([*range(first, stop, max(1, _WIDENED_AT_ONCE // columns)), stop])]


def add_product(bits: Array, source: DType, out: Array, target: DType, left: Array, right: Array) -> None:
    """The values plus `left @ right`, summed in float64. Between narrower dtypes it is rounded to float32 first."""
    has_loop = has_loop_for(out, source, target) and target is not FLOAT8
    if has_loop and _loops.add_product(bits, KINDS[source], out, KINDS[target], left, right):
        return
    for rows in _tiles(0, len(out), out.shape[1]):
        base = casts.widened(bits[rows], source) if source is FLOAT16 else bits[rows].view(source.numeric)
        total = np.empty(base.shape, np.float32 if max(source.size, target.size) <= 4 else np.float64)
        step = max(1, _SUMMED_AT_ONCE // len(base))
        for tile in (np.s_[:, first : first + step] for first in range(0, out.shape[1], step)):
            np.add(left[rows] @ right[tile], base[tile], out=total[tile], dtype=np.float64, casting="same_kind")
        casts.convert(total, BY_NAME[total.dtype.name], target, out[rows])


def steps(bits: Array, divisors: Array, width: int) -> Array:
    """Finite float16 values over a float32 divisor for each row, as signed integers of 8 or 4 bits.

    No quotient may pass a million. Two of 4 bits share a byte, with the even column in the high half.
    """
    out = np.empty((len(bits), bits.shape[1] * width // 8), np.uint8)
    if has_loop_for(out) and _loops.steps(bits, out, divisors[:, None]):
        return out
    for rows in _tiles(0, len(out), bits.shape[1]):
        quotients = casts.convert_in_range(bits[rows].view(np.float16), FLOAT32)
        quotients /= divisors[rows, None]
        # Round to float16's 11 bits, as GLM's converter does. A quotient of two such numbers is never a tie.
        raw = quotients.view(np.uint32)
        raw += 0x1000
        raw &= 0xFFFFE000
        whole = casts.to_int8(quotients)
        out[rows] = whole.view(np.uint8) if width == 8 else _in_pairs(whole)
    return out


def _in_pairs(whole: Array) -> Array:
    if whole.min() < -8 or whole.max() > 7:  # only a subnormal divisor is coarse enough for this
        whole = whole.clip(-8, 7)
    pairs = whole.view("<u2")
    pairs &= 0x0F0F
    pairs *= 0x1001  # which leaves the even column in the top four bits, and the odd one in the next four
    pairs >>= 8
    return pairs


def count_non_finite(data: memoryview, dtype: DType) -> int:
    """Of the values in these bytes."""
    if dtype.non_finite is None:
        return 0
    mask, bits = dtype.non_finite
    if compiled and dtype.size <= 4 and _loops.lacks(data, dtype.size, mask, bits):
        return 0
    return int(np.count_nonzero(np.frombuffer(data, dtype.raw) & dtype.raw.type(mask) == bits))


def transpose(source: Array, out: Array) -> None:
    """`out[...] = source.T`, where numpy alone would miss the cache at every element."""
    if has_loop_for(out) and has_loop_for(source) and _loops.transpose(source, out):
        return
    width = min(source.shape[1], _STRIP[1])
    lines = -(-width * out.itemsize // _LINE) | 1  # rows that are an odd number of lines apart never evict each other
    strip = np.empty((min(len(source), _STRIP[0]), lines * _LINE // out.itemsize), out.dtype)
    for row, column in product(range(0, len(source), _STRIP[0]), range(0, source.shape[1], _STRIP[1])):
        tile = np.s_[row : row + _STRIP[0], column : column + _STRIP[1]]
        gathered = strip[: source[tile].shape[0], : source[tile].shape[1]]
        gathered[...] = source[tile]
        out.T[tile] = gathered
