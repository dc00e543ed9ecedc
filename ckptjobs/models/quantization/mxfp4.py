"""MXFP4, as GPT-OSS stores its experts.

`NAME_blocks` has two 4-bit values in each byte, the first in the low half, and 32 values in each block. `NAME_scales`
has a byte for each block, which stands for 2 to the power of that byte minus 127.
"""

from collections.abc import Mapping

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.tensors import casts
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT32, UINT8, Array, DType
from ckptjobs.tensors.lazy import Computed, Lazy
from ckptjobs.tensors.reader import Reader

BLOCKS, SCALES = "_blocks", "_scales"
_BLOCK = 32
_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def dequantized(tensors: Mapping[str, Lazy], where: str, dtype: DType) -> dict[str, Lazy]:
    """As an unquantised model has them, with each expert's outputs last. bfloat16 holds every value exactly."""
    result = dict(tensors)
    for name in [name.removesuffix(BLOCKS) for name in tensors if name.endswith(BLOCKS)]:
        blocks, scales = result.pop(name + BLOCKS), result.pop(name + SCALES, None)
        is_packed = blocks.dtype is UINT8 and blocks.ndim == 4 and blocks.shape[-1] == _BLOCK // 2
        if not is_packed or scales is None or (scales.dtype, scales.shape) != (UINT8, blocks.shape[:-1]):
            cause = f"{name}{BLOCKS} is {blocks} and {name}{SCALES} is {scales or 'absent'}, which is not MXFP4"
            raise Refusal(where, cause, "Download the model again.")
        result[name] = _decoded(blocks, scales, dtype).permute(0, 2, 1)
    return result


def _decoded(blocks: Lazy, scales: Lazy, dtype: DType) -> Lazy:
    def compute(start: Shape, out: Array, reader: Reader) -> None:
        shape = out.shape
        first, skipped = divmod(start[2], _BLOCK)
        corner, size = (*start[:2], first), (*shape[:2], -(-(skipped + shape[2]) // _BLOCK))
        packed = blocks.crop((*corner, 0), (*size, _BLOCK // 2)).read(reader)
        values = _VALUES[np.stack([packed & 15, packed >> 4], -1).reshape(*size, _BLOCK)]
        powers = scales.crop(corner, size).read(reader).astype(np.int32) - 127
        with np.errstate(over="ignore"):
            rows = np.ldexp(values, powers[..., None]).reshape(*shape[:2], -1)
        casts.convert(rows[..., skipped : skipped + shape[2]], FLOAT32, dtype, out)

    return Computed(dtype, (*scales.shape[:2], scales.shape[2] * _BLOCK), compute)
