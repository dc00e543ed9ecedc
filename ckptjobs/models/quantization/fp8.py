"""Block FP8, as DeepSeek and transformers store it: float8 values, and for each block a scale to multiply them by."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np

from ckptjobs.core.errors import Refusal, some
from ckptjobs.storage.location import Location
from ckptjobs.tensors import casts, fused
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import BY_NAME, FLOAT8, FLOAT16, FLOAT32, UINT8, Array, DType
from ckptjobs.tensors.lazy import Computed, Lazy
from ckptjobs.tensors.reader import BLOCK, Reader
from ckptjobs.tensors.values import cast

SCALE = "_scale_inv"
"""What a weight's name is followed by in the name of its scales."""

_OTHER_SCALES = ("scale", "qscale_weight")
"""What DeepSeek-V4 and Mistral call the scales that lie beside a module's `weight`."""

_LARGEST = np.float32(448)
_EXPONENTS = (UINT8, BY_NAME["float8_e8m0fnu"])


def settings_of(config: Mapping[str, Any]) -> Any:
    """The `quantization_config`, from where transformers looks for it."""
    text = config.get("text_config")
    return config.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)


def scale_names(tensors: Mapping[str, Lazy]) -> dict[str, str]:
    """Each weight that has block scales -> their name. Beside a weight of 16 bits, a `scale` is something else."""
    found = {}
    for name in tensors:
        if name.endswith(SCALE) and name.removesuffix(SCALE) in tensors:
            found[name.removesuffix(SCALE)] = name
        elif name.endswith(_OTHER_SCALES):
            module, _, last = name.rpartition(".")
            weight = tensors.get(f"{module}.weight")
            if last in _OTHER_SCALES and weight is not None and weight.dtype.size == 1:
                found.setdefault(f"{module}.weight", name)
    return found


def block_of(config: Mapping[str, Any], where: str | Location) -> Shape | None:
    """The rows and columns of a block, or None if the model is not block FP8."""
    settings = settings_of(config)
    if not isinstance(settings, dict) or settings.get("quant_method") != "fp8" or not settings.get("weight_block_size"):
        return None
    block = settings["weight_block_size"]
    if not isinstance(block, list) or [type(size) is int and size > 0 for size in block] != [True, True]:
        raise Refusal(where, f"its weight_block_size is {block}, not two sizes", "Mend config.json.")
    return tuple(block)


def grid(shape: Shape, block: Shape) -> Shape:
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True)))


def _matrices(start: Shape, out: Array) -> Iterator[tuple[Shape, Shape]]:
    """Each matrix of a region: its index in the tensor, and in `out`."""
    for index in product(*map(range, out.shape[:-2])):
        yield tuple(map(int.__add__, start, index)), index


def _blocks_over(first: int, count: int, side: int) -> slice:
    return slice(first // side, (first + count - 1) // side + 1)


def _for_each_column(of_blocks: Array, first: int, count: int, width: int) -> Array:
    if width > count:  # a config may name a width that is too large to repeat
        return of_blocks.take(np.arange(first, first + count) // width, 1)
    return of_blocks[:, _blocks_over(first, count, width)].repeat(width, 1)[:, first % width :][:, :count]


def _scale(bits: Array, source: DType, out: Array, target: DType, corner: Shape, factors: Array, block: Shape) -> None:
    """For the part of a matrix that begins at `corner`. `factors` has the rows of blocks that it touches, whole."""
    by_column = _for_each_column(factors, corner[1], out.shape[1], block[1])
    fused.scale(bits, source, out, target, by_column, corner[0] % block[0], block[0])


def _dequantized(weight: Lazy, scales: Lazy, block: Shape, dtype: DType) -> Lazy:
    def all_scales(reader: Reader) -> Array:
        values = scales.values(reader).astype(np.float32)
        return np.exp2(values - 127) if scales.dtype is UINT8 else values

    def compute(start: Shape, out: Array, reader: Reader) -> None:
        share = out.size / prod(weight.shape)
        factors = reader.cache.value(scales, 4 * prod(scales.shape), partial(all_scales, reader), share)
        bits = weight.crop(start, out.shape).read(reader)
        blocks = _blocks_over(start[-2], out.shape[-2], block[0])
        for matrix, index in _matrices(start, out):
            _scale(bits[index], weight.dtype, out[index], dtype, start[-2:], factors[matrix][blocks], block)

    return Computed(dtype, weight.shape, compute, widens=False)


def dequantized(
    tensors: Mapping[str, Lazy],
    config: Mapping[str, Any],
    where: str | Location,
    dtype: DType,
    like: Mapping[str, Lazy] | None = None,
) -> dict[str, Lazy]:
    """Block-FP8 weights times their scales in float32, rounded once. The scales go, and all else is unchanged.

    A weight gets the dtype that it has in `like`, and else `dtype`.
    """
    result = dict(tensors)
    block, scaled = block_of(config, where), scale_names(tensors)
    small = [name for name, t in tensors.items() if t.dtype.name.startswith("float8") and t.dtype not in _EXPONENTS]
    fix = "Use the model's bfloat16 weights."
    if bare := [name for name in small if block is None or name not in scaled]:
        cause = f"these weights are quantised to FP8, but lack block scales or a block size in the config: {some(bare)}"
        raise Refusal(where, cause, fix)
    if others := [f"{name} ({tensors[name].dtype})" for name in sorted(scaled.keys() - small)]:
        raise Refusal(where, f"these weights have scales, but are not FP8: {some(others)}", fix)
    for name in small:
        assert block
        weight, scales = tensors[name], result.pop(scaled[name])
        if weight.ndim < 2 or scales.shape != grid(weight.shape, block):
            cause = f"{name} is {weight} in blocks of {list(block)}, which its scales, {scales}, do not fit"
            raise Refusal(where, cause, "Mend weight_block_size in config.json.")
        twin = like.get(name) if like else None
        wanted = twin.dtype if twin is not None and twin.dtype.floating and twin.dtype.size > 1 else dtype
        product_dtype = FLOAT32 if wanted is FLOAT16 else wanted  # the cast refuses what float16 cannot hold
        result[name] = cast(_dequantized(weight, scales, block, product_dtype), wanted, name)
    return result


class _Quantized(Lazy):
    """The float8 values. Each row of blocks is read once, and leaves its multipliers for `scales`."""

    def __init__(self, weight: Lazy, block: Shape, scale_dtype: DType, powers_of_two: bool, name: str) -> None:
        self.dtype, self.shape = FLOAT8, weight.shape
        self._weight, self._block, self._name = weight, block, name
        self._scale_dtype, self._powers_of_two = scale_dtype, powers_of_two
        self._known: dict[Shape, Array] = {}

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        height = self._block[0]
        step = height * max(1, BLOCK // self._weight.dtype.size // (height * self.shape[-1]))
        first, stop = start[-2], start[-2] + out.shape[-2]
        edges = [first, *range(first - first % height + step, stop, step), stop]
        for (matrix, index), (low, high) in product(_matrices(start, out), pairwise(edges)):
            self._fill_rows(matrix, (low, start[-1]), out[index][low - first : high - first], reader)

    def _fill_rows(self, matrix: Shape, corner: Shape, out: Array, reader: Reader) -> None:
        blocks = _blocks_over(corner[0], len(out), self._block[0])
        whole = self._rows(matrix, blocks, reader)
        multipliers = self._multipliers(whole)
        self._known.update(((*matrix, number), row) for number, row in enumerate(multipliers, blocks.start))
        bits = whole[corner[0] % self._block[0] :, corner[1] :][: out.shape[0], : out.shape[1]]
        _scale(bits, self._weight.dtype, out, FLOAT8, corner, multipliers, self._block)

    def scales(self, start: Shape, out: Array, reader: Reader) -> None:
        for matrix, index in _matrices(start, out):
            for number, row in enumerate(out[index].view(self._scale_dtype.numeric), start[-2]):
                multipliers = self._known.pop((*matrix, number), None)
                if multipliers is None:
                    [multipliers] = self._multipliers(self._rows(matrix, slice(number, number + 1), reader))
                inverse = 1 / multipliers[start[-1] : start[-1] + row.size]
                row[...] = np.log2(inverse) + 127 if self._scale_dtype is UINT8 else inverse

    def _rows(self, matrix: Shape, blocks: slice, reader: Reader) -> Array:
        """The bits of whole rows of blocks."""
        first, stop = blocks.start * self._block[0], min(blocks.stop * self._block[0], self.shape[-2])
        shape = stop - first, self.shape[-1]
        return self._weight.crop((*matrix, first, 0), (*[1] * len(matrix), *shape)).read(reader).reshape(shape)

    def _multipliers(self, rows: Array) -> Array:
        """What each block's values are multiplied by, and so the reciprocal of its stored scale."""
        (height, width), columns = self._block, rows.shape[1]
        full, rest = np.split(rows, [len(rows) - len(rows) % height])
        parts = [part.reshape(-1, min(height, len(part)), columns) for part in (full, rest) if len(part)]
        of_columns = np.concatenate([casts.peaks(part, self._weight.dtype, 1) for part in parts])
        peak = casts.widened(np.maximum.reduceat(of_columns, np.arange(0, columns, width), 1), self._weight.dtype)
        if not np.isfinite(peak).all():
            cause = "it holds NaN or infinite values, which --quantize-like-origin cannot quantise"
            raise Refusal(self._name, cause, "Use an earlier iteration.")
        with np.errstate(over="ignore"):  # a reciprocal and a product, as torch divides a number by a tensor
            factor: Array = np.minimum(1 / np.where(peak > 0, peak, _LARGEST) * _LARGEST, np.float32(2**126))
        factor = np.where(peak > 0, factor, np.float32(1))
        if self._powers_of_two:
            return 1 / np.exp2(np.ceil(np.log2(1 / factor)))
        if self._scale_dtype is FLOAT32:
            return factor
        return 1 / (1 / factor).astype(self._scale_dtype.numeric).astype(np.float32)


def quantized(weight: Lazy, block: Shape, scale_dtype: DType, powers_of_two: bool, name: str) -> tuple[Lazy, Lazy]:
    """The float8 values and their scales. A block's largest value maps to float8's, and zeros get scale 1."""
    floats = weight if weight.dtype.floating else cast(weight, FLOAT32, name)  # peaks are found from a float's bits
    values = _Quantized(floats, block, scale_dtype, powers_of_two or scale_dtype in _EXPONENTS, name)
    return values, Computed(scale_dtype, grid(weight.shape, block), values.scales)
