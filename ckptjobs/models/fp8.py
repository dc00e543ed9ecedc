"""Block FP8, as DeepSeek and transformers store it: float8 values, and for each block a scale to multiply them by."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ckptjobs.core.dtypes import BFLOAT16, FLOAT8, FLOAT32, UINT8, Array, DType
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.lazy import Computed, Lazy, Shape, regions
from ckptjobs.core.reader import Reader

SCALE = "_scale_inv"
"""What a weight's name is followed by in the name of its scales."""

_LARGEST = np.float32(448)


def block_of(config: Mapping[str, Any], where: str | Path) -> Shape | None:
    """The rows and columns of a block, or None if the model is not block FP8."""
    settings = config.get("quantization_config")
    if not isinstance(settings, dict) or settings.get("quant_method") != "fp8" or not settings.get("weight_block_size"):
        return None
    block = settings["weight_block_size"]
    if not isinstance(block, list) or [type(size) is int and size > 0 for size in block] != [True, True]:
        raise Refusal(where, f"its weight_block_size is {block}, not two sizes", "Mend config.json.")
    return tuple(block)


def _grid(shape: Shape, block: Shape) -> Shape:
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True)))


def _spread(of_blocks: Array, start: Shape, shape: Shape, block: Shape) -> Array:
    """One value for each element of a region, from one for each block that the region touches."""
    for axis, side in zip((-2, -1), block, strict=True):
        of_blocks = of_blocks.take((start[axis] % side + np.arange(shape[axis])) // side, axis)
    return of_blocks


def _blocks_under(start: Shape, shape: Shape, block: Shape) -> tuple[Shape, Shape]:
    first = (*start[:-2], *(at // side for at, side in zip(start[-2:], block, strict=True)))
    stop = _grid(tuple(map(int.__add__, start, shape)), block)
    return first, tuple(map(int.__sub__, stop, first))


def _factors(scales: Lazy, start: Shape, shape: Shape, block: Shape, reader: Reader) -> Array:
    values = scales.crop(*_blocks_under(start, shape, block)).values(reader).astype(np.float32)
    return _spread(np.exp2(values - 127) if scales.dtype is UINT8 else values, start, shape, block)


def _dequantized(weight: Lazy, scales: Lazy, block: Shape, dtype: DType) -> Lazy:
    table = np.arange(256, dtype=np.uint8).view(weight.dtype.numeric).astype(np.float32)

    def compute(start: Shape, shape: Shape, reader: Reader) -> Array:
        values = table.take(weight.crop(start, shape).read(reader))
        values *= _factors(scales, start, shape, block, reader)
        return values.astype(dtype.numeric)

    return Computed(dtype, weight.shape, compute)


def dequantized(
    tensors: Mapping[str, Lazy], config: Mapping[str, Any], where: str | Path, dtype: DType = BFLOAT16
) -> dict[str, Lazy]:
    """Block-FP8 weights as `dtype`, without their scales. All else is unchanged."""
    result = dict(tensors)
    block = block_of(config, where)
    small = [name for name, t in tensors.items() if t.dtype.name.startswith("float8") and not name.endswith(SCALE)]
    if bare := [name for name in small if block is None or name + SCALE not in tensors]:
        cause = f"these weights are quantised to FP8, but have no block scales, or config.json gives no block size: {some(bare)}"
        raise Refusal(where, cause, "Use the model's bfloat16 weights.")
    for name in small:
        assert block
        weight, scales = tensors[name], result.pop(name + SCALE)
        if weight.ndim < 2 or scales.shape != _grid(weight.shape, block):
            cause = f"{name} is {weight} in blocks of {list(block)}, which its scales, {scales}, do not fit"
            raise Refusal(where, cause, "Mend weight_block_size in config.json.")
        result[name] = _dequantized(weight, scales, block, dtype)
    return result


def quantized(weight: Lazy, block: Shape, scale_dtype: DType, powers_of_two: bool) -> tuple[Lazy, Lazy]:
    """The float8 values and their scales. A block's largest value maps to float8's, and zeros get scale 1."""

    def largest(start: Shape, shape: Shape, reader: Reader) -> Array:
        corner = (*start[:-2], *map(int.__mul__, start[-2:], block))
        sides = (
            min(n * side, size - at)
            for n, side, size, at in zip(shape[-2:], block, weight.shape[-2:], corner[-2:], strict=True)
        )
        values = np.abs(weight.crop(corner, (*shape[:-2], *sides)).values(reader).astype(np.float32))
        for axis, side in zip((-1, -2), reversed(block), strict=True):
            values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], side), axis)
        return values

    def multipliers(start: Shape, shape: Shape, reader: Reader) -> Array:
        """What each block's values are multiplied by, and so the reciprocal of its stored scale."""
        pieces = regions(shape, max(1, (1 << 19) // (block[0] * block[1])))
        found = [largest(tuple(map(int.__add__, start, at)), size, reader).ravel() for at, size in pieces]
        peak = np.concatenate(found).reshape(shape)
        if not np.isfinite(peak).all():
            raise Refusal("--quantize-like-origin", "a weight is NaN or infinite", "Use an earlier iteration.")
        with np.errstate(over="ignore"):  # a reciprocal and a product, as torch divides a number by a tensor
            factor: Array = np.minimum(1 / np.where(peak > 0, peak, _LARGEST) * _LARGEST, np.float32(2**126))
        factor = np.where(peak > 0, factor, np.float32(1))
        if powers_of_two:
            return 1 / np.exp2(np.ceil(np.log2(1 / factor)))
        return factor if scale_dtype is FLOAT32 else 1 / (1 / factor).astype(scale_dtype.numeric).astype(np.float32)

    def values(start: Shape, shape: Shape, reader: Reader) -> Array:
        factors = _spread(multipliers(*_blocks_under(start, shape, block), reader), start, shape, block)
        factors *= weight.crop(start, shape).values(reader).astype(np.float32)
        return np.clip(factors, -_LARGEST, _LARGEST).astype(FLOAT8.numeric)

    def scales(start: Shape, shape: Shape, reader: Reader) -> Array:
        inverse = 1 / multipliers(start, shape, reader)
        return (np.log2(inverse) + 127 if scale_dtype is UINT8 else inverse).astype(scale_dtype.numeric)

    return Computed(FLOAT8, weight.shape, values), Computed(scale_dtype, _grid(weight.shape, block), scales)
