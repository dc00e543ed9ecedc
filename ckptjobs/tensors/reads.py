"""The reads that a region of tensors needs, collected first so that neighbours merge and all can overlap."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from ckptjobs.storage.sources import Record
from ckptjobs.tensors.dtypes import Array
from ckptjobs.tensors.reader import REQUEST, Reader

_GAP = 1024  # bytes between two reads, such as a zip record's header, that are cheaper to read than to skip
_REMOTE_GAP, _REMOTE_REQUEST = 64 << 10, 17 << 20  # the same where each request takes tens of milliseconds
_MOST_LENT = 2 << 20  # bytes of one request that go through the scratch buffer, which each thread keeps
_MOST_MERGED = 256  # each takes up to two of the 1,024 buffers that one request may have

T = TypeVar("T")
Use = Callable[[Array], None]


class _Wanted(NamedTuple):
    file_id: int
    position: int
    size: int
    record: Record
    out: memoryview | None
    uses: Sequence[Use]


class Reads:
    """Nothing that is asked for here is there before `run` returns."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._wanted: list[_Wanted] = []
        self._spans: dict[tuple[Record, int, int], list[Use]] = {}
        self._calls: dict[Callable[[], object], None] = {}
        self._later: list[Callable[[], None]] = []
        self._collected: dict[Callable[[list[Any], Reads], None], list[Any]] = {}

    def into(self, record: Record, start: int, out: memoryview) -> None:
        """Fill `out` from byte `start` of the record."""
        for at in range(0, len(out), REQUEST):
            piece = out[at : at + REQUEST]
            self._wanted.append(_Wanted(id(record.file), record.start + start + at, len(piece), record, piece, ()))

    def span(self, record: Record, start: int, size: int, use: Use) -> None:
        """Lend these bytes to `use`, which must not read. Those who ask for the same, as ranks do, share one read."""
        uses = self._spans.setdefault((record, start, size), [])
        if not uses:
            self._wanted.append(_Wanted(id(record.file), record.start + start, size, record, None, uses))
        uses.append(use)

    def call(self, reading: Callable[[], object], then: Callable[[], None] | None = None) -> None:
        """Run a function that reads for itself, once, beside the other reads. `then` follows, and may ask for more."""
        self._calls[reading] = None
        if then:
            self._later.append(then)

    def collect(self, wish: T, ask: "Callable[[list[T], Reads], None]") -> None:
        """Hand `ask` all its wishes at once, before any read, so that it can choose how to read them."""
        self._collected.setdefault(ask, []).append(wish)

    def run(self) -> None:
        while self._wanted or self._calls or self._collected:
            collected, self._collected = self._collected, {}
            for ask, wishes in collected.items():
                ask(wishes, self)
            requests, later = list(self._calls), self._later
            requests += [partial(self._read, merged) for merged in _merged(self._wanted)]
            self._wanted, self._spans, self._calls, self._later = [], {}, {}, []
            self.reader.streams.map(lambda request: request(), requests)
            for then in later:
                then()

    def _read(self, merged: Sequence[_Wanted]) -> None:
        scratch = self.reader.scratch(sum(wanted.size for wanted in merged if wanted.out is None) + _REMOTE_GAP)
        buffers, places, at, end = [], [], _REMOTE_GAP, merged[0].position
        for _, position, size, _, out, _ in merged:
            if position > end:
                buffers.append(scratch.data[: position - end])
            if out is None:
                out = scratch.data[at : at + size]
                at += size
            buffers.append(out)
            places.append(out)
            end = position + size
        self.reader.fill(merged[0].record.file, merged[0].position, buffers)
        at = _REMOTE_GAP
        for (_, position, size, record, out, uses), place in zip(merged, places, strict=True):
            self.reader.check(record, position - record.start, place)
            if out is None:
                for use in uses:
                    use(scratch[at : at + size])
                at += size


def _merged(wanted: list[_Wanted]) -> Iterator[list[_Wanted]]:
    """Runs of reads that follow each other in one file, each small enough for one request."""
    run: list[_Wanted] = []
    widest, most, lent = _GAP, REQUEST, 0
    for one in sorted(wanted, key=itemgetter(0, 1)):
        own_lent = one.size if one.out is None else 0
        if run:
            gap = one.position - run[-1].position - run[-1].size
            fits = one.position + one.size - run[0].position <= most and len(run) < _MOST_MERGED
            if not (one.file_id == run[0].file_id and 0 <= gap <= widest and fits and lent + own_lent <= _MOST_LENT):
                yield run
                run, lent = [], 0
        if not run:
            widest, most = (_REMOTE_GAP, _REMOTE_REQUEST) if one.record.file.is_remote else (_GAP, REQUEST)
        run.append(one)
        lent += own_lent
    if run:
        yield run
