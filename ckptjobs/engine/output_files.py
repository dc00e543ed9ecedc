"""One file of a plan on its way to the disk: cut into blocks, summed in order, and written in any order."""

import errno
import fcntl
import io
import mmap
import os
import resource
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128
from zlib_ng.zlib_ng import crc32

from ckptjobs import storage
from ckptjobs.engine.plan import File, Part, Trailer, size_of
from ckptjobs.tensors.boxes import Shape, regions
from ckptjobs.tensors.dtypes import Array
from ckptjobs.tensors.lazy import Lazy, Moved

PAGE = 4096
"""Writes begin and end at multiples of this, in the file and in memory, as a disk needs that is written directly."""

_MOST_PIECES = 2048  # of a block, which the headers of tiny tensors would otherwise grow without end
_HUGE_PAGE = 2 << 20
_RELEASE_EVERY = 32 << 20
_FLUSH_EVERY = 256 << 20  # of a file that is written directly. It fills no page cache, and each flush stalls the disk.

Piece = tuple[Part, int, Shape, Shape]
"""A part, or a region of a tensor: its bytes, and the region's start and shape."""


class Block(NamedTuple):
    position: int
    size: int
    pieces: list[Piece]

    @property
    def lead(self) -> int:
        """How far into a page of the file it begins."""
        return self.position % PAGE


def blocks(file: File, most: int, stretch: int = 1) -> Iterator[Block]:
    """Cut the file by its tensors' bytes and its count of parts alone, so that sibling ranks are cut at the same rows.

    A block takes `stretch` times as much of tensors that are only moved, and so need no memory besides.
    """
    pieces: list[Piece] = []
    position = size = held = 0
    for part in file.parts:
        if len(pieces) >= _MOST_PIECES:
            yield Block(position, size, pieces)
            pieces, position, size, held = [], position + size, 0, 0
        if not isinstance(part, Lazy):
            length = size_of(part)
            pieces.append((part, length, (), ()))
            size += length
            continue
        for start, shape in regions(part.shape, most // part.dtype.size):
            length = prod(shape) * part.dtype.size
            weight = length if isinstance(part, Moved) else length * stretch
            if held + weight > most * stretch:
                yield Block(position, size, pieces)
                pieces, position, size, held = [], position + size, 0, 0
            pieces.append((part, length, start, shape))
            size, held = size + length, held + weight
    yield Block(position, size, pieces)


def page_buffer(size: int) -> Array:
    """On huge pages, where Linux gives them. Over small ones, it cuts a direct write into requests of about 1 MiB."""
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return whole[start : start + size]


def _blocks_read() -> int:
    """From storage, and not from the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _is_on_local_disk(descriptor: int) -> bool:
    """Linux lists its block devices, which no network file system is among."""
    device = os.fstat(descriptor).st_dev
    return storage.exists(Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"))


class _Sums:
    def __init__(self, file: File) -> None:
        self._crcs: list[int] | None = [] if any(isinstance(part, Trailer) for part in file.parts) else None
        self.hash = xxh3_128()

    def add(self, block: Block, pages: memoryview) -> None:
        """Take the next block, which is at `block.lead`, and put in the trailers that need the sums before them."""
        at = block.lead
        if self._crcs is not None:
            for part, size, start, _ in block.pieces:
                if isinstance(part, Lazy):
                    self._crcs.append(crc32(pages[at : at + size], self._crcs.pop() if any(start) else 0))
                elif isinstance(part, Trailer):
                    pages[at : at + size] = part.render(self._crcs)
                at += size
        self.hash.update(pages[block.lead :])


class Stream(Protocol):
    """Takes a file's bytes in order."""

    def append(self, data: memoryview) -> None: ...

    def close(self) -> None:
        """Returns once all is stored."""


class StreamedOutput:
    """Each block is passed on as it is summed, so nothing is left to write."""

    def __init__(self, file: File, stream: Stream) -> None:
        self._sums, self._stream = _Sums(file), stream

    def sum(self, block: Block, pages: memoryview) -> memoryview:
        self._sums.add(block, pages)
        self._stream.append(pages[block.lead :])
        return pages[:0]

    def finish(self) -> str:
        self._stream.close()
        return self._sums.hash.hexdigest()


class Output:
    """A local disk takes the bytes straight from our buffer: copying them to the page cache would take a core.

    Elsewhere the cache stays, as a network file system's client gathers writes there into the size that it likes.
    """

    def __init__(self, file: File, path: Path) -> None:
        self._path = path
        self._file: io.FileIO = open(path, "wb", buffering=0)  # noqa: SIM115
        self._sums = _Sums(file)
        self._released, self._blocks_read = 0, _blocks_read()
        self._releasing: Future[None] | None = None
        self._lock = threading.Lock()
        self._size, self._tail = file.size, b""
        self.is_direct = False
        with suppress(OSError):  # only speed depends on this, and a full disk fails the writes too
            if file.size >= PAGE and _is_on_local_disk(self._file.fileno()):
                self._set_direct(True)
                os.posix_fallocate(self._file.fileno(), 0, file.size)  # writes that lengthen a file take turns

    def _set_direct(self, direct: bool) -> None:
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
        self.is_direct = direct

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = os.fspath(self._path)
            raise

    def sum(self, block: Block, pages: memoryview) -> memoryview:
        """Sum the next block, and give its whole pages to be written. The rest goes before the next block."""
        self._sums.add(block, pages)
        pages[: block.lead] = self._tail
        whole = len(pages) - len(pages) % PAGE
        self._tail = bytes(pages[whole:])
        return pages[:whole]

    def write(self, position: int, data: memoryview) -> None:
        with self._naming_the_file():
            while len(data):
                was_direct = self.is_direct
                try:
                    count = os.pwrite(self._file.fileno(), data, position)
                except OSError as error:
                    if not (was_direct and error.errno == errno.EINVAL):
                        raise
                    self._set_direct(False)  # this disk's blocks are larger than a page, or a write fell short
                    continue
                data, position = data[count:], position + count

    def release(self, end: int, background: Executor) -> None:
        """Have pages written back, and those that are written dropped, so that the disk works while we copy."""
        every = _FLUSH_EVERY if self.is_direct else _RELEASE_EVERY
        with self._lock:
            if end - self._released < every or (self._releasing and not self._releasing.done()):
                return
            self._await_release()
            self._released, self._releasing = end, background.submit(self._release, end)

    def _release(self, end: int) -> None:
        """A flush empties the disk's own cache too. But it holds up reads, so it is left out while there are any."""
        read_before, self._blocks_read = self._blocks_read, _blocks_read()
        with self._naming_the_file():
            if read_before == self._blocks_read:
                os.fsync(self._file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)

    def _await_release(self) -> None:
        """The kernel reports a failed write-back only once, so that flush's error must not be lost."""
        if self._releasing:
            self._releasing.result()

    def finish(self) -> str:
        """Flush and close the file, and give its checksum."""
        self._await_release()
        with self._naming_the_file():
            if self.is_direct:
                self._set_direct(False)
            self.write(self._size - len(self._tail), memoryview(self._tail))
            os.fsync(self._file.fileno())
            self._file.close()
        return self._sums.hash.hexdigest()

    def abandon(self) -> None:
        self._file.close()
