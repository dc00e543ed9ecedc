"""Reading records by position from many threads, and checking each against its CRC-32 on the way."""

import resource
import threading
from collections.abc import Hashable, Iterable, Sequence
from types import TracebackType
from typing import Any

import numpy as np
from typing_extensions import Self
from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptjobs import storage
from ckptjobs.core.errors import Corrupt
from ckptjobs.storage.sources import RESTORE, Record, SourceFile
from ckptjobs.storage.store import OpenFile
from ckptjobs.storage.streams import Streams
from ckptjobs.tensors.dtypes import Array
from ckptjobs.tensors.read_cache import ReadCache

BLOCK = 4 << 20
"""The bytes that move at a time: enough for a parallel file system, few enough for the processor's cache."""

REQUEST = 1 << 20
"""The most bytes of one read or write: what Lustre and NFS send in one message."""

_CHEAP_REMAINDER = 64 << 20


class _Progress:
    """What has been read of one record: the sum of an unbroken start, and of pieces that are beyond it."""

    __slots__ = ("crc", "end", "pieces", "read")

    def __init__(self) -> None:
        self.end = self.crc = self.read = 0
        self.pieces: dict[int, tuple[int, int]] = {}

    def add(self, start: int, size: int, crc: int) -> None:
        if start < self.end or start in self.pieces:
            return
        self.pieces[start] = size, crc
        self.read += size
        while self.end in self.pieces:
            size, crc = self.pieces.pop(self.end)
            self.crc = crc32_combine(self.crc, crc, size)
            self.end += size


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffer = np.empty(0, np.uint8)


def _require_sum(record: Record, crc: int) -> None:
    if crc != record.crc:
        cause = f"{record.name} is corrupt: its CRC-32 is {crc:08x}, but {record.crc:08x} was saved"
        raise Corrupt(record.file.path, cause, RESTORE)


def require_crc(record: Record, data: memoryview) -> None:
    """`data` is the whole record."""
    if record.crc:
        _require_sum(record, crc32(data))


class Reader:
    """Open files and running checksums. Leaving the `with` block finishes the checks, unless `finishing` is false."""

    def __init__(self, finishing: bool = True) -> None:
        self._finishing = finishing
        self.notes: dict[Hashable, Any] = {}
        """What a format has learnt from one record's headers and can use for the next."""
        self.streams, self.cache = Streams(), ReadCache()
        self._lock, self._settling = threading.Lock(), threading.Lock()
        self._stripes = [threading.Lock() for _ in range(251)]
        self._descriptors: dict[SourceFile, OpenFile] = {}
        self._failed: list[OpenFile] = []
        """Descriptors that gave an error. Another thread may be reading one, so they are closed at the end."""
        self._most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._partial: dict[Record, _Progress] = {}
        self._checked: set[Record] = set()
        self._scratch = _Scratch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if error is None and self._finishing:
                self.settle()
        finally:
            descriptors = [*self._descriptors.values(), *self._failed]
            self._descriptors, self._failed = {}, []
            self.streams.map(lambda descriptor: descriptor.close(), descriptors)

    def once(self, key: Hashable) -> threading.Lock:
        """A lock for setting up `key` in one thread alone. Other keys seldom share it."""
        return self._stripes[hash(key) % len(self._stripes)]

    def bytes_at(self, file: SourceFile, position: int, size: int) -> bytes:
        """A header's bytes. A range that passes the file's end is refused."""
        if position < 0 or size < 0 or position + size > file.size:
            raise file.damaged(f"it is cut short or damaged: it has {file.size} bytes, and refers to {position + size}")
        data = bytearray(size)
        self.fill(file, position, [memoryview(data)])
        return bytes(data)

    def scratch(self, size: int) -> Array:
        """This thread's own buffer."""
        if self._scratch.buffer.size < size:
            self._scratch.buffer = np.empty(size, np.uint8)
        return self._scratch.buffer

    def check(self, record: Record, start: int, data: memoryview) -> None:
        """Add bytes that were read to their record's CRC, and compare that once it is whole."""
        if not record.crc or record in self._checked:
            return
        crc = crc32(data)
        if len(data) != record.size:
            with self._lock:
                if record in self._checked:
                    return
                progress = self._partial.get(record) or self._partial.setdefault(record, _Progress())
                progress.add(start, len(data), crc)
                if progress.end < record.size:
                    return
                crc = self._partial.pop(record).crc
        _require_sum(record, crc)
        self._checked.add(record)

    def cheap_to_check(self) -> list[Record]:
        """The records that were read in part, such as a padded vocabulary, where the rest is cheap to read."""
        with self._lock:
            return [
                record
                for record, progress in self._partial.items()
                if record.size - progress.read <= max(progress.read, _CHEAP_REMAINDER)
            ]

    def unread(self, records: Iterable[Record]) -> int:
        """The bytes that these lack for their checks."""
        with self._lock:
            return sum(max(1, r.size - self._partial[r].read) for r in records if r in self._partial)

    def settle(self, records: Iterable[Record] | None = None) -> None:
        """Read the rest of these records, or of all that are cheap to check."""
        with self._settling:
            self.streams.map(self._read_rest, self.cheap_to_check() if records is None else records)

    def _read_rest(self, record: Record) -> None:
        while gap := self._first_gap(record):
            start, size = gap
            data = self.scratch(size).data[:size]
            self.fill(record.file, record.start + start, [data])
            self.check(record, start, data)

    def _first_gap(self, record: Record) -> tuple[int, int] | None:
        with self._lock:
            progress = self._partial.get(record)
            if progress is None or record in self._checked:
                self._partial.pop(record, None)
                return None
            stop = min((start for start in progress.pieces if start > progress.end), default=record.size)
            return progress.end, min(stop - progress.end, REQUEST)

    def fill(self, file: SourceFile, position: int, buffers: Sequence[memoryview]) -> None:
        """One request for bytes that follow each other in the file. It checks no CRC."""
        try:
            storage.retried(lambda: self._fill_once(file, position, list(buffers)))
        except OSError as error:
            error.filename = str(file.path)
            raise

    def _fill_once(self, file: SourceFile, position: int, buffers: list[memoryview]) -> None:
        end = position + sum(map(len, buffers))
        self.cache.bytes_read += end - position
        descriptor, kept = self._open(file)
        try:
            while position < end:
                count = descriptor.read_into(buffers, position)
                if not count:
                    raise file.damaged(f"it is cut short: it ends before byte {end}")
                position += count
                if position < end:
                    buffers = _after(buffers, count)
        except OSError:
            with self._lock:  # a stale handle stays stale, so the next try opens the file anew
                if self._descriptors.get(file) is descriptor:
                    self._failed.append(self._descriptors.pop(file))
            raise
        finally:
            if not kept:
                descriptor.close()

    def _open(self, file: SourceFile) -> tuple[OpenFile, bool]:
        """A descriptor, and whether it is kept for later reads. If not, the caller closes it."""
        descriptor = self._descriptors.get(file)
        if descriptor is not None:
            return descriptor, True
        self.streams.always_wait |= file.is_remote
        descriptor = storage.store_of(file.path).open(file.path, file.seen)
        with self._lock:
            kept = file not in self._descriptors and len(self._descriptors) + len(self._failed) < self._most_open
            if kept:
                self._descriptors[file] = descriptor
        return descriptor, kept


def _after(buffers: list[memoryview], count: int) -> list[memoryview]:
    """What is left of the buffers once so many bytes are in them."""
    left = []
    for buffer in buffers:
        if count < len(buffer):
            left.append(buffer[count:])
        count = max(0, count - len(buffer))
    return left
