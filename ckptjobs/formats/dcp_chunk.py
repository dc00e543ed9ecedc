"""One chunk of a DCP tensor: a `torch.save` archive inside a data file."""

from functools import partial
from math import prod

import numpy as np

from ckptjobs.core.dtypes import Array, DType
from ckptjobs.core.lazy import Held, Lazy, Moved, Shape
from ckptjobs.core.reader import REQUEST, Reader, require_crc
from ckptjobs.core.reads import Reads
from ckptjobs.core.sources import Record, SourceFile
from ckptjobs.core.stored import Stored
from ckptjobs.formats import torch_file, zips


class Chunk(Moved):
    """Only its pickle knows the strides, and where the bytes begin. A small one is read whole, headers and all."""

    __slots__ = ("_file", "_name", "_size", "_start", "_stored")

    def __init__(self, dtype: DType, shape: Shape, file: SourceFile, start: int, size: int, name: str) -> None:
        self.dtype, self.shape = dtype, shape
        self._file, self._start, self._size, self._name = file, start, size, name
        self._stored: Stored | None = None

    @property
    def _where(self) -> Record:
        return Record(self._file, self._start, self._size, name=self._name)

    def request(self, start: Shape, out: Array, reads: Reads) -> None:
        reader = reads.reader
        if self._stored:
            return self._stored.request(start, out, reads)
        if self._size <= REQUEST and out.shape == self.shape:
            return reads.span(self._where, 0, self._size, partial(self._unpack_into, out, reader))
        item = None
        if self._size <= REQUEST:
            item = reader.shelf.item(self, self._size, partial(self._read_whole, reader), out.size / prod(self.shape))
        if item:
            return reads.call(item.value, lambda: item.value().request(start, out, reads))
        return reads.call(partial(self._open, reader), partial(self.request, start, out, reads))

    def _open(self, reader: Reader) -> None:
        with reader.once(self):  # one record for all threads, or its CRC would be summed in halves
            self._stored = self._stored or self._parse(reader.bytes_at, reader)

    def _parse(self, bytes_at: zips.BytesAt, reader: Reader) -> Stored:
        found = torch_file.read_tensor(self._where, bytes_at, reader.notes, self.shape)
        if found.dtype is self.dtype and found.shape == self.shape:
            return found
        long_axes = [(size, stride) for size, stride in zip(found.shape, found.strides, strict=True) if size != 1]
        if found.dtype is not self.dtype or [size for size, _ in long_axes] != [n for n in self.shape if n != 1]:
            raise self._file.damaged(f"{self._name} is {found}, but .metadata says {self}")
        strides = tuple([1 if size == 1 else long_axes.pop(0)[1] for size in self.shape])
        return Stored(found.record, self.dtype, self.shape, strides, found.offset)

    def _values_in(self, archive: Array, reader: Reader) -> Array:
        def bytes_at(file: SourceFile, position: int, size: int) -> bytes:
            return archive[position - self._start : position - self._start + size].tobytes()

        found = self._parse(bytes_at, reader)
        record, size = found.record, self.dtype.size
        data = archive[record.start - self._start :][: record.size]
        require_crc(record, data.data)
        strides = [stride * size for stride in found.strides]
        values: Array = np.ndarray(self.shape, self.dtype.raw, data, found.offset * size, strides)
        return values

    def _unpack_into(self, out: Array, reader: Reader, archive: Array) -> None:
        out[...] = self._values_in(archive, reader)

    def _read_whole(self, reader: Reader) -> Lazy:
        archive = np.empty(self._size, np.uint8)
        reader.fill(self._file, self._start, [archive.data])
        return Held(self._values_in(archive, reader), self.dtype)
