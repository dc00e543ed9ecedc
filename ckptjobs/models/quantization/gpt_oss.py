"""MXFP4, as GPT-OSS stores its experts.

`NAME_blocks` has 32 values in each block of 16 bytes. `NAME_scales` has a byte for each block, which stands for 2 to
the power of that byte minus 127. An unquantised model has each expert's outputs last, and these have them first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ckptjobs.models.quantization.scheme import Contents, Parts, Scheme, Settings, StoredWeight, powers_of_two
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import UINT8, Array, DType
from ckptjobs.tensors.groups import Code, Scaling
from ckptjobs.tensors.lazy import Lazy

BLOCKS, SCALES = "_blocks", "_scales"
_BYTES = 16
_FRACTION = 23  # bits of a float32


@dataclass(frozen=True)
class GptOssMxfp4(Scheme):
    """With the arithmetic of `downcast_to_mxfp_torch` in triton_kernels, which transformers calls."""

    group: Shape = (1, 2 * _BYTES)

    code = Code.E2M1_TIES_AWAY
    stacks_experts = True

    def names(self, weight: str) -> tuple[str, ...]:
        return weight + BLOCKS, weight + SCALES

    def scales_dtype(self, weight: DType) -> DType:
        return UINT8

    def scales(self, peaks: Array, weight: DType, global_scale: float) -> tuple[Array, Scaling]:
        """A sixth of the largest magnitude, rounded up to a power of two."""
        bits = (peaks / np.float32(6)).view(np.uint32)
        exponents = ((bits + np.uint32((1 << _FRACTION) - 1)) >> _FRACTION).astype(np.uint8)
        scales = powers_of_two(exponents)
        return exponents, Scaling(scales, np.where(exponents > 0, 1 / scales, np.float32(0)))

    def scale_values(self, bits: Array, dtype: DType, global_scale: float) -> Array:
        return powers_of_two(bits)

    def as_matrices(self, weight: Lazy) -> Lazy:
        return weight.permute(0, 2, 1)

    def tensors(self, parts: Parts) -> Sequence[Lazy]:
        return parts.codes.reshape(*parts.scales.shape, _BYTES), parts.scales

    def parts(self, tensors: Sequence[Lazy]) -> Parts:
        blocks, scales = tensors
        experts, outputs, count = scales.shape
        return Parts(blocks.reshape(experts, outputs, count * _BYTES), scales)


def contents(tensors: Mapping[str, Lazy], settings: Settings) -> Contents:
    weights, unreadable = {}, {}
    for name in [name.removesuffix(BLOCKS) for name in tensors if name.endswith(BLOCKS)]:
        blocks, scales = tensors[name + BLOCKS], tensors.get(name + SCALES)
        is_packed = blocks.dtype is UINT8 and blocks.ndim == 4 and blocks.shape[-1] == _BYTES
        if is_packed and scales is not None and (scales.dtype, scales.shape) == (UINT8, blocks.shape[:-1]):
            experts, outputs, count = scales.shape
            weights[name] = StoredWeight(GptOssMxfp4(), (experts, count * 2 * _BYTES, outputs))
        else:
            unreadable[name] = f"lack MXFP4 blocks and {name.rpartition('.')[2]}{SCALES} that fit each other"
    return Contents(weights, unreadable)
