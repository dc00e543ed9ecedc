"""The zip archives that `torch.save` writes: where each record lies, and a new archive laid out as parts of a file."""

import struct
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

from ckptjobs.core import limits
from ckptjobs.core.errors import Corrupt, Refusal
from ckptjobs.engine.plan import Part, Trailer, size_of
from ckptjobs.storage.sources import RESTORE, Record, SourceFile
from ckptjobs.tensors.lazy import Lazy

MAGIC = b"PK\x03\x04"

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")
_CRC_IN_CENTRAL = 16
_FULL = 0xFFFFFFFF
_PEEK = 1024  # the head and the tail of a DCP chunk's archive hold all its headers
_LONGEST_PEEK = 32 << 10
_DESCRIPTORS = (16, 24)  # the bytes that follow a record's data, without and with zip64
_ALIGN = 64
_FLAGS = 0x0808  # names are UTF-8, and each record's CRC follows its data
_DATE = 0x21  # 1980-01-01, so that equal content gives equal bytes


BytesAt = Callable[[SourceFile, int, int], bytes]
"""Gives the bytes of a file at a position, of a size."""


class _Entry(NamedTuple):
    offset: int
    size: int
    packed: int
    crc: int
    method: int
    crc_at: int
    """Where in the archive the directory gives the CRC."""


class Archive:
    """A zip archive that fills a record. Names leave out the folder that torch puts first."""

    def __init__(self, where: Record, bytes_at: BytesAt) -> None:
        self._where, self._bytes_at = where, bytes_at
        is_whole_file = where.size == where.file.size
        self._peek = _LONGEST_PEEK if is_whole_file else _PEEK
        self._head = self._tail = b""
        self._head = self._bytes(0, min(self._peek, where.size))
        self.folder = ""
        """torch names it after the file that it saves, less the suffix. For a stream it is `archive`."""
        try:
            self.entries = self._directory()
        except struct.error:
            raise self._damaged("has a damaged zip directory") from None

    def _damaged(self, cause: str) -> Refusal:
        return self._where.file.damaged(f"{self._where.name} {cause}")

    def _bytes(self, start: int, size: int) -> bytes:
        beyond = self._where.size - start - size
        if beyond < 0 or start < 0:
            raise self._damaged("is cut short: a zip record passes its end")
        if start + size <= len(self._head):
            return self._head[start : start + size]
        if size + beyond <= len(self._tail):
            return self._tail[len(self._tail) - size - beyond : len(self._tail) - beyond]
        return self._bytes_at(self._where.file, self._where.start + start, size)

    def _directory(self) -> dict[str, _Entry]:
        for window in (self._peek, 1 << 17):  # a comment may follow the end record
            self._tail = self._bytes(max(0, self._where.size - window), min(window, self._where.size))
            if (end := self._tail.rfind(b"PK\x05\x06", 0, max(0, len(self._tail) - _END.size + 4))) >= 0:
                break
        else:
            raise self._damaged("is cut short, or is not what torch.save writes: it has no zip directory")
        count, length, start = _END.unpack_from(self._tail, end)[4:7]
        if end >= _LOCATOR.size and self._tail.startswith(b"PK\x06\x07", end - _LOCATOR.size):
            place = _LOCATOR.unpack_from(self._tail, end - _LOCATOR.size)[2]
            count, length, start = _END64.unpack(self._bytes(place, _END64.size))[7:]
        self._where.file.require_within(length, limits.ZIP_DIRECTORY_BYTES, "its zip directory")
        self._directory_start = start
        data, at, entries = self._bytes(start, length), 0, {}
        for _ in range(count):
            fields = _CENTRAL.unpack_from(data, at)
            if fields[0] != b"PK\x01\x02":
                raise struct.error
            extra = at + _CENTRAL.size + fields[10]
            self.folder, _, name = data[at + _CENTRAL.size : extra].decode("latin-1").partition("/")
            sizes = fields[9], fields[8], fields[16]
            size, packed, offset = _widened(sizes, data[extra : extra + fields[11]]) if _FULL in sizes else sizes
            entries[name] = _Entry(offset, size, packed, fields[7], fields[4], start + at + _CRC_IN_CENTRAL)
            at = extra + fields[11] + fields[12]
        return entries

    @cached_property
    def _ends(self) -> dict[int, int]:
        """The offset of each record -> that of what follows it."""
        return dict(pairwise([*sorted(entry.offset for entry in self.entries.values()), self._directory_start]))

    def _start_as_torch_puts_it(self, name: str) -> int | None:
        """torch aligns a record's data, and puts nothing but a descriptor between it and the next record."""
        entry = self.entries[name]
        for descriptor in _DESCRIPTORS:
            start = self._ends[entry.offset] - descriptor - entry.size
            header = start - entry.offset - _LOCAL.size - len(name)
            if not start % _ALIGN and 0 < header < _PEEK and entry.size == entry.packed and entry.crc:
                return start if start + entry.size <= self._where.size else None
        return None

    @cached_property
    def _is_laid_out_by_torch(self) -> bool:
        """Then the directory tells where each record's data begins, which saves a request for each."""
        first = min(self.entries, key=lambda name: self.entries[name].offset)
        return self._start_as_torch_puts_it(first) == self._start_in_header(first)

    def _find(self, name: str) -> tuple[_Entry, int]:
        """The entry, and where its data begins."""
        if (entry := self.entries.get(name)) is None:
            raise self._damaged(f"has no record {name[:100]}")
        start = self._is_laid_out_by_torch and self._start_as_torch_puts_it(name)
        return entry, start or self._start_in_header(name)

    def _start_in_header(self, name: str) -> int:
        entry = self.entries[name]
        header = _LOCAL.unpack(self._bytes(entry.offset, _LOCAL.size))
        start: int = entry.offset + _LOCAL.size + header[9] + header[10]
        if (
            header[0] != MAGIC
            or start + entry.packed > self._where.size
            or not (entry.method or entry.size == entry.packed)
        ):
            raise self._damaged(f"has a damaged header for record {name}")
        return start

    def record(self, name: str) -> Record:
        entry, start = self._find(name)
        if entry.method:
            fix = "Load it with torch.load and save it again, or zip it without compression (zip -0)."
            raise Refusal(self._where.file.path, f"record {name} is compressed, so it cannot be streamed", fix)
        where = self._where
        return Record(where.file, where.start + start, entry.size, entry.crc, f"record {name} of {where.name}")

    def read(self, name: str) -> bytes:
        """A small record, checked against its CRC."""
        entry, start = self._find(name)
        self._where.file.require_within(max(entry.size, entry.packed), limits.PICKLE_BYTES, f"record {name}")
        data = self._bytes(start, entry.packed)
        try:
            data = zlib.decompressobj(-15).decompress(data, entry.size + 1) if entry.method else data
        except zlib.error:
            raise self._damaged(f"has a record {name} that cannot be decompressed") from None
        if entry.crc and zlib.crc32(data) != entry.crc:
            raise Corrupt(self._where.file.path, f"record {name} of {self._where.name} fails its CRC-32", RESTORE)
        return data


def _widened(sizes: tuple[int, int, int], extra: bytes) -> tuple[int, ...]:
    """The values that did not fit 32 bits follow in the extra field with id 1."""
    kind, length = struct.unpack_from("<2H", extra)
    while kind != 1:
        extra = extra[4 + length :]
        kind, length = struct.unpack_from("<2H", extra)
    wide = iter(struct.unpack_from(f"<{sizes.count(_FULL)}Q", extra, 4))
    return tuple(next(wide) if size == _FULL else size for size in sizes)


class _Placed(NamedTuple):
    name: bytes
    offset: int
    size: int
    crc: int | None
    """None for a tensor, whose CRC is known only once it is written."""


def _descriptor(record: _Placed, crcs: Sequence[int]) -> bytes:
    crc = crcs[-1] if record.crc is None else record.crc
    return struct.pack("<4sI2Q" if record.size >= _FULL else "<4s3I", b"PK\x07\x08", crc, record.size, record.size)


def _wide_field(*values: int) -> bytes:
    if max(values) < _FULL:
        return b""
    wide = [value for value in values if value >= _FULL]
    return struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide)


def _closing(records: Sequence[_Placed], start: int) -> Part:
    """The central directory and the end records."""
    data, blanks = bytearray(), []
    for name, offset, size, crc in records:
        if crc is None:
            blanks.append(len(data) + _CRC_IN_CENTRAL)
        extra, narrow = _wide_field(size, size, offset), min(size, _FULL)
        lengths = len(name), len(extra), 0, 0, 0, 0, min(offset, _FULL)
        data += _CENTRAL.pack(b"PK\x01\x02", 45, 45, _FLAGS, 0, 0, _DATE, crc or 0, narrow, narrow, *lengths)
        data += name + extra
    count, length = len(records), len(data)
    few = min(count, 0xFFFF)
    data += _END64.pack(b"PK\x06\x06", _END64.size - 12, 45, 45, 0, 0, count, count, length, start)
    data += _LOCATOR.pack(b"PK\x06\x07", 0, start + length, 1)
    data += _END.pack(b"PK\x05\x06", 0, 0, few, few, length, min(start, _FULL), 0)
    return Trailer(len(data), partial(_with_crcs, bytes(data), blanks)) if blanks else bytes(data)


def _with_crcs(closing: bytes, blanks: Sequence[int], crcs: Sequence[int]) -> bytes:
    """`crcs` ends with those of this archive's tensors."""
    data = bytearray(closing)
    for at, crc in zip(blanks, crcs[-len(blanks) :], strict=True):
        data[at : at + 4] = crc.to_bytes(4, "little")
    return bytes(data)


def archive(records: Sequence[tuple[str, bytes | Lazy]]) -> list[Part]:
    """An uncompressed archive whose records each begin at a multiple of 64 bytes, as `mmap=True` needs."""
    parts: list[Part] = []
    placed, position = [], 0
    for text, content in records:
        name, size = f"archive/{text}".encode(), size_of(content)
        record = _Placed(name, position, size, zlib.crc32(content) if isinstance(content, bytes) else None)
        wide = _wide_field(size, size)
        padding = -(position + _LOCAL.size + len(name) + len(wide) + 4) % _ALIGN
        extra = wide + struct.pack("<2sH", b"FB", padding) + bytes(padding)
        sizes = [_FULL if wide else 0] * 2
        header = _LOCAL.pack(MAGIC, 45, _FLAGS, 0, 0, _DATE, 0, *sizes, len(name), len(extra)) + name + extra
        descriptor = _descriptor(record, [0])
        if isinstance(content, bytes):
            parts.append(header + content + descriptor)
        else:
            parts += [header, content, Trailer(len(descriptor), partial(_descriptor, record))]
        placed.append(record)
        position += len(header) + size + len(descriptor)
    return _with_bytes_joined([*parts, _closing(placed, position)])


def _with_bytes_joined(parts: Sequence[Part]) -> list[Part]:
    joined: list[Part] = []
    for part in parts:
        if joined and isinstance(part, bytes) and isinstance(joined[-1], bytes):
            joined[-1] += part
        else:
            joined.append(part)
    return joined
