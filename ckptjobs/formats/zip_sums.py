"""What a file of zip archives holds, told by the CRC-32s in their directories and without reading the records."""

import contextlib
import errno
import os
import re
import struct
from collections.abc import Iterator
from functools import partial

from xxhash import xxh3_128

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.storage.location import Location
from ckptjobs.storage.store import OpenFile
from ckptjobs.storage.streams import MOST, Streams

_TAIL = 2048  # holds the whole directory of a DCP chunk
_END = struct.Struct("<4s8x2I2x")
_END64 = struct.Struct("<4s36x2Q20x22x")  # with the locator and the plain end record that follow it
_UNSUMMED = re.compile(rb"PK\x01\x02.{12}\0{4}(?!\0{4})", re.DOTALL)  # an entry that has bytes, and a CRC of 0


def digest(path: Location) -> str | None:
    """For `torch.save`'s one archive, or DCP's many end to end. None for any other file, or if a sum is lacking."""
    status = storage.fresh_status(path)
    if status is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    total = xxh3_128()
    with contextlib.closing(storage.store_of(path).open(path, status)) as file:
        for directory in _directories(file, status.st_size):
            if directory is None or _UNSUMMED.search(directory):
                return None
            total.update(directory)
    return total.hexdigest()


def _directories(file: OpenFile, end: int) -> Iterator[bytes | None]:
    """From the last archive to the first. Each tells where the one before it ends, which would take a request each.

    But a file of many archives has long runs of one size, such as experts. So we read ahead by as many as were alike.
    """
    streams, size, alike = Streams(), end, 0
    ahead: dict[int, tuple[bytes, int] | None] = {}
    while end:
        if end not in ahead:
            ends = range(end, 0, -size)[: 1 + min(alike, MOST)]
            ahead = dict(zip(ends, streams.map(partial(_last_directory, file), ends), strict=True))
        directory, start = ahead[end] or (None, 0)
        yield directory
        alike = alike + 1 if end - start == size else 0
        size, end = end - start, start


def _read(file: OpenFile, size: int, position: int) -> bytes:
    data = bytearray(size)
    return bytes(data[: file.read_into([memoryview(data)], position)])


def _last_directory(file: OpenFile, end: int) -> tuple[bytes, int] | None:
    """The directory of the archive that ends here, and where that archive begins."""
    tail = _read(file, min(end, _TAIL), max(0, end - _TAIL))
    if len(tail) < _END64.size:
        return None
    closing = _END64 if tail.startswith(b"PK\x06\x06", len(tail) - _END64.size) else _END
    magic, length, offset = closing.unpack(tail[-closing.size :])
    start = end - closing.size - length
    if magic not in (b"PK\x05\x06", b"PK\x06\x06") or offset > start or length > limits.ZIP_DIRECTORY_BYTES:
        return None
    is_in_tail = length + closing.size <= len(tail)
    directory = tail[-closing.size - length : -closing.size] if is_in_tail else _read(file, length, start)
    return (directory, start - offset) if directory.startswith(b"PK\x01\x02") else None
