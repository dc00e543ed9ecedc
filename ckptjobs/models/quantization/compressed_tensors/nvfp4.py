"""NVFP4: FP4 values, a float8 scale for each 16 of them, and one float32 by which all those scales are divided."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptjobs.models.quantization.compressed_tensors.base import CompressedTensors
from ckptjobs.tensors import casts
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT8, FLOAT16, Array, DType
from ckptjobs.tensors.groups import Code, Scaling

_LARGEST_CODE, _LARGEST_SCALE = np.float32(6), np.float32(448)
_EIGHTH = 0x20  # as float8


@dataclass(frozen=True)
class Nvfp4(CompressedTensors):
    group: Shape = (1, 16)

    format = "nvfp4-pack-quantized"
    type = "float"
    suffixes = ("_packed", "_scale", "_global_scale")
    code = Code.E2M1
    has_global_scale = True

    def scales_dtype(self, weight: DType) -> DType:
        return FLOAT8

    def global_scale(self, peak: Array, weight: DType) -> float:
        """It takes the largest value to the largest code times the largest scale. If it overflows, it is 1."""
        smallest_normal = np.float32(2.0**-14 if weight is FLOAT16 else 2.0**-126)
        with np.errstate(over="ignore"):
            reciprocal = casts.rounded(1 / np.maximum(peak, smallest_normal), weight)
            scale = casts.rounded(reciprocal * (_LARGEST_CODE * _LARGEST_SCALE), weight)
        return float(scale.item()) if np.isfinite(scale).all() else 1

    def scales(self, peaks: Array, weight: DType, global_scale: float) -> tuple[Array, Scaling]:
        wanted = casts.rounded(peaks / _LARGEST_CODE, weight) * np.float32(global_scale)
        bits = casts.convert_in_range(wanted, FLOAT8).view(np.uint8)
        bits[bits == 0] = _EIGHTH
        return bits, Scaling(self.scale_values(bits, FLOAT8, global_scale))

    def scale_values(self, bits: Array, dtype: DType, global_scale: float) -> Array:
        with np.errstate(all="ignore"):
            values: Array = casts.widened(bits, dtype) / np.float32(global_scale)
        return values

    def weight_arguments(self) -> dict[str, Any]:
        return super().weight_arguments() | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
