"""A quantised weight's values, as a lazy tensor."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from ckptjobs.models.quantization.scheme import Contents, Parts, Scheme, shape_of
from ckptjobs.tensors import groups
from ckptjobs.tensors.boxes import Shape, matrices
from ckptjobs.tensors.dtypes import FLOAT16, FLOAT32, Array, DType
from ckptjobs.tensors.lazy import Computed, Lazy, assign
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import cast


def _span(first: int, count: int, side: int) -> tuple[int, int]:
    """The first of the groups of this size that a range touches, and how many it touches."""
    return first // side, (first + count - 1) // side - first // side + 1


def _fill(scheme: Scheme, parts: Parts, dtype: DType, start: Shape, out: Array, reader: Reader) -> None:
    leading, (row, column) = start[:-2], start[-2:]
    count, (rows, columns) = out.shape[:-2], out.shape[-2:]
    height, width = scheme.group
    in_a_word = parts.codes.dtype.size * 8 // scheme.code.bits
    first_word, words = _span(column, columns, in_a_word)
    left, covered = first_word * in_a_word, words * in_a_word
    codes = parts.codes.crop((*leading, row, first_word), (*count, rows, words)).read(reader).view(np.uint8)

    corner, size = zip(_span(row, rows, height), _span(left, covered, width), strict=True)
    bits = parts.scales.crop((*leading, *corner), (*count, *size)).read(reader)
    global_scale = 1.0 if parts.global_scale is None else parts.global_scale.values(reader).item()
    scales = scheme.scale_values(bits, parts.scales.dtype, global_scale)

    is_direct = covered == columns and out.strides[-1] == out.itemsize
    made = out if is_direct else np.empty((*count, rows, covered), out.dtype)
    within_group = row % height, left % width
    for _, index in matrices(start, out.shape):
        groups.decode(codes[index], scheme.code, made[index], dtype, scales[index], scheme.group, within_group)
    if not is_direct:
        assign(out, made[..., column - left :][..., :columns])


def decoded(name: str, scheme: Scheme, tensors: Mapping[str, Lazy], dtype: DType) -> Lazy:
    """The weight of this name among a model's tensors. Each product is made in float32, and rounded once."""
    parts = scheme.parts([tensors[part] for part in scheme.names(name)])
    products = FLOAT32 if dtype is FLOAT16 else dtype  # the cast refuses what float16 cannot hold
    values = Computed(products, shape_of(parts, scheme), partial(_fill, scheme, parts, products), widens=False)
    return scheme.as_matrices(cast(values, dtype, name))


def dequantized(tensors: Mapping[str, Lazy], contents: Contents, dtype: DType) -> dict[str, Lazy]:
    """The tensors of these quantised weights go, and all else is unchanged."""
    gone = contents.tensor_names()
    plain = {name: decoded(name, weight.scheme, tensors, dtype) for name, weight in contents.weights.items()}
    return {name: tensor for name, tensor in tensors.items() if name not in gone} | plain
