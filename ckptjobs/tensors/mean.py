"""The weighted mean of tensors: summed in float32 in their order, divided by the weights' sum, and rounded once."""

from collections.abc import Callable, Sequence

import numpy as np

from ckptjobs.tensors import casts, fused
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT32, FLOAT64, Array, DType
from ckptjobs.tensors.lazy import Computed, Lazy
from ckptjobs.tensors.reader import Reader


def mean(tensors: Sequence[Lazy], weights: Sequence[float], dtype: DType, on_non_finite: Callable[[int], None]) -> Lazy:
    """One input's region is in memory at a time. `on_non_finite` gets the number of an input that has such a value."""
    wide = FLOAT64 if dtype is FLOAT64 else FLOAT32
    factors, divisor = np.array(weights, wide.numeric), wide.numeric.type(sum(weights))

    def values(number: int, start: Shape, shape: Shape, reader: Reader) -> Array:
        tensor = tensors[number]
        bits = tensor.crop(start, shape).read(reader)
        if fused.count_non_finite(bits.reshape(-1).view(np.uint8).data, tensor.dtype):
            on_non_finite(number)
        term = bits.view(tensor.dtype.numeric).astype(wide.numeric, copy=False)
        if factors[number] != 1:
            term *= factors[number]
        return term

    def compute(start: Shape, out: Array, reader: Reader) -> None:
        with np.errstate(all="ignore"):
            total = values(0, start, out.shape, reader)
            for number in range(1, len(tensors)):
                total += values(number, start, out.shape, reader)
            total /= divisor
        casts.convert(total, wide, dtype, out)

    return Computed(dtype, tensors[0].shape, compute)
