"""What the stores that are reached over HTTP share: objects with an ETag, read by range, below prefixes."""

import os
import stat
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from ckptjobs.core.errors import natural
from ckptjobs.storage.location import Url
from ckptjobs.storage.store import OpenFile, Status, Store

T = TypeVar("T")

_READ_AHEAD = 64 << 10

_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)


@contextmanager
def caching() -> Iterator[None]:
    """Ask each question once. Planning asks hundreds, and a source that changes meanwhile is noticed by its ETag."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def cache() -> dict[Hashable, Any] | None:
    """None outside `caching()`."""
    return _answers.get()


def cached(question: Hashable, ask: Callable[[], T]) -> T:
    answers = cache()
    if answers is None:
        return ask()
    if question not in answers:
        answers[question] = ask()
    answer: T = answers[question]
    return answer


class ObjectStatus(NamedTuple):
    """An object's time has whole seconds. So the ETag goes into what tells two versions of a file apart."""

    st_mode: int
    st_size: int = 0
    st_mtime: float = 0
    etag: str = ""
    version: str = ""
    """What the store needs to read exactly this content."""

    @property
    def st_ino(self) -> int:
        return xxh3_64_intdigest(self.etag.encode()) >> 11  # any reader of JSON keeps 53 bits

    @property
    def st_ctime_ns(self) -> int:
        return self.st_ino

    @property
    def st_mtime_ns(self) -> int:
        return int(self.st_mtime) * 10**9 + self.st_ino % 10**6

    @property
    def st_uid(self) -> int:
        return os.getuid()


FOLDER = ObjectStatus(stat.S_IFDIR)


def with_folders(objects: Mapping[str, ObjectStatus]) -> dict[str, Status]:
    """`Store.entries_under`, from the objects below a prefix. A name that ends in a slash only marks a folder."""
    entries: dict[str, Status] = {}
    for name in sorted(objects, key=natural):
        entries |= {str(parent): FOLDER for parent in reversed(PurePosixPath(f"{name}_").parents[:-1])}
        if name and not name.endswith("/"):
            entries[name] = objects[name]
    return entries


class ObjectStore(Store[Url]):
    @abstractmethod
    def read_range(self, path: Url, seen: ObjectStatus, start: int, size: int) -> Iterable[bytes]:
        """Exactly these bytes of the content that was seen, in pieces."""

    def open(self, path: Url, seen: Status) -> OpenFile:
        assert isinstance(seen, ObjectStatus)
        return _OpenObject(self, path, seen)


class _OpenObject:
    """Headers are read a few bytes at a time, so a small read takes its neighbours along."""

    def __init__(self, store: ObjectStore, path: Url, seen: ObjectStatus) -> None:
        self._store, self._path, self._seen = store, path, seen
        self._ahead = (0, b"")

    def read_into(self, buffers: Sequence[memoryview], position: int) -> int:
        size = min(sum(map(len, buffers)), self._seen.st_size - position)
        if size <= 0:
            return 0
        if size > _READ_AHEAD:
            _scatter(self._store.read_range(self._path, self._seen, position, size), buffers)
        else:
            _scatter([self._read_small(position, size)], buffers)
        return size

    def _read_small(self, position: int, size: int) -> bytes:
        start, data = self._ahead
        if position < start or position + size > start + len(data):
            length = min(_READ_AHEAD, self._seen.st_size)
            start = min(position, self._seen.st_size - length)
            data = b"".join(self._store.read_range(self._path, self._seen, start, length))
            self._ahead = start, data
        return data[position - start : position - start + size]

    def close(self) -> None:
        self._ahead = (0, b"")


def _scatter(pieces: Iterable[bytes], buffers: Sequence[memoryview]) -> None:
    following, room = filter(len, buffers), memoryview(bytearray())
    for data in pieces:
        piece = memoryview(data)
        while len(piece):
            if not len(room):
                room = next(following).cast("B")
            count = min(len(piece), len(room))
            room[:count] = piece[:count]
            room, piece = room[count:], piece[count:]
