"""One file of a plan on its way to the disk: cut into blocks, summed in order, and written in any order."""

import io
import os
import resource
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128
from zlib_ng.zlib_ng import crc32

from ckptjobs.core.lazy import Lazy, Shape, regions
from ckptjobs.core.plan import File, Part, Trailer, size_of

_RELEASE_EVERY = 32 << 20


class Piece(NamedTuple):
    part: Part
    size: int
    start: Shape = ()
    shape: Shape = ()
    opens: bool = False
    """It is the first piece of a tensor."""


class Block(NamedTuple):
    position: int
    size: int
    pieces: list[Piece]


def blocks(file: File, most: int) -> Iterator[Block]:
    """Cut the file by its tensors' bytes alone, so that sibling ranks are cut at the same rows."""
    pieces: list[Piece] = []
    position = size = held = 0
    for part in file.parts:
        if not isinstance(part, Lazy):
            pieces.append(Piece(part, size_of(part)))
            size += pieces[-1].size
            continue
        for index, (start, shape) in enumerate(regions(part.shape, most // part.dtype.size)):
            length = prod(shape) * part.dtype.size
            if held + length > most:
                yield Block(position, size, pieces)
                pieces, position, size, held = [], position + size, 0, 0
            pieces.append(Piece(part, length, start, shape, not index))
            size, held = size + length, held + length
    yield Block(position, size, pieces)


def _blocks_read() -> int:
    """From storage, and not from the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class Output:
    def __init__(self, file: File, path: Path) -> None:
        self._path = path
        self._file: io.FileIO = open(path, "wb", buffering=0)  # noqa: SIM115
        self._crcs: list[int] | None = [] if any(isinstance(part, Trailer) for part in file.parts) else None
        self._hash = xxh3_128()
        self._released, self._blocks_read = 0, _blocks_read()
        self._releasing: Future[None] | None = None
        self._lock = threading.Lock()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = os.fspath(self._path)
            raise

    def sum(self, block: Block, data: memoryview) -> None:
        """Take the next block into the checksums, and put into it the trailers that depend on them."""
        if self._crcs is not None:
            at = 0
            for part, size, _, _, opens in block.pieces:
                if isinstance(part, Trailer):
                    data[at : at + size] = part.render(self._crcs)
                elif not isinstance(part, bytes):
                    self._crcs.append(crc32(data[at : at + size], 0 if opens else self._crcs.pop()))
                at += size
        self._hash.update(data)

    def write(self, position: int, data: memoryview) -> None:
        with self._naming_the_file():
            while len(data):
                count = os.pwrite(self._file.fileno(), data, position)
                data, position = data[count:], position + count

    def release(self, end: int, background: Executor) -> None:
        """Have pages written back, and those that are written dropped, so that the disk works while we copy."""
        with self._lock:
            if end - self._released < _RELEASE_EVERY or (self._releasing and not self._releasing.done()):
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
            os.fsync(self._file.fileno())
            self._file.close()
        return self._hash.hexdigest()

    def abandon(self) -> None:
        self._file.close()
