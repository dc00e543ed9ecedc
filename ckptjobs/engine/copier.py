"""The copy engine. A filler takes the next block of a file, fills it, sums it in its turn, and hands it to a writer.

Memory is one block for each worker. Where the file system is slow, a block's reads and writes each go out at once,
so even one large file is many streams.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice, zip_longest
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from ckptjobs.engine.fill_threads import FillThreads
from ckptjobs.engine.non_finite import NonFinite
from ckptjobs.engine.output_files import PAGE, Block, Output, Stream, StreamedOutput, blocks, page_buffer
from ckptjobs.engine.plan import File, Unit
from ckptjobs.storage.streams import CORES, Streams
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import BLOCK, REQUEST, Reader
from ckptjobs.tensors.reads import Reads

_WORKERS_A_UNIT = 4  # writes to one file take turns in the kernel, so more workers need more files
_PATIENCE, _GLANCE = 1.0, 0.02  # seconds
_FEW_PIECES = 16  # of tensors in a step

T = TypeVar("T")
_AnyOutput = Output | StreamedOutput
_Filled = tuple[_AnyOutput, Block, memoryview]


class Destination(Protocol):
    def partial(self, file: File) -> Path | Stream:
        """Where to write the file."""

    def finish(self, unit: Unit, checksums: Sequence[str]) -> None:
        """The unit's files are whole and flushed."""


class _Draft:
    """A unit that is being written."""

    def __init__(self, unit: Unit, stretch: int) -> None:
        self.unit = unit
        self.outputs: list[_AnyOutput] = []
        self.steps_left = 0
        self.has_more = True
        self._blocks = zip_longest(*(blocks(file, BLOCK // len(unit), stretch) for file in unit))
        self._upcoming = next(self._blocks, ())
        self._summed: threading.Event | None = None

    def next_step(self) -> "_Step":
        step = _Step(self, self._upcoming, self._summed, threading.Event())
        self._upcoming, self._summed = next(self._blocks, ()), step.summed
        self.has_more = bool(self._upcoming)
        self.steps_left += 1
        return step


class _Step(NamedTuple):
    draft: _Draft
    blocks: Sequence[Block | None]
    """The next block of each file of the unit, or None for a file that has ended."""
    turn: threading.Event | None
    """Set once the step before is summed. None for the first."""
    summed: threading.Event

    @property
    def has_small_pieces(self) -> bool:
        return sum(isinstance(piece[0], Lazy) for block in self.blocks if block for piece in block.pieces) > _FEW_PIECES


def _steps(units: Sequence[Unit], side_by_side: int, stretch: int) -> Iterator[_Step]:
    """The units keep the plan's order, in which neighbours in the source follow each other."""
    waiting = (_Draft(unit, stretch) for unit in units)
    drafts = deque(islice(waiting, side_by_side))
    while drafts:
        draft = drafts.popleft()
        yield draft.next_step()
        drafts.extend([draft] if draft.has_more else islice(waiting, 1))


class _Slot:
    """A buffer that is filled and written over and over."""

    def __init__(self) -> None:
        self._buffer = page_buffer(BLOCK + BLOCK // 16)

    def fill(self, blocks: Sequence[Block | None], reader: Reader) -> list[memoryview]:
        """For each block, the bytes from the start of its first page."""
        needed = sum(block.size + 2 * PAGE for block in blocks if block)
        if needed > self._buffer.size:
            self._buffer = page_buffer(needed + BLOCK // 16)
        buffer, view = self._buffer, self._buffer.data
        filled, at, reads = [], 0, Reads(reader)
        for block in filter(None, blocks):
            first = at + -at % PAGE
            at = first + block.lead
            filled.append(view[first : at + block.size])
            for part, size, start, shape in block.pieces:
                if isinstance(part, bytes):
                    view[at : at + size] = part
                elif size and isinstance(part, Lazy):
                    part.request(start, np.ndarray(shape, part.dtype.raw, buffer, at), reads)
                at += size
        reads.run()
        return filled


class _Engine:
    def __init__(
        self,
        destination: Destination,
        workers: int,
        advance: Callable[[int], None],
        reader: Reader,
        non_finite: NonFinite | None,
    ) -> None:
        self._destination, self._workers, self._advance, self._reader = destination, workers, advance, reader
        self._non_finite = non_finite
        self._writes = Streams()
        self._fill_threads = FillThreads(reader.streams)
        self._lock = threading.Lock()
        self._free: SimpleQueue[_Slot] = SimpleQueue()
        self._filled: SimpleQueue[tuple[_Draft, list[_Filled], _Slot] | None] = SimpleQueue()
        self._slots = 0
        self._errors: list[BaseException] = []
        self._stopped, self._all_written = threading.Event(), threading.Event()
        self._open: set[Output] = set()
        self._closers = ThreadPoolExecutor(workers)
        self._room_to_close = threading.Semaphore(workers)

    def run(self, units: Sequence[Unit], side_by_side: int, stretch: int) -> None:
        steps = _steps(units, side_by_side, stretch)
        workers = ThreadPoolExecutor(self._workers)
        try:
            for number in range(self._workers):
                workers.submit(self._stopping_all, self._work, steps, number)
            workers.shutdown()
            self._all_written.set()
            self._closers.shutdown()
        finally:
            self._stopped.set()
            workers.shutdown()
            self._closers.shutdown()
            for output in self._open:
                with suppress(OSError):
                    output.abandon()
        if self._errors:
            raise self._errors[0]

    def _stopping_all(self, work: Callable[..., T], *args: object) -> T | None:
        try:
            return work(*args)
        except BaseException as error:
            self._errors.append(error)
            self._stopped.set()
            return None

    def _work(self, steps: Iterator[_Step], number: int) -> None:
        """Each filler starts a writer, which serves them all, and ends one. So no block is left without a writer."""
        with ThreadPoolExecutor(1) as writer, ExitStack() as at_the_end:
            at_the_end.callback(self._fill_threads.dismiss)
            writer.submit(self._write_all)
            at_the_end.callback(self._filled.put, None)
            while not self._stopped.is_set() and self._fill_next(steps, number):
                pass

    def _fill_next(self, steps: Iterator[_Step], number: int) -> bool:
        """False if none is left. The slot comes before the step, so no step waits for an earlier one that has none."""
        self._fill_threads.wait_until_wanted(number)
        slot = self._take_slot()
        with self._lock:
            step = self._stopping_all(next, steps, None)
        if step is None:
            self._free.put(slot)
            return False
        with self._fill_threads.filling(step.has_small_pieces):
            filled = self._stopping_all(self._fill, step, slot)
            step.summed.set()  # also after an error, so that the next step does not wait for ever
        self._filled.put((step.draft, filled or [], slot))
        return True

    def _take_slot(self) -> _Slot:
        """A slot for each filler is enough, unless writes are slow or one fills alone and must not pause."""
        most = (
            self._workers
            if self._writes.slow or self._fill_threads.size == 1
            else min(self._workers, self._fill_threads.size)
        )
        with self._lock:
            if self._free.empty() and self._slots < most:
                self._slots += 1
                return _Slot()
        return self._free.get()

    def _write_all(self) -> None:
        for draft, filled, slot in iter(self._filled.get, None):
            if not self._stopped.is_set() and not (self._non_finite and self._non_finite.counts):
                self._stopping_all(self._write, draft, filled)
            self._free.put(slot)

    def _fill(self, step: _Step, slot: _Slot) -> list[_Filled]:
        """Empty if the job has stopped, or will be refused."""
        draft = step.draft
        if step.turn is None:
            draft.outputs = self._writes.map(self._create, draft.unit)
        buffers = slot.fill(step.blocks, self._reader)
        if self._non_finite:
            blocks_of_files = [(file, block) for file, block in zip(draft.unit, step.blocks, strict=True) if block]
            for (file, block), pages in zip(blocks_of_files, buffers, strict=True):
                self._non_finite.count_in(file, block, pages)
        if step.turn:
            step.turn.wait()
        if self._stopped.is_set() or (self._non_finite and self._non_finite.counts):
            return []
        going_on = [(output, block) for output, block in zip(draft.outputs, step.blocks, strict=True) if block]
        return [(o, block, o.sum(block, pages)) for (o, block), pages in zip(going_on, buffers, strict=True)]

    def _count(self, draft: _Draft) -> None:
        """One more of its steps is written."""
        with self._lock:
            draft.steps_left -= 1
            was_last = not draft.steps_left and not draft.has_more
        if was_last:
            self._room_to_close.acquire()
            self._closers.submit(self._stopping_all, self._close, draft)

    def _create(self, file: File) -> _AnyOutput:
        place = self._destination.partial(file)
        if not isinstance(place, Path):
            return StreamedOutput(file, place)
        output = Output(file, place)
        self._open.add(output)
        return output

    def _write(self, draft: _Draft, filled: Sequence[_Filled]) -> None:
        """A direct write always waits, and the kernel splits it into as many requests as the disk wants."""
        on_disk = [(output, block, pages) for output, block, pages in filled if isinstance(output, Output)]
        if any(output.is_direct for output, _, _ in on_disk):
            for output, block, pages in on_disk:
                output.write(block.position - block.lead, pages)
        else:
            requests = [
                (output, block.position - block.lead + at, pages[at : at + REQUEST])
                for output, block, pages in on_disk
                for at in range(0, len(pages), REQUEST)
            ]
            self._writes.map(lambda request: Output.write(*request), requests)
        for output, block, _ in on_disk:
            output.release(block.position + block.size, self._closers)
        self._advance(sum(block.size for _, block, _ in filled))
        self._count(draft)

    def _close(self, draft: _Draft) -> None:
        try:
            outputs = [] if self._stopped.is_set() else draft.outputs
            checksums = self._writes.map(lambda output: output.finish(), outputs)
        finally:
            self._room_to_close.release()
        self._check_sources()
        if not self._stopped.is_set():
            self._open.difference_update(draft.outputs)
            self._destination.finish(draft.unit, checksums)

    def _check_sources(self) -> None:
        """A resumed job trusts a finished unit, so the records that were read in part are checked first.

        Other units often read the rest. We wait while they do, or those bytes would be read twice.
        """
        records = self._reader.cheap_to_check()
        unread, deadline = None, 0.0
        while (left := self._reader.unread(records)) and not self._all_written.is_set():
            if left != unread:
                unread, deadline = left, time.monotonic() + _PATIENCE
            if self._stopped.wait(_GLANCE) or time.monotonic() > deadline:
                break
        if not self._stopped.is_set():
            self._reader.settle(records)


def default_workers() -> int:
    return min(max(CORES, 8), 16)


def write(
    units: Sequence[Unit],
    destination: Destination,
    workers: int,
    advance: Callable[[int], None],
    non_finite: NonFinite | None = None,
    *,
    reads_remotely: bool = False,
    writes_remotely: bool = False,
) -> None:
    """Write the units. An error or a signal stops all threads within a block.

    Once `non_finite` has counted a value, the rest is only read, so no unit that holds one is ever finished.
    """
    side_by_side, stretch = max(1, workers // _WORKERS_A_UNIT), 1
    if reads_remotely:  # a request costs as much as moving a few megabytes
        stretch = 2 if writes_remotely else 4
    if writes_remotely:  # each file that is open holds a part in memory
        side_by_side = 1
    np.empty(2 * BLOCK, np.uint8)  # once it has freed this, glibc reuses the pages of smaller temporaries
    with Reader() as reader, threadpool_limits(1, "blas"):  # the workers use every core already
        _Engine(destination, workers, advance, reader, non_finite).run(units, side_by_side, stretch)
