"""One chunk of a DCP tensor: a `torch.save` archive inside a data file."""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod

import numpy as np

from ckptjobs.formats import torch_file, zips
from ckptjobs.storage.sources import Record, SourceFile
from ckptjobs.tensors.boxes import Shape, window
from ckptjobs.tensors.dtypes import Array, DType
from ckptjobs.tensors.lazy import Moved, assign
from ckptjobs.tensors.reader import REQUEST, Reader, require_crc
from ckptjobs.tensors.reads import Reads
from ckptjobs.tensors.stored import Stored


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
        if self._stored:
            self._stored.request(start, out, reads)
        elif self._size <= REQUEST:
            reads.collect((start, out), self._request_of_small)
        else:
            self._open_and_request(start, out, reads)

    def _request_of_small(self, wishes: list[tuple[Shape, Array]], reads: Reads) -> None:
        """Ranks that are written side by side want all of it between them. Otherwise the rest waits on the shelf."""
        reader = reads.reader
        share = sum({(start, out.shape): out.size for start, out in wishes}.values()) / prod(self.shape)
        if share >= 1:
            reads.span(self._where, 0, self._size, partial(self._unpack, wishes, reader))
        elif item := reader.cache.item(self, self._size, partial(self._read_whole, reader), share):
            reads.call(item.value, lambda: _hand_out(item.value(), wishes))
        else:
            for start, out in wishes:
                self._open_and_request(start, out, reads)

    def _open_and_request(self, start: Shape, out: Array, reads: Reads) -> None:
        reads.call(partial(self._open, reads.reader), partial(self.request, start, out, reads))

    def _open(self, reader: Reader) -> None:
        with reader.once(self):  # one record for all threads, or its CRC would be summed in halves
            self._stored = self._stored or self._parse(reader.bytes_at, reader)

    def _parse(self, bytes_at: zips.BytesAt, reader: Reader) -> Stored:
        found = torch_file.read_tensor(self._where, bytes_at, reader.notes, self.shape)
        return Stored(found.record, self.dtype, self.shape, self._strides_in(found), found.offset)

    def _strides_in(self, found: Stored) -> Shape:
        """The index may give it more axes of size 1 than its pickle does, or fewer."""
        strides = _strides_for(self.shape, found.shape, found.strides)
        if found.dtype is not self.dtype or strides is None:
            raise self._file.damaged(f"{self._name} is {found}, but .metadata says {self}")
        return strides

    def _values_in(self, archive: Array, reader: Reader) -> Array:
        view = archive.data

        def bytes_at(at: int, size: int) -> bytes:
            return view[at : at + size].tobytes()

        known = torch_file.pattern_for(self._size, self.shape, reader.notes)
        if known and (crc := known.crc_of_twin(bytes_at)) is not None:
            found, first = known.tensor, len(known.head)
        else:
            found = self._parse(lambda _, at, size: bytes_at(at - self._start, size), reader)
            first, crc = found.record.start - self._start, found.record.crc
        strides = [stride * self.dtype.size for stride in self._strides_in(found)]
        data = view[first : first + found.record.size]
        require_crc(Record(self._file, self._start + first, len(data), crc, self._name), data)
        values: Array = np.ndarray(self.shape, self.dtype.raw, data, found.offset * self.dtype.size, strides)
        return values

    def _unpack(self, wishes: Sequence[tuple[Shape, Array]], reader: Reader, archive: Array) -> None:
        _hand_out(self._values_in(archive, reader), wishes)

    def _read_whole(self, reader: Reader) -> Array:
        archive = np.empty(self._size, np.uint8)
        reader.fill(self._file, self._start, [archive.data])
        return self._values_in(archive, reader)


@lru_cache(1 << 10)
def _strides_for(shape: Shape, saved_shape: Shape, saved_strides: Shape) -> Shape | None:
    """None unless the shapes differ only in axes of size 1."""
    if shape == saved_shape:
        return saved_strides
    long_axes = [(size, stride) for size, stride in zip(saved_shape, saved_strides, strict=True) if size != 1]
    if [size for size, _ in long_axes] != [size for size in shape if size != 1]:
        return None
    return tuple([1 if size == 1 else long_axes.pop(0)[1] for size in shape])


def _hand_out(values: Array, wishes: Sequence[tuple[Shape, Array]]) -> None:
    for start, out in wishes:
        assign(out, window(values, start, out.shape))
