"""One tensor from chunks that are boxes in it, refused unless they cover it exactly once."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise, product, repeat
from math import prod

from ckptjobs.core.errors import Refusal
from ckptjobs.storage.location import Location
from ckptjobs.tensors.boxes import Shape, replaced
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy, join, zeros

Tile = tuple[Shape, Lazy]
"""A chunk's offsets in the whole tensor, and the chunk."""

_MOST_CUTS_A_CHUNK = 64


def _grid(dtype: DType, shape: Shape, tiles: Sequence[Tile]) -> Lazy | None:
    """None unless the chunks are all alike and tile the tensor. Most do, and that needs no search."""
    size = tiles[0][1].shape if tiles else ()
    if len(tiles) == 1 and (tiles[0][0], tiles[0][1].dtype, size) == ((0,) * len(shape), dtype, shape) and all(size):
        return tiles[0][1]
    if {(part.dtype, part.shape) for _, part in tiles} != {(dtype, size)} or len(size) != len(shape) or 0 in size:
        return None
    counts = [length // step for length, step in zip(shape, size, strict=True)]
    if prod(counts) != len(tiles) or prod(size) * len(tiles) != prod(shape):
        return None
    by_corner = dict(tiles)
    try:
        parts = [by_corner[at] for at in product(*map(range, repeat(0), shape, size))]
    except KeyError:
        return None
    for axis, count in reversed(list(enumerate(counts))):
        if count > 1:
            parts = [join(parts[first : first + count], axis) for first in range(0, len(parts), count)]
    return parts[0]


def assemble(dtype: DType, shape: Shape, tiles: Sequence[Tile], where: Location, name: str) -> Lazy:
    """Cut the tensor into slabs, axis by axis, so that finding a region's chunks is a bisection on each axis."""
    if whole := _grid(dtype, shape, tiles):
        return whole
    budget = _MOST_CUTS_A_CHUNK * len(tiles)

    def refuse(cause: str) -> Refusal:
        fix = "Wait for the save to finish, copy it again whole, or choose another iteration."
        return Refusal(where, f"the chunks of {name} {cause}", fix)

    def slab(tiles: Sequence[Tile], corner: Shape, axis: int) -> Lazy:
        nonlocal budget
        if not tiles:
            raise refuse(f"leave a gap at {list(corner)} of {list(shape)}")
        if axis == len(shape):
            if len(tiles) > 1:
                raise refuse(f"overlap at {list(corner)}")
            return tiles[0][1]
        if len(tiles) == 1 and tiles[0][1].shape[axis:] == shape[axis:]:
            return tiles[0][1]
        edges = sorted({0, shape[axis], *(at[axis] + end for at, part in tiles for end in (0, part.shape[axis]))})
        slabs: list[list[Tile]] = [[] for _ in edges[1:]]
        for at, part in tiles:
            first, stop = bisect_left(edges, at[axis]), bisect_left(edges, at[axis] + part.shape[axis])
            if stop == first + 1:
                slabs[first].append((at, part))
                continue
            if (budget := budget - (stop - first)) < 0:
                raise refuse("overlap, or are on no grid")
            for index, (low, high) in enumerate(pairwise(edges[first : stop + 1]), first):
                slabs[index].append((replaced(at, axis, low), part.narrow(axis, low - at[axis], high - low)))
        starts = (replaced(corner, axis, low) for low in edges)
        return join([slab(inside, start, axis + 1) for inside, start in zip(slabs, starts, strict=False)], axis)

    tiles = [(at, part) for at, part in tiles if 0 not in part.shape]
    for at, part in tiles:
        if part.dtype is not dtype:
            raise refuse(f"are of two dtypes, {dtype} and {part.dtype}")
        if not len(at) == part.ndim == len(shape) or any(map(int.__gt__, map(int.__add__, at, part.shape), shape)):
            raise refuse(f"do not fit its shape {list(shape)}: one of {list(part.shape)} is at {list(at)}")
    return zeros(dtype, shape) if 0 in shape else slab(tiles, (0,) * len(shape), 0)
