"""Block FP8, as DeepSeek and transformers store it: float8 values, and for each block a scale to multiply them by."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ckptjobs.core import kernels
from ckptjobs.core.dtypes import BFLOAT16, FLOAT8, FLOAT32, UINT8, Array, DType
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.lazy import Computed, Lazy, Shape
from ckptjobs.core.reader import Reader
from ckptjobs.core.values import cast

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


def _row_of_blocks(start: Shape, block: Shape) -> Shape:
    """The index of the scales for a strip that begins here."""
    return (*start[:-2], start[-2] // block[0])


def _strips(start: Shape, out: Array, height: int) -> Iterator[tuple[Shape, Array]]:
    """The start and the view of each matrix of `out`'s rows that lie in one row of blocks."""
    first, stop = start[-2], start[-2] + out.shape[-2]
    edges = [first, *range(first - first % height + height, stop, height), stop]
    for outer in np.ndindex(out.shape[:-2]):
        for low, high in pairwise(edges):
            yield (*map(int.__add__, start[:-2], outer), low, start[-1]), out[outer][low - first : high - first]


def _for_each_column(of_blocks: Array, first: int, count: int, width: int) -> Array:
    if width > count:  # a config may name a width that is too large to repeat
        return of_blocks.take(np.arange(first, first + count) // width)
    blocks = of_blocks[first // width : (first + count - 1) // width + 1]
    return blocks.repeat(width)[first % width :][:count]


def _dequantized(weight: Lazy, scales: Lazy, block: Shape, dtype: DType) -> Lazy:
    def all_scales(reader: Reader) -> tuple[Array, bool]:
        """With whether they take every finite weight to a value in range."""
        values = scales.values(reader).astype(np.float32)
        values = np.exp2(values - 127) if scales.dtype is UINT8 else values
        largest = float(np.abs(values).max()) * float(_LARGEST)
        return values, weight.dtype is FLOAT8 and kernels.holds(dtype, largest)

    def compute(start: Shape, out: Array, reader: Reader) -> None:
        share = out.size / prod(weight.shape)
        factors, are_small = reader.shelf.value(scales, 4 * prod(scales.shape), partial(all_scales, reader), share)
        values = np.empty(out.shape, np.float32)
        are_finite = kernels.convert(weight.crop(start, out.shape).read(reader), weight.dtype, FLOAT32, values)
        for corner, strip in _strips(start, values, block[0]):
            strip *= _for_each_column(factors[_row_of_blocks(corner, block)], corner[-1], strip.shape[1], block[1])
        if are_finite and are_small:
            kernels.convert_in_range(values, dtype, out)
        else:
            kernels.convert(values, FLOAT32, dtype, out)

    return Computed(dtype, weight.shape, compute)


def dequantized(
    tensors: Mapping[str, Lazy], config: Mapping[str, Any], where: str | Path, dtype: DType = BFLOAT16
) -> dict[str, Lazy]:
    """Block-FP8 weights as `dtype`, without their scales. All else is unchanged."""
    result = dict(tensors)
    block = block_of(config, where)
    small = [name for name, t in tensors.items() if t.dtype.name.startswith("float8") and not name.endswith(SCALE)]
    if bare := [name for name in small if block is None or name + SCALE not in tensors]:
        cause = f"these weights are quantised to FP8, but lack block scales or a block size in the config: {some(bare)}"
        raise Refusal(where, cause, "Use the model's bfloat16 weights.")
    for name in small:
        assert block
        weight, scales = tensors[name], result.pop(name + SCALE)
        if weight.ndim < 2 or scales.shape != _grid(weight.shape, block):
            cause = f"{name} is {weight} in blocks of {list(block)}, which its scales, {scales}, do not fit"
            raise Refusal(where, cause, "Mend weight_block_size in config.json.")
        result[name] = _dequantized(weight, scales, block, dtype)
    return result


class _Quantized(Lazy):
    """The float8 values. Each row of blocks is read once, and leaves its multipliers for `scales`."""

    def __init__(self, weight: Lazy, block: Shape, scale_dtype: DType, powers_of_two: bool) -> None:
        self.dtype, self.shape = FLOAT8, weight.shape
        self._weight, self._block = weight, block
        self._scale_dtype, self._powers_of_two = scale_dtype, powers_of_two
        self._known: dict[Shape, Array] = {}

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        height, width = self._block
        for corner, strip in _strips(start, out, height):
            index = _row_of_blocks(corner, self._block)
            rows = self._rows(index, reader)
            multipliers = self._known[index] = self._multipliers(rows)
            bits = rows[corner[-2] % height :, corner[-1] :][: strip.shape[0], : strip.shape[1]]
            values = kernels.widened(bits, self._weight.dtype)
            values *= _for_each_column(multipliers, corner[-1], strip.shape[1], width)
            kernels.convert_in_range(values, FLOAT8, strip)

    def scales(self, start: Shape, out: Array, reader: Reader) -> None:
        for corner, row in _strips(start, out, 1):
            multipliers = self._known.pop(corner[:-1], None)
            if multipliers is None:
                multipliers = self._multipliers(self._rows(corner[:-1], reader))
            inverse = 1 / multipliers[corner[-1] : corner[-1] + row.size]
            row.view(self._scale_dtype.numeric)[0] = np.log2(inverse) + 127 if self._scale_dtype is UINT8 else inverse

    def _rows(self, index: Shape, reader: Reader) -> Array:
        """The bits of a row of blocks."""
        first = index[-1] * self._block[0]
        shape = min(self._block[0], self.shape[-2] - first), self.shape[-1]
        rows = self._weight.crop((*index[:-1], first, 0), (*[1] * (self.ndim - 2), *shape))
        return rows.read(reader).reshape(shape)

    def _multipliers(self, rows: Array) -> Array:
        """What each block's values are multiplied by, and so the reciprocal of its stored scale."""
        of_columns = kernels.magnitudes(rows, self._weight.dtype).max(axis=0)
        of_blocks = np.maximum.reduceat(of_columns, np.arange(0, len(of_columns), self._block[1]))
        peak = kernels.widened(of_blocks, self._weight.dtype)
        if not np.isfinite(peak).all():
            raise Refusal("--quantize-like-origin", "a weight is NaN or infinite", "Use an earlier iteration.")
        with np.errstate(over="ignore"):  # a reciprocal and a product, as torch divides a number by a tensor
            factor: Array = np.minimum(1 / np.where(peak > 0, peak, _LARGEST) * _LARGEST, np.float32(2**126))
        factor = np.where(peak > 0, factor, np.float32(1))
        if self._powers_of_two:
            return 1 / np.exp2(np.ceil(np.log2(1 / factor)))
        if self._scale_dtype is FLOAT32:
            return factor
        return 1 / (1 / factor).astype(self._scale_dtype.numeric).astype(np.float32)


def quantized(weight: Lazy, block: Shape, scale_dtype: DType, powers_of_two: bool) -> tuple[Lazy, Lazy]:
    """The float8 values and their scales. A block's largest value maps to float8's, and zeros get scale 1."""
    floats = weight if weight.dtype.floating else cast(weight, FLOAT32, "")  # peaks are found from a float's bits
    values = _Quantized(floats, block, scale_dtype, powers_of_two)
    return values, Computed(scale_dtype, _grid(weight.shape, block), values.scales)
