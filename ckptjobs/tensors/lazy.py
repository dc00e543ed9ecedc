"""Lazy tensors: a dtype, a shape, and one verb that fills a buffer with a region.

Building one does no I/O and takes time that does not depend on its size. Buffers hold raw bits (`DType.raw`).
"""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from ckptjobs.tensors import fused
from ckptjobs.tensors.boxes import (
    Shape,
    along,
    boxes_of_run,
    cut_along,
    is_run,
    lies_within,
    matching_groups,
    regions,
    replaced,
    selection,
    shared,
    window,
)
from ckptjobs.tensors.dtypes import Array, DType
from ckptjobs.tensors.read_cache import BAND
from ckptjobs.tensors.reader import BLOCK, Reader
from ckptjobs.tensors.reads import Reads

_SMALL_RUN = 32 << 10  # bytes below which it is quicker to read many runs at once and sort them in memory
_SORTED_AT_ONCE = BLOCK // 4
_COMPUTED_AT_ONCE = BLOCK // 8  # elements, as arithmetic widens them to float32


def assign(out: Array, source: Array) -> None:
    """Copy, at speed even where that transposes."""
    out, source = out.squeeze(), source.squeeze()
    if out.ndim != 2 or (out.strides[0] < out.strides[1]) == (source.strides[0] < source.strides[1]):
        out[...] = source
    elif out.strides[0] > out.strides[1]:
        fused.transpose(source.T, out)
    else:
        fused.transpose(source, out.T)


class Lazy:
    """No `ABC`, whose `isinstance` is several times slower."""

    __slots__ = ("dtype", "shape")
    dtype: DType
    shape: Shape

    @abstractmethod
    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        """Write into `out`, which may be any non-empty view, the region of its shape that begins at `start`."""

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        """As `fill`, but `out` need not be filled before `reads` has run."""
        self.fill(start, out, reads.reader)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    def read(self, reader: Reader) -> Array:
        """All the raw bits. Crop first: this takes the tensor's size in memory."""
        out = np.empty(self.shape, self.dtype.raw)
        if out.size:
            self.fill((0,) * self.ndim, out, reader)
        return out

    def values(self, reader: Reader) -> Array:
        return self.read(reader).view(self.dtype.numeric)

    def crop(self, start: Shape, shape: Shape) -> "Lazy":
        assert lies_within(start, shape, self.shape), self
        return self if shape == self.shape else _Cropped(self, start, shape)

    def narrow(self, axis: int, start: int, length: int) -> "Lazy":
        axis %= self.ndim
        return self.crop(replaced((0,) * self.ndim, axis, start), replaced(self.shape, axis, length))

    def split(self, sizes: Sequence[int], axis: int = 0) -> list["Lazy"]:
        return [self.crop(*slab) for slab in cut_along(self.shape, tuple(sizes), axis % self.ndim)]

    def chunk(self, count: int, axis: int = 0) -> list["Lazy"]:
        """`count` equal parts."""
        return self.split([self.shape[axis] // count] * count, axis)

    def permute(self, *order: int | None) -> "Lazy":
        """Reorder axes. `None` adds an axis of size 1, and an axis of size 1 may be left out."""
        return _Rearranged(self, order)

    def select(self, index: int, axis: int = 0) -> "Lazy":
        start, shape, others = selection(self.shape, index, axis % self.ndim)
        return self.crop(start, shape).permute(*others)

    def unstack(self) -> list["Lazy"]:
        """`select` at each place of the first axis."""
        others = tuple(range(1, self.ndim))
        return [piece.permute(*others) for piece in self.slices(0)]

    def slices(self, axis: int) -> list["Lazy"]:
        """`narrow` to each place of an axis. A subclass may find all at once, as for a stack of experts."""
        return [self.narrow(axis, index, 1) for index in range(self.shape[axis])]

    def unsqueeze(self, axis: int = 0) -> "Lazy":
        axis %= self.ndim + 1
        return self.permute(*range(axis), None, *range(axis, self.ndim))

    def take(self, indices: Array | Sequence[int], axis: int = 0) -> "Lazy":
        """Row `i` of the result, along `axis`, is row `indices[i]`."""
        return _Taken(self, np.asarray(indices, np.int64), axis % self.ndim)

    def reshape(self, *shape: int) -> "Lazy":
        """The same elements in row order. Whole rows, and any region of a flat buffer, are plain reads."""
        assert prod(shape) == prod(self.shape), (shape, self)
        return self if shape == self.shape else _Reshaped(self, shape)

    def stored_run(self, first: int) -> "Lazy | None":
        """Of a flat tensor: the elements from `first` on, as far as they lie together in one file. None if in none."""
        return None


class Held(Lazy):
    """Bits that are in memory already."""

    __slots__ = ("array",)

    def __init__(self, array: Array, dtype: DType) -> None:
        self.array, self.dtype, self.shape = array.view(dtype.raw), dtype, array.shape

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        assign(out, window(self.array, start, out.shape))


class Computed(Lazy):
    """Values that `compute(start, out, reader)` writes into `out`, which has their raw dtype, for any region.

    With `widens` false it keeps no wide copy of a region, and so is given a whole block at a time.
    """

    __slots__ = ("at_once", "compute")

    def __init__(
        self, dtype: DType, shape: Shape, compute: Callable[[Shape, Array, Reader], None], widens: bool = True
    ) -> None:
        self.dtype, self.shape, self.compute = dtype, shape, compute
        self.at_once = _COMPUTED_AT_ONCE if widens else BLOCK // max(dtype.size, 2)

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        for corner, shape in regions(out.shape, self.at_once):
            self.compute(tuple(map(int.__add__, start, corner)), window(out, corner, shape), reader)

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        if out.size * 4 <= _COMPUTED_AT_ONCE:  # so small that many at once take little memory
            reads.call(partial(self.fill, start, out, reads.reader))
        else:
            self.fill(start, out, reads.reader)


class Moved(Lazy):
    """A tensor whose bits are in a file or in other tensors. It passes a request on, and waits for nothing."""

    __slots__ = ()

    @abstractmethod
    def request(self, start: Shape, out: Array, reads: Reads) -> None: ...

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        reads = Reads(reader)
        self.request(start, out, reads)
        reads.run()


class _Cropped(Moved):
    __slots__ = ("corner", "source")

    def __init__(self, source: Lazy, corner: Shape, shape: Shape) -> None:
        self.source, self.corner, self.dtype, self.shape = source, shared(corner), source.dtype, shared(shape)

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        self.source.request(tuple(map(int.__add__, start, self.corner)), out, reads)

    def crop(self, start: Shape, shape: Shape) -> Lazy:
        assert lies_within(start, shape, self.shape), self
        return self if shape == self.shape else self.source.crop(tuple(map(int.__add__, start, self.corner)), shape)

    def slices(self, axis: int) -> list[Lazy]:
        if self.shape[axis] != self.source.shape[axis]:
            return super().slices(axis)
        shape = replaced(self.shape, axis, 1)
        return [piece.crop(self.corner, shape) for piece in self.source.slices(axis)]

    def stored_run(self, first: int) -> Lazy | None:
        run = self.source.stored_run(self.corner[0] + first)
        return run and run.narrow(0, 0, min(run.shape[0], self.shape[0] - first))


class _Axes(NamedTuple):
    """How one order of axes leads back to the source's."""

    order: tuple[int | None, ...]
    shape: Shape
    in_source_order: Shape
    of_source: Shape
    """Where each of the source's axes is, or -1 if it was left out."""
    along_rows: int | None
    """The axis that runs along the source's rows, unless it is still the last."""


@lru_cache(1 << 12)
def _axes(order: tuple[int | None, ...], source: Shape) -> _Axes:
    shape = tuple(1 if there is None else source[there] for there in order)
    assert prod(shape) == prod(source), (order, source)
    long_axes = [there for there in order if there is not None and source[there] > 1]
    is_transposed = long_axes and long_axes[-1] != max(long_axes)
    return _Axes(
        order,
        shape,
        tuple(sorted(range(len(order)), key=lambda here: order[here] or 0)),
        tuple(order.index(there) if there in order else -1 for there in range(len(source))),
        order.index(max(long_axes)) if is_transposed else None,
    )


@lru_cache(1 << 12)
def _in_source(places: Shape, start: Shape, shape: Shape) -> tuple[Shape, Shape]:
    return tuple(map((*start, 0).__getitem__, places)), tuple(map((*shape, 1).__getitem__, places))


class _Rearranged(Moved):
    __slots__ = ("axes", "source")

    def __init__(self, source: Lazy, order: tuple[int | None, ...]) -> None:
        self.source, self.axes, self.dtype = source, _axes(order, source.shape), source.dtype
        self.shape = self.axes.shape

    def permute(self, *order: int | None) -> Lazy:
        return self.source.permute(*[None if here is None else self.axes.order[here] for here in order])

    def crop(self, start: Shape, shape: Shape) -> Lazy:
        """The source may have a part that holds it all. A transposed tensor stays whole, for its bands' sake."""
        if self.axes.along_rows is not None or shape == self.shape or 0 in shape:
            return super().crop(start, shape)
        return self.source.crop(*_in_source(self.axes.of_source, start, shape)).permute(*self.axes.order)

    def unstack(self) -> list[Lazy]:
        first, *others = self.axes.order
        if self.axes.along_rows is not None or first is None or 0 in self.shape:
            return super().unstack()
        return [piece.permute(*others) for piece in self.source.slices(first)]

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        if self.axes.along_rows is None:
            self._pass_on(start, out, reads)
        else:
            self._transpose(self.axes.along_rows, start, out, reads)

    def _transpose(self, axis: int, start: Shape, out: Array, reads: Reads) -> None:
        """`axis` runs along the source's rows. A few of its places need a little of every row, and the next few need
        the same rows again. So a wide band is read once and shelved."""
        length, size = out.shape[axis], self.shape[axis]
        width = BAND // (out.nbytes // length)
        if min(width, size) < 2 * length:
            return self._pass_on(start, out, reads)
        for first in range(start[axis] - start[axis] % width, start[axis] + length, width):
            low, high = max(first, start[axis]), min(first + width, start[axis] + length)
            part = along(out, axis, low - start[axis], high - start[axis])
            band = replaced(start, axis, first), replaced(out.shape, axis, min(width, size - first))
            load = partial(self._band, *band, reads.reader)
            item = reads.reader.cache.item((self, band), prod(band[1]) * out.itemsize, load, part.size / prod(band[1]))
            if item:
                item.value().fill(replaced((0,) * self.ndim, axis, low - first), part, reads.reader)
            else:
                self._pass_on(replaced(start, axis, low), part, reads)
        return None

    def _band(self, start: Shape, shape: Shape, reader: Reader) -> Lazy:
        order = self.axes.in_source_order
        pages = reader.cache.pages(prod(shape) * self.dtype.size).view(self.dtype.raw)
        band = pages.reshape([shape[here] for here in order]).transpose(np.argsort(order))
        reads = Reads(reader)
        self._pass_on(start, band, reads)
        reads.run()
        return Held(band, self.dtype)

    def _pass_on(self, start: Shape, out: Array, reads: Reads) -> None:
        corner, shape = _in_source(self.axes.of_source, start, out.shape)
        # Only axes of size 1 come and go, so this reshape is a view.
        self.source.request(corner, out.transpose(self.axes.in_source_order).reshape(shape), reads)


@lru_cache(1 << 8)
def _edges(shapes: tuple[Shape, ...], axis: int) -> tuple[Shape, Shape]:
    """Where each part begins and the last ends, and the shape of them all."""
    assert len({replaced(shape, axis, 0) for shape in shapes}) == 1, shapes
    edges = 0, *accumulate([shape[axis] for shape in shapes])
    return edges, replaced(shapes[0], axis, edges[-1])


class _Joined(Moved):
    __slots__ = ("axis", "edges", "parts")

    def __init__(self, parts: Sequence[Lazy], axis: int) -> None:
        self.parts, self.axis, self.dtype = tuple(parts), axis, parts[0].dtype
        self.edges, self.shape = _edges(tuple([part.shape for part in parts]), axis)

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        axis, edges = self.axis, self.edges
        first, stop = start[axis], start[axis] + out.shape[axis]
        position = first
        while position < stop:
            index = bisect_right(edges, position) - 1
            end = min(edges[index + 1], stop)
            part = out if end - position == stop - first else along(out, axis, position - first, end - first)
            self.parts[index].request(replaced(start, axis, position - edges[index]), part, reads)
            position = end

    def crop(self, start: Shape, shape: Shape) -> Lazy:
        """A region inside one part needs nothing of the others, as with a layer or an expert of a stack."""
        axis, edges = self.axis, self.edges
        index = bisect_right(edges, start[axis]) - 1
        if index < len(self.parts) and start[axis] + shape[axis] <= edges[index + 1]:
            part = self.parts[index]
            return part if shape == part.shape else part.crop(replaced(start, axis, start[axis] - edges[index]), shape)
        return super().crop(start, shape)

    def slices(self, axis: int) -> list[Lazy]:
        is_stack = axis == self.axis and self.edges == tuple(range(len(self.edges)))
        return list(self.parts) if is_stack else super().slices(axis)

    def stored_run(self, first: int) -> Lazy | None:
        index = bisect_right(self.edges, first) - 1
        return self.parts[index].stored_run(first - self.edges[index])


class _Taken(Moved):
    __slots__ = ("axis", "indices", "source")

    def __init__(self, source: Lazy, indices: Array, axis: int) -> None:
        assert not indices.size or 0 <= indices.min() <= indices.max() < source.shape[axis], source
        self.source, self.indices, self.axis = source, indices, axis
        self.dtype, self.shape = source.dtype, replaced(source.shape, axis, len(indices))

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        axis = self.axis
        wanted = self.indices[start[axis] : start[axis] + out.shape[axis]]
        breaks = np.flatnonzero(np.diff(wanted) != 1) + 1
        if len(breaks) < 4 or out.nbytes // len(breaks) >= _SMALL_RUN:
            for first, stop in pairwise([0, *breaks.tolist(), len(wanted)]):
                self.source.request(replaced(start, axis, int(wanted[first])), along(out, axis, first, stop), reads)
            return
        for corner, shape in regions(out.shape, _SORTED_AT_ONCE // out.itemsize):
            self._sort(tuple(map(int.__add__, start, corner)), window(out, corner, shape), reads.reader)

    def _sort(self, start: Shape, out: Array, reader: Reader) -> None:
        """For many short runs, as in a rotary reordering: read each cluster of nearby rows once."""
        axis = self.axis
        wanted = self.indices[start[axis] : start[axis] + out.shape[axis]]
        ordered = np.sort(wanted)
        gaps = np.flatnonzero(np.diff(ordered) > 4) + 1
        firsts, lasts = ordered[np.r_[0, gaps]], ordered[np.r_[gaps - 1, -1]]
        places = np.r_[0, np.cumsum(lasts - firsts + 1)]
        rows = np.empty(replaced(out.shape, axis, int(places[-1])), out.dtype)
        reads = Reads(reader)
        for first, (place, stop) in zip(firsts.tolist(), pairwise(places.tolist()), strict=True):
            self.source.request(replaced(start, axis, first), along(rows, axis, place, stop), reads)
        reads.run()
        cluster = np.searchsorted(firsts, wanted, "right") - 1
        np.take(rows, wanted - firsts[cluster] + places[cluster], axis, out, "clip")


class _Reshaped(Moved):
    __slots__ = ("source",)

    def __init__(self, source: Lazy, shape: Shape) -> None:
        self.source, self.dtype, self.shape = source, source.dtype, shape

    def reshape(self, *shape: int) -> Lazy:
        return self if shape == self.shape else self.source.reshape(*shape)

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        if is_run(out.shape, self.shape) and out.flags.c_contiguous:
            self._request_run(start, out.reshape(-1), reads)
        elif is_run(out.shape, self.shape):
            assign(out, self.crop(start, out.shape).read(reads.reader))
        elif self.source.ndim == 1:
            self._request_columns(start, out, reads)
        else:
            self._pick(start, out, reads.reader)

    def _request_run(self, start: Shape, flat: Array, reads: Reads) -> None:
        first = 0
        for at, size in zip(start, self.shape, strict=True):
            first = first * size + at
        done = 0
        for corner, box in boxes_of_run(self.source.shape, first, first + flat.size):
            self.source.request(corner, flat[done : done + prod(box)].reshape(box), reads)
            done += prod(box)

    def _request_columns(self, start: Shape, out: Array, reads: Reads) -> None:
        """Rows that lie together in a file are read as a tensor that was saved with this shape would be."""
        inner = self.shape[1:]
        width = prod(inner)
        done = 0
        while done < len(out):
            first = (start[0] + done) * width
            run = self.source.stored_run(first)
            if run and run.shape[0] >= width:
                count = min(run.shape[0] // width, len(out) - done)
                rows = run.narrow(0, 0, count * width).reshape(count, *inner)
            elif width * out.itemsize > BLOCK:
                count = 1
                rows = self.source.narrow(0, first, width).reshape(*inner).unsqueeze()
            else:
                count = 1 if run else min(BLOCK // (width * out.itemsize), len(out) - done)
                values = self.source.narrow(0, first, count * width).read(reads.reader)
                rows = Held(values.reshape(count, *inner), self.dtype)
            rows.request((0, *start[1:]), out[done : done + count], reads)
            done += count

    def _pick(self, start: Shape, out: Array, reader: Reader) -> None:
        # In each group of axes, read the source's bounding box.
        corner: list[int] = []
        box: list[int] = []
        picks = []
        for ours, theirs in matching_groups(self.shape, self.source.shape):
            flat = np.zeros((), np.int64)
            for first, count, size in zip(start[ours], out.shape[ours], self.shape[ours], strict=True):
                flat = flat[..., None] * size + np.arange(first, first + count)
            places = np.unravel_index(flat.ravel(), self.source.shape[theirs] or (1,))
            lows = [int(place.min()) for place in places]
            sizes = [int(place.max()) - low + 1 for place, low in zip(places, lows, strict=True)]
            picks.append((prod(sizes), np.ravel_multi_index([p - a for p, a in zip(places, lows, strict=True)], sizes)))
            if theirs.stop > theirs.start:
                corner += lows
                box += sizes
        values = self.source.crop(tuple(corner), tuple(box)).read(reader).reshape([size for size, _ in picks])
        for axis, (size, pick) in enumerate(picks):
            if len(pick) != size:
                values = values.take(pick, axis)
        out[...] = values.reshape(out.shape)


def join(parts: Sequence[Lazy], axis: int = 0) -> Lazy:
    """The parts end to end along an axis. They must agree in dtype and on the other axes."""
    if len(parts) == 1:
        return parts[0]
    axis %= parts[0].ndim
    assert len({part.dtype for part in parts}) == 1, parts
    return _Joined(parts, axis)


def stack(parts: Sequence[Lazy], axis: int = 0) -> Lazy:
    return join([part.unsqueeze(axis) for part in parts], axis)


def zeros(dtype: DType, shape: Shape) -> Lazy:
    return Held(np.broadcast_to(np.zeros((), dtype.raw), shape), dtype)
