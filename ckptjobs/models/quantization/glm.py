"""GLM-130B's weight quantisation: a float16 scale for each row, and signed steps of 8 or 4 bits."""

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.tensors import casts, fused
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT16, INT8, Array
from ckptjobs.tensors.lazy import Computed, Lazy
from ckptjobs.tensors.reader import BLOCK, Reader

_INFINITY = 0x7C00


def quantized(weight: Lazy, bits: int, name: str) -> tuple[Lazy, Lazy]:
    """The steps and the scales of a float16 matrix. int4 has two columns to a byte, the even one in the high half."""
    height, width = weight.shape
    assert weight.dtype is FLOAT16 and not width * bits % 8, weight
    known = np.full(height, np.nan, np.float16)  # the steps leave their scales here, so that the weight is read once
    rows_at_once = max(1, BLOCK // FLOAT16.size // max(width, 1))

    def scales_of(rows: Array) -> Array:
        largest = casts.peaks(rows, FLOAT16, 1)
        if largest.max() >= _INFINITY:
            fix = "Choose an earlier iteration, or leave out --quantization-bit-width."
            raise Refusal(name, "it holds NaN or infinite values, which cannot be quantised", fix)
        widened = largest.view(np.float16).astype(np.float32)
        scales: Array = (widened / np.float32((1 << bits - 1) - 1)).astype(np.float16)
        return scales

    def steps(start: Shape, out: Array, reader: Reader) -> None:
        for first in range(0, len(out), rows_at_once):
            part = out[first : first + rows_at_once]
            rows = weight.narrow(0, start[0] + first, len(part)).read(reader)
            found = known[start[0] + first :][: len(part)] = scales_of(rows)
            divisors = np.where(found == 0, np.inf, found).astype(np.float32)
            part[...] = fused.steps(rows, divisors, bits)[:, start[1] : start[1] + out.shape[1]]

    def scales(start: Shape, out: Array, reader: Reader) -> None:
        for first in range(0, len(out), rows_at_once):
            part = out[first : first + rows_at_once].view(np.float16)
            part[...] = known[start[0] + first :][: len(part)]
            if np.isnan(part).any():
                part[...] = scales_of(weight.narrow(0, start[0] + first, len(part)).read(reader))

    return Computed(INT8, (height, width * bits // 8), steps, widens=False), Computed(FLOAT16, (height,), scales)
