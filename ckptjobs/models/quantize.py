"""GLM-130B's weight quantisation: a float16 scale for each row, and signed steps of 8 or 4 bits."""

import numpy as np

from ckptjobs.core import kernels
from ckptjobs.core.dtypes import FLOAT16, FLOAT32, INT8, Array
from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Computed, Lazy, Shape
from ckptjobs.core.reader import BLOCK, Reader

_INFINITY = 0x7C00


def _steps(rows: Array, scales: Array, bits: int) -> Array:
    quotients = np.empty(rows.shape, np.float32)
    kernels.convert_in_range(rows.view(np.float16), FLOAT32, quotients)
    quotients /= np.where(scales == 0, np.inf, scales).astype(np.float32)[:, None]
    # Round to float16's 11 bits, as GLM's converter does. A quotient of two such numbers is never a tie.
    raw = quotients.view(np.uint32)
    raw += 0x1000
    raw &= 0xFFFFE000
    steps = kernels.to_int8(quotients)
    if bits == 8:
        return steps.view(np.uint8)
    if steps.min() < -8 or steps.max() > 7:  # only a subnormal scale is coarse enough for this
        steps = steps.clip(-8, 7)
    pairs = steps.view("<u2")
    pairs &= 0x0F0F
    pairs *= 0x1001  # which leaves the even column in the top four bits, and the odd one in the next four
    pairs >>= 8
    return pairs.astype(np.uint8)


def quantized(weight: Lazy, bits: int, name: str) -> tuple[Lazy, Lazy]:
    """The steps and the scales of a float16 matrix. int4 has two columns to a byte, the even one in the high half."""
    height, width = weight.shape
    assert weight.dtype is FLOAT16 and not width * bits % 8, weight
    known = np.full(height, np.nan, np.float16)  # the steps leave their scales here, so that the weight is read once

    def scales_of(rows: Array) -> Array:
        largest = kernels.magnitudes(rows, FLOAT16).max(axis=1)
        if largest.max() >= _INFINITY:
            fix = "Choose an earlier iteration, or leave out --quantization-bit-width."
            raise Refusal(name, "it holds NaN or infinite values, which cannot be quantised", fix)
        widened = largest.view(np.float16).astype(np.float32)
        scales: Array = (widened / np.float32((1 << bits - 1) - 1)).astype(np.float16)
        return scales

    def steps(start: Shape, out: Array, reader: Reader) -> None:
        rows = weight.narrow(0, start[0], len(out)).read(reader)
        found = known[start[0] : start[0] + len(out)] = scales_of(rows)
        out[...] = _steps(rows, found, bits)[:, start[1] : start[1] + out.shape[1]]

    def scales(start: Shape, out: Array, reader: Reader) -> None:
        step = max(1, BLOCK // 4 // width)
        for first in range(0, len(out), step):
            part = out[first : first + step].view(np.float16)
            part[...] = known[start[0] + first :][: len(part)]
            if np.isnan(part).any():
                part[...] = scales_of(weight.narrow(0, start[0] + first, len(part)).read(reader))

    return Computed(INT8, (height, width * bits // 8), steps), Computed(FLOAT16, (height,), scales)
