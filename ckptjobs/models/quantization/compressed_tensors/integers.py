"""Integers of 8 or 4 bits, packed into words of 32 from the low bits up. Kimi's INT4 is this, in groups of 32."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckptjobs.models.quantization.compressed_tensors.base import ScaledInOwnDtype
from ckptjobs.models.quantization.scheme import Parts, shape_of
from ckptjobs.tensors.dtypes import INT32, INT64, DType
from ckptjobs.tensors.groups import Code
from ckptjobs.tensors.lazy import Held, Lazy


@dataclass(frozen=True)
class PackedIntegers(ScaledInOwnDtype):
    shape_dtype: DType = INT64

    format = "pack-quantized"
    type = "int"
    suffixes = ("_packed", "_scale", "_shape")
    codes_dtype = INT32

    @property
    def half_range(self) -> float:
        return ((1 << self.code.bits) - 1) / 2

    def tensors(self, parts: Parts) -> Sequence[Lazy]:
        shape = np.array(shape_of(parts, self), self.shape_dtype.numeric)
        return parts.codes, parts.scales, Held(shape, self.shape_dtype)

    def parts(self, tensors: Sequence[Lazy]) -> Parts:
        return Parts(*tensors[:2])


class Int8(PackedIntegers):
    code = Code.INT8


class Int4(PackedIntegers):
    code = Code.INT4
