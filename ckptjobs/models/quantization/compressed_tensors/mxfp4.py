"""MXFP4: FP4 values, and a power of two for each 32 of them. It rounds otherwise than GPT-OSS's."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptjobs.models.quantization.compressed_tensors.base import CompressedTensors
from ckptjobs.models.quantization.scheme import powers_of_two
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT16, UINT8, Array, DType
from ckptjobs.tensors.groups import Code, Scaling

_FRACTION = 23  # bits of a float32
_ONE = 127  # as an exponent


@dataclass(frozen=True)
class Mxfp4(CompressedTensors):
    group: Shape = (1, 32)

    format = "mxfp4-pack-quantized"
    type = "float"
    suffixes = ("_packed", "_scale")
    code = Code.E2M1

    def scales_dtype(self, weight: DType) -> DType:
        return UINT8

    def scales(self, peaks: Array, weight: DType, global_scale: float) -> tuple[Array, Scaling]:
        """A quarter of the largest magnitude, rounded down to a power of two, or up from 1.75 times one."""
        of_peaks = (peaks.view(np.uint32) + np.uint32(1 << _FRACTION - 2)) >> _FRACTION
        exponents = (np.maximum(of_peaks, 2) - 2).astype(np.uint8)
        if weight is FLOAT16:  # the library rounds a subnormal peak in its own bits, and takes 1 for a scale of 0
            exponents[peaks < 2.0**-14] = _ONE - 16
            exponents[peaks < 0.75 * 2.0**-14] = _ONE
        return exponents, Scaling(powers_of_two(exponents), rounding=weight)

    def scale_values(self, bits: Array, dtype: DType, global_scale: float) -> Array:
        return powers_of_two(bits)

    def weight_arguments(self) -> dict[str, Any]:
        return super().weight_arguments() | {"scale_dtype": "torch.uint8"}
