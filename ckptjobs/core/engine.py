"""The copy engine. A pool of threads fills blocks ahead of one writer for each unit, which sums and appends them.

Each file is written once, front to back, which every file system likes. Memory is a fixed number of blocks.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice, zip_longest
from math import prod
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128
from zlib_ng.zlib_ng import crc32

from ckptjobs.core.dtypes import Array
from ckptjobs.core.lazy import Lazy, Shape, regions
from ckptjobs.core.plan import File, Part, Trailer, Unit, size_of, unit_size
from ckptjobs.core.reader import BLOCK, Reader

_ALIGN = 64
_RELEASE_EVERY = 32 << 20


class Destination(Protocol):
    def partial(self, file: File) -> Path:
        """Where to write the file."""

    def finish(self, unit: Unit, checksums: Sequence[str]) -> None:
        """The unit's files are whole and flushed."""


class _Piece(NamedTuple):
    part: Part
    size: int
    start: Shape = ()
    shape: Shape = ()
    opens: bool = False
    """It is the first piece of a tensor."""


class _Block(NamedTuple):
    position: int
    size: int
    pieces: list[_Piece]


_Step = Sequence[_Block | None]
"""The next block of each file of a unit, or None for a file that has ended."""


def _blocks(file: File, most: int) -> Iterator[_Block]:
    """Cut the file by its tensors' bytes alone, so that sibling ranks are cut at the same rows."""
    pieces: list[_Piece] = []
    position = size = held = 0
    for part in file.parts:
        if not isinstance(part, Lazy):
            pieces.append(_Piece(part, size_of(part)))
            size += pieces[-1].size
            continue
        for index, (start, shape) in enumerate(regions(part.shape, most // part.dtype.size)):
            length = prod(shape) * part.dtype.size
            if held + length > most:
                yield _Block(position, size, pieces)
                pieces, position, size, held = [], position + size, 0, 0
            pieces.append(_Piece(part, length, start, shape, not index))
            size, held = size + length, held + length
    yield _Block(position, size, pieces)


class _Slot:
    """A buffer that is filled and written over and over."""

    def __init__(self) -> None:
        self._buffer = np.empty(BLOCK + BLOCK // 16, np.uint8)

    def fill(self, blocks: _Step, reader: Reader) -> list[Array]:
        needed = sum(block.size + 2 * _ALIGN for block in blocks if block)
        if needed > self._buffer.size:
            self._buffer = np.empty(needed, np.uint8)
        filled, at = [], 0
        for block in blocks:
            position, total, pieces = block or (0, 0, [])
            at += (position - at) % _ALIGN  # what is aligned in the file is aligned in memory
            filled.append(self._buffer[at : at + total])
            for part, size, start, shape, _ in pieces:
                if isinstance(part, bytes):
                    self._buffer.data[at : at + size] = part
                elif size and not isinstance(part, Trailer):
                    part.fill(start, np.ndarray(shape, part.dtype.raw, self._buffer, at), reader)
                at += size
        return filled


class _Output:
    """One file being appended to."""

    def __init__(self, file: File, path: Path, closing: ExitStack) -> None:
        self._path, self._descriptor = path, closing.enter_context(open(path, "wb", buffering=0)).fileno()  # noqa: SIM115
        self._behind = closing.enter_context(ThreadPoolExecutor(1))
        self._releasing: Future[None] | None = None
        self._crcs: list[int] | None = [] if any(isinstance(part, Trailer) for part in file.parts) else None
        self._hash = xxh3_128()
        self._released = 0

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = os.fspath(self._path)
            raise

    def append(self, block: _Block, buffer: Array) -> None:
        data = buffer.data
        if self._crcs is not None:
            at = 0
            for part, size, _, _, opens in block.pieces:
                if isinstance(part, Trailer):
                    data[at : at + size] = part.render(self._crcs)
                elif not isinstance(part, bytes):
                    self._crcs.append(crc32(data[at : at + size], 0 if opens else self._crcs.pop()))
                at += size
        self._hash.update(data)
        with self._naming_the_file():
            while len(data):
                data = data[os.write(self._descriptor, data) :]
        end = block.position + block.size
        if end - self._released >= _RELEASE_EVERY and (self._releasing is None or self._releasing.done()):
            self._releasing, self._released = self._behind.submit(self._release, end), end

    def _release(self, end: int) -> None:
        """Start writing pages back, and drop those that are written, so the disk works while we copy.

        It is only advice: `flush` reports a failed write-back. An fsync here would hold up reads from the same disk.
        """
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, end, os.POSIX_FADV_DONTNEED)

    def flush(self) -> str:
        with self._naming_the_file():
            os.fsync(self._descriptor)
        return self._hash.hexdigest()


def default_workers() -> int:
    return min(max(os.cpu_count() or 1, 4), 8)


def _write_unit(
    unit: Unit,
    outputs: Sequence[_Output],
    slots: Sequence[_Slot],
    fill: Callable[[_Slot, _Step], Future[list[Array]]],
) -> Iterator[int]:
    """Append each block to its file, with every slot filling ahead. Yields the size of each."""
    steps = zip_longest(*(_blocks(file, BLOCK // len(unit)) for file in unit))
    free_slots = cycle(slots)
    ahead = deque((step, fill(next(free_slots), step)) for step in islice(steps, len(slots)))
    while ahead:
        step, filled = ahead.popleft()
        for output, block, buffer in zip(outputs, step, filled.result(), strict=True):
            if block:
                output.append(block, buffer)
                yield block.size
        if later := next(steps, None):
            ahead.append((later, fill(next(free_slots), later)))


def write(units: Sequence[Unit], destination: Destination, workers: int, advance: Callable[[int], None]) -> None:
    """Write the units, largest first. An error or a signal stops all threads within a block."""
    waiting = deque(sorted(units, key=unit_size, reverse=True))
    large = [unit for unit in units if unit_size(unit) > BLOCK]
    writer_count = max(1, min(len(large), workers // 2))
    stop = threading.Event()

    def fill(slot: _Slot, step: _Step) -> Future[list[Array]]:
        return fillers.submit(slot.fill, step, reader)

    def writer() -> None:
        slots = [_Slot() for _ in range(max(2, (workers + 2) // writer_count))]
        while not stop.is_set():
            try:
                unit = waiting.popleft()
            except IndexError:
                return
            with ExitStack() as files:
                outputs = [_Output(file, destination.partial(file), files) for file in unit]
                for size in _write_unit(unit, outputs, slots, fill):
                    advance(size)
                    if stop.is_set():
                        return
                checksums = [output.flush() for output in outputs]
            reader.settle()
            destination.finish(unit, checksums)

    with Reader() as reader, ThreadPoolExecutor(workers) as fillers, ThreadPoolExecutor(writer_count) as writers:
        try:
            started = [writers.submit(writer) for _ in range(writer_count)]
            for finished in wait(started, return_when=FIRST_EXCEPTION).done:
                finished.result()
        finally:
            stop.set()
