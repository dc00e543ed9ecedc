"""A weight's quantisation, as lazy tensors.

A weight is read in bands of whole rows. A band gives both its codes and its scales, which are written at different
times, so whichever is asked for first leaves the other in `PendingBands`.
"""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.models.quantization.pending_bands import PendingBands
from ckptjobs.models.quantization.scheme import Parts, Scheme
from ckptjobs.tensors import groups
from ckptjobs.tensors.boxes import Shape, matrices
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from ckptjobs.tensors.groups import Squares
from ckptjobs.tensors.lazy import Computed, Lazy
from ckptjobs.tensors.reader import BLOCK, Reader
from ckptjobs.tensors.reads import Reads
from ckptjobs.tensors.values import cast

_CODES, _SCALES = 0, 1


class _Bands:
    """A weight's matrices, cut into numbered bands that each hold whole groups."""

    def __init__(self, name: str, weight: Lazy, scheme: Scheme, refuses_non_finite: bool) -> None:
        floats = weight if weight.dtype in (BFLOAT16, FLOAT16) else cast(weight, FLOAT32, name)
        self.name, self.weight, self._refuses_non_finite = name, scheme.as_matrices(floats), refuses_non_finite
        *self._leading, rows, columns = self.weight.shape
        height = scheme.group[0]
        self.height = height * max(1, BLOCK // (floats.dtype.size * height * columns))
        self._in_a_matrix = -(-rows // self.height)
        self.count = prod(self._leading) * self._in_a_matrix

    def first_of(self, matrix: Shape) -> int:
        return int(np.ravel_multi_index(matrix, self._leading)) * self._in_a_matrix if matrix else 0

    def read(self, number: int, group: Shape, reader: Reader) -> tuple[Array, Array]:
        """A band's bits, and the largest magnitude in each of its groups."""
        which, band = divmod(number, self._in_a_matrix)
        matrix = tuple(map(int, np.unravel_index(which, self._leading))) if self._leading else ()
        rows, columns = self.weight.shape[-2:]
        first = band * self.height
        shape = min(self.height, rows - first), columns
        bits = self.weight.crop((*matrix, first, 0), (*[1] * len(matrix), *shape)).read(reader).reshape(shape)
        peaks = groups.peaks(bits, self.weight.dtype, group)
        if not np.isfinite(peaks.max()):
            if self._refuses_non_finite:
                cause = "it holds NaN or infinite values, which cannot be quantised"
                raise Refusal(self.name, cause, "Use an earlier iteration.")
            peaks[~np.isfinite(peaks)] = 0
        return bits, peaks


class _GlobalScale:
    """That of a fused set. Every process that writes a part of the set reads all of it, so all find the same."""

    def __init__(self, members: Sequence[_Bands], scheme: Scheme) -> None:
        self._members, self._scheme = members, scheme
        self._value: float | None = None
        self._peaks: dict[tuple[int, int], Array] = {}
        self._locks: dict[tuple[int, int], threading.Lock] = {}

    def value(self, reader: Reader) -> float:
        """Threads that ask at once share the reading: each skips the bands that others have, and then awaits those."""
        if self._value is not None:
            return self._value
        peaks, locks = self._peaks, self._locks
        keys = [(member, number) for member, bands in enumerate(self._members) for number in range(bands.count)]
        for waits in (False, True):
            for key in keys:
                lock = locks.setdefault(key, threading.Lock())
                if self._value is None and lock.acquire(blocking=waits):
                    try:
                        if key not in peaks:
                            peaks[key] = self._peak(*key, reader)
                    finally:
                        lock.release()
        if self._value is None:
            dtype = max((bands.weight.dtype for bands in self._members), key=lambda one: one.size)
            self._value = self._scheme.global_scale(np.max(list(peaks.values()), 0), dtype)
            self._peaks, self._locks = {}, {}
        return self._value

    def _peak(self, member: int, number: int, reader: Reader) -> Array:
        bands = self._members[member]
        return bands.read(number, (bands.height, bands.weight.shape[-1]), reader)[1].reshape(1)

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        out.view(np.float32)[...] = self.value(reader)


class Encoder:
    """One weight's tensors, and what quantising it has cost."""

    def __init__(self, bands: _Bands, scheme: Scheme, global_scale: _GlobalScale | None) -> None:
        self.bands, self.scheme, self._global_scale = bands, scheme, global_scale
        self._squares = np.full((bands.count, 2), np.nan)
        *rows, columns = bands.weight.shape
        words = columns * scheme.code.bits // (8 * scheme.codes_dtype.size)
        scales_dtype = scheme.scales_dtype(bands.weight.dtype)
        parts = Parts(
            _Half(self, _CODES, scheme.codes_dtype, (*rows, words)),
            _Half(self, _SCALES, scales_dtype, groups.grid(bands.weight.shape, scheme.group)),
            Computed(FLOAT32, (1,), global_scale.fill) if global_scale else None,
        )
        self.tensors = dict(zip(scheme.names(bands.name), scheme.tensors(parts), strict=True))
        self.codes_name = next(iter(self.tensors))

    def squares(self) -> Squares:
        """Once this process has quantised all of the weight."""
        errors, values = self._squares.sum(0).tolist()
        return Squares(errors, values)

    def encode(self, number: int, reader: Reader) -> list[Array]:
        """A band's codes and scales."""
        scheme, dtype = self.scheme, self.bands.weight.dtype
        global_scale = self._global_scale.value(reader) if self._global_scale else 1
        bits, peaks = self.bands.read(number, scheme.group, reader)
        scales, scaling = scheme.scales(peaks, dtype, global_scale)
        codes, self._squares[number] = groups.encode(bits, dtype, scheme.code, scheme.group, scaling)
        return [codes.view(scheme.codes_dtype.raw), scales]


class _Half(Lazy):
    """A weight's codes, or its scales."""

    __slots__ = ("_encoder", "_which")

    def __init__(self, encoder: Encoder, which: int, dtype: DType, shape: Shape) -> None:
        self._encoder, self._which, self.dtype, self.shape = encoder, which, dtype, shape

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        encoder, pending = self._encoder, PendingBands.of(reader)
        height = encoder.bands.height // (encoder.scheme.group[0] if self._which == _SCALES else 1)
        (first, column), (rows, columns) = start[-2:], out.shape[-2:]
        for matrix, index in matrices(start, out.shape):
            for top in range(first - first % height, first + rows, height):
                low, high = max(top, first), min(top + height, first + rows)
                part = out[index][low - first : high - first]
                number = encoder.bands.first_of(matrix) + top // height
                band = pending.take((encoder, number), self._which, part.size, partial(encoder.encode, number, reader))
                part[...] = band[low - top : high - top, column : column + columns]

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        """Scales come last in their block, as other threads may still be at their codes."""
        if self._which == _SCALES:
            reads.call(partial(self.fill, start, out, reads.reader))
        else:
            self.fill(start, out, reads.reader)


def encoders(fused: Mapping[str, Lazy], scheme: Scheme, refuses_non_finite: bool = True) -> dict[str, Encoder]:
    """For a fused set, or for one weight. A weight of another dtype than the two of 16 bits counts as float32."""
    members = [_Bands(name, weight, scheme, refuses_non_finite) for name, weight in fused.items()]
    global_scale = _GlobalScale(members, scheme) if scheme.has_global_scale else None
    return {bands.name: Encoder(bands, scheme, global_scale) for bands in members}
