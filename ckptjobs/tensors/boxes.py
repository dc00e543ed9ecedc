"""Regions of tensors, each a start and a shape. Thousands of experts ask the same questions, so answers are cached."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise, product
from math import prod
from typing import TypeVar

from ckptjobs.tensors.dtypes import Array

Shape = tuple[int, ...]
T = TypeVar("T")

_ROWS = 128  # regions end at multiples of this where they can, as the blocks of quantised weights do


@lru_cache(1 << 12)
def shared(values: T) -> T:
    """One object for equal tuples or sizes. A mixture of experts has a million, of few kinds."""
    return values


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def along(array: Array, axis: int, start: int, stop: int) -> Array:
    index = (*[slice(None)] * axis, slice(start, stop))
    return array[index]


@lru_cache(1 << 8)
def _slices(start: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))


def window(array: Array, start: Shape, shape: Shape) -> Array:
    return array if shape == array.shape else array[_slices(start, shape)]


def regions(shape: Shape, most: int) -> Iterator[tuple[Shape, Shape]]:
    """(start, shape) of boxes of at most `most` elements, which laid end to end are the tensor in row order."""
    if prod(shape) <= most:
        yield (0,) * len(shape), shape
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    inner = shape[axis + 1 :]
    step = most // prod(inner)
    if step > _ROWS:
        step -= step % _ROWS
    for outer in product(*map(range, shape[:axis])):
        for first in range(0, shape[axis], step):
            yield (*outer, first, *[0] * len(inner)), (*[1] * axis, min(step, shape[axis] - first), *inner)


def matrices(start: Shape, shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Each matrix of a region: its index in the tensor, and in the region."""
    for index in product(*map(range, shape[:-2])):
        yield tuple(map(int.__add__, start, index)), index


def boxes_of_run(shape: Shape, first: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """(start, shape) of the few boxes that, laid end to end, are the elements from `first` to `stop` in row order."""
    if not shape:
        yield (), ()
        return
    inner = shape[1:]
    width = prod(inner)
    while first < stop:
        row, within = divmod(first, width)
        rows = 0 if within else (stop - first) // width
        if rows:
            yield (row, *[0] * len(inner)), (rows, *inner)
            first += rows * width
        else:
            end = min(width, within + stop - first)
            for start, box in boxes_of_run(inner, within, end):
                yield (row, *start), (1, *box)
            first += end - within


def is_run(region: Shape, shape: Shape) -> bool:
    """Whether a region's elements follow each other in the row order of `shape`."""
    first_long = next((axis for axis, size in enumerate(region) if size > 1), len(region))
    return region[first_long + 1 :] == shape[first_long + 1 :]


@lru_cache(1 << 12)
def lies_within(start: Shape, shape: Shape, whole: Shape) -> bool:
    return all(0 <= a <= a + n <= size for a, n, size in zip(start, shape, whole, strict=True))


@lru_cache(1 << 12)
def selection(shape: Shape, index: int, axis: int) -> tuple[Shape, Shape, Shape]:
    """The start and shape of one place on an axis, and the other axes."""
    others = tuple(other for other in range(len(shape)) if other != axis)
    return replaced((0,) * len(shape), axis, index), replaced(shape, axis, 1), others


def matching_groups(one: Shape, other: Shape) -> Iterator[tuple[slice, slice]]:
    """The axes of two shapes of one size, in groups that hold as many elements on both sides."""
    ends = {prod(other[:count]): count for count in range(len(other) + 1)}
    ours = {prod(one[:count]): count for count in range(len(one) + 1)}
    cuts = [(0, 0), *((count, ends[size]) for size, count in ours.items() if size in ends)]
    return ((slice(a, b), slice(c, d)) for (a, c), (b, d) in pairwise(cuts))


@lru_cache(1 << 12)
def cut_along(shape: Shape, sizes: Shape, axis: int) -> tuple[tuple[Shape, Shape], ...]:
    """(start, shape) of slabs of these sizes."""
    assert sum(sizes) == shape[axis], (sizes, shape)
    starts = (replaced((0,) * len(shape), axis, first) for first in accumulate(sizes, initial=0))
    return tuple((start, replaced(shape, axis, size)) for start, size in zip(starts, sizes, strict=False))
