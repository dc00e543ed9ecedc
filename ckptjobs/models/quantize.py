"""GLM-130B's weight quantisation: a float16 scale for each row, and signed steps of 8 or 4 bits."""

from functools import cache

import numpy as np

from ckptjobs.core.dtypes import FLOAT16, INT8, Array
from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Computed, Lazy, Shape
from ckptjobs.core.reader import BLOCK, Reader

_MAGNITUDE, _INFINITY = 0x7FFF, 0x7C00
_CACHED = 1 << 16  # elements whose float32 temporaries stay in the processor's cache


@cache
def _widened() -> Array:
    """The float32 for each float16's bits. Looking it up is several times as fast as numpy's cast."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _steps(rows: Array, scales: Array, bits: int) -> Array:
    quotients = _widened().take(rows, mode="wrap")
    quotients /= np.where(scales == 0, np.inf, scales).astype(np.float32)[:, None]
    # Round to float16's 11 bits, as GLM's converter does. A quotient of two such numbers is never a tie.
    raw = quotients.view(np.uint32)
    raw += 0x1000
    raw &= 0xFFFFE000
    # Only a subnormal scale is coarse enough for a step to leave the range.
    steps = np.clip(np.rint(quotients, out=quotients), -(1 << bits - 1), (1 << bits - 1) - 1).astype(np.int8)
    packed: Array = steps if bits == 8 else steps[:, 0::2] << 4 | steps[:, 1::2] & 15
    return packed


def quantized(weight: Lazy, bits: int, name: str) -> tuple[Lazy, Lazy]:
    """The steps and the scales of a float16 matrix. int4 has two columns to a byte, the even one in the high half."""
    height, width = weight.shape
    assert weight.dtype is FLOAT16 and not width * bits % 8, weight

    def scales_of(rows: Array) -> Array:
        largest = (rows & _MAGNITUDE).max(axis=1)  # magnitudes are ordered as their bits are
        if largest.max() >= _INFINITY:
            fix = "Choose an earlier iteration, or leave out --quantization-bit-width."
            raise Refusal(name, "it holds NaN or infinite values, which cannot be quantised", fix)
        scales: Array = (_widened()[largest] / np.float32((1 << bits - 1) - 1)).astype(np.float16)
        return scales

    def steps(start: Shape, shape: Shape, reader: Reader) -> Array:
        rows = weight.narrow(0, start[0], shape[0]).read(reader)
        strips = np.array_split(rows, min(len(rows), 1 + rows.size // _CACHED))
        whole = np.concatenate([_steps(strip, scales_of(strip), bits) for strip in strips])
        return whole[:, start[1] : start[1] + shape[1]]

    def scales(start: Shape, shape: Shape, reader: Reader) -> Array:
        stop, step = start[0] + shape[0], max(1, BLOCK // 4 // width)
        strips = (weight.narrow(0, first, min(step, stop - first)) for first in range(start[0], stop, step))
        return np.concatenate([scales_of(strip.read(reader)) for strip in strips])

    return Computed(INT8, (height, width * bits // 8), steps), Computed(FLOAT16, (height,), scales)
