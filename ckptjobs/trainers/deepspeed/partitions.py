"""How ZeRO cuts parameters over the ranks. The masters and both of Adam's moments are cut alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ckptjobs.core.errors import Refusal, some
from ckptjobs.storage.location import Location
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import Array
from ckptjobs.tensors.lazy import Lazy, Moved, join
from ckptjobs.tensors.reads import Reads
from ckptjobs.trainers.deepspeed.model_file import Shapes

STALE = "They come from another save. Remove the stale files, or choose another iteration."


class Run(NamedTuple):
    """One rank's part of a flat buffer."""

    file: Location
    values: Lazy


def _rounded_up(count: int, parts: int) -> int:
    return -(-count // parts)


def _require_fit(runs: Sequence[Run], lengths: Sequence[range], what: str) -> None:
    dtype = runs[0].values.dtype
    misfits = [
        f"{run.file.name} has {run.values}, not {dtype}[{allowed.start}]"
        for run, allowed in zip(runs, lengths, strict=True)
        if run.values.ndim != 1 or run.values.dtype is not dtype or run.values.shape[0] not in allowed
    ]
    if misfits:
        raise Refusal(runs[0].file.parent, f"these files do not fit the model's {what}: {some(misfits, 3)}", STALE)


@dataclass(frozen=True)
class EndToEnd:
    """Stages 1 and 2: a group's parameters follow each other, and that buffer is cut into a run for each rank."""

    shapes: Shapes
    gaps: Sequence[int]
    """How many values of padding follow each parameter."""

    def _spans(self) -> Iterator[tuple[str, int, int]]:
        first = 0
        for (name, shape), gap in zip(self.shapes.items(), self.gaps, strict=True):
            yield name, first, first + prod(shape)
            first += prod(shape) + gap

    def _run_length(self, ranks: int) -> tuple[int, int]:
        """The length of a run with its padding, and how many values of the whole buffer are in use."""
        used = max((stop for _, _, stop in self._spans()), default=0)
        return 2 * _rounded_up(used, 2 * ranks), used

    def tensors(self, runs: Sequence[Run]) -> dict[str, Lazy]:
        length, used = self._run_length(len(runs))
        # The padding at the buffer's end is saved whole, in part or not at all, by release and by optimizer.
        needed = [min(length, max(0, used - rank * length)) for rank in range(len(runs))]
        _require_fit(runs, [range(least, length + 1) for least in needed], "parameters")
        flat = join([run.values for run in runs])
        return {n: flat.narrow(0, first, stop - first).reshape(*self.shapes[n]) for n, first, stop in self._spans()}

    def largest_parts(self, ranks: int) -> dict[int, tuple[str, range]]:
        """For each rank that holds any: the parameter of which it holds most, and which of its values those are."""
        length, _ = self._run_length(ranks)
        found: dict[int, tuple[str, range]] = {}
        for name, first, stop in self._spans():
            position = first
            while position < stop:
                rank = position // length
                end = min(stop, (rank + 1) * length)
                if rank not in found or end - position > len(found[rank][1]):
                    found[rank] = name, range(position - first, end - first)
                position = end
        return found


@dataclass(frozen=True)
class PieceByPiece:
    """Stage 3: each parameter is cut into a piece for each rank, and a rank's pieces follow each other."""

    shapes: Shapes

    def tensors(self, runs: Sequence[Run]) -> dict[str, Lazy]:
        lengths = {name: _rounded_up(prod(shape), len(runs)) for name, shape in self.shapes.items()}
        total = sum(lengths.values())
        _require_fit(runs, [range(total, total + 1)] * len(runs), some(self.shapes, 1))
        values = [run.values for run in runs]
        tensors, first = {}, 0
        for name, shape in self.shapes.items():
            tensors[name] = _Pieces(values, first, lengths[name], prod(shape)).reshape(*shape)
            first += lengths[name]
        return tensors


class _Pieces(Moved):
    """The same stretch of each run, end to end. A `join` would need an object for each rank of each parameter."""

    __slots__ = ("first", "length", "runs")

    def __init__(self, runs: Sequence[Lazy], first: int, length: int, count: int) -> None:
        self.runs, self.first, self.length = runs, first, length
        self.dtype, self.shape = runs[0].dtype, (count,)

    def _piece_from(self, position: int) -> Lazy:
        rank, within = divmod(position, self.length)
        return self.runs[rank].narrow(0, self.first + within, min(self.length - within, self.shape[0] - position))

    def stored_run(self, first: int) -> Lazy | None:
        return self._piece_from(first).stored_run(0)

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        done = 0
        while done < len(out):
            piece = self._piece_from(start[0] + done)
            piece.request((0,), out[done : done + piece.shape[0]], reads)
            done += piece.shape[0]
