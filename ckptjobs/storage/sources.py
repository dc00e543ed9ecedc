"""The files that a job reads, each noted as it was when first seen, so that a later change shows."""

import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, TypeVar

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, in_units, some
from ckptjobs.storage.location import Location, Url
from ckptjobs.storage.objects import caching
from ckptjobs.storage.store import Status
from ckptjobs.storage.streams import overlapped

RESTORE = "Wait for the save to finish, copy the file again, or choose another iteration."

_watched: ContextVar[list["SourceFile"] | None] = ContextVar("watched", default=None)
_parsed: ContextVar[dict[object, Any] | None] = ContextVar("parsed", default=None)

T = TypeVar("T")


def _identity(status: Status) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


class SourceFile:
    """An input file. Making one inside `watching()` adds it to the job's inputs."""

    __slots__ = ("path", "seen", "size")

    def __init__(self, path: Location) -> None:
        status = storage.status(path) if isinstance(path, Url) else storage.fresh_status(path)
        if status is None:
            raise Refusal(path, "this file is missing", RESTORE)
        if not stat.S_ISREG(status.st_mode):
            raise Refusal(path, "this is not a regular file", RESTORE)
        self.path, self.size, self.seen = path, status.st_size, status
        if (watched := _watched.get()) is not None:
            watched.append(self)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url)

    @property
    def identity(self) -> tuple[int, int, int]:
        return _identity(self.seen)

    def changed(self) -> bool:
        now = storage.fresh_status(self.path)
        return now is None or _identity(now) != self.identity

    def damaged(self, cause: str) -> Refusal:
        return Refusal(self.path, cause, RESTORE)

    def require_within(self, size: int, limit: int, what: str) -> None:
        if size > limit:
            raise self.damaged(f"{what} takes {in_units(size)}, past the limit of {in_units(limit)}")

    def whole(self, limit: int) -> bytes:
        self.require_within(self.size, limit, "the file")
        return storage.read_bytes(self.path)


@dataclass(eq=False, slots=True)
class Record:
    """A run of bytes in a file, with the CRC-32 that its writer stored, or 0 for none."""

    file: SourceFile
    start: int
    size: int
    crc: int = 0
    name: str = ""


@contextmanager
def watching() -> Iterator[list[SourceFile]]:
    """Collect each `SourceFile` that this thread makes, or a call that it has `overlapped`."""
    files: list[SourceFile] = []
    watched, parsed = _watched.set(files), _parsed.set({})
    try:
        with caching():
            yield files
    finally:
        _watched.reset(watched)
        _parsed.reset(parsed)


def parsed_once(path: Location, parse: Callable[[SourceFile], T]) -> T:
    """Inside `watching()`, where a later change would show, a file that is both source and origin is parsed once."""
    parsed = _parsed.get()
    if parsed is None:
        return parse(SourceFile(path))
    if (path, parse) not in parsed:
        parsed[path, parse] = parse(SourceFile(path))
    found: T = parsed[path, parse]
    return found


def require_unchanged(files: Iterable[SourceFile]) -> None:
    distinct = {(file.path, file.identity): file for file in files}.values()
    answers = overlapped(SourceFile.changed, distinct)
    changed = [file.path for file, has_changed in zip(distinct, answers, strict=True) if has_changed]
    if changed:
        others = f", as did {some(path.name for path in changed[1:])}" if changed[1:] else ""
        raise Refusal(
            changed[0],
            f"this file changed or vanished while it was being read{others}",
            "Run the job again once nothing writes to the source.",
        )


def named_by(index: Location, name: object) -> Location:
    """The file that an index names, which must be in the index's own folder or below."""
    if not isinstance(name, str) or not name.isprintable() or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise Refusal(index, f"it names a file outside the checkpoint: {name!r:.200}", "Use an undamaged checkpoint.")
    if len(os.fsencode(name)) > 255:
        raise Refusal(index, "it names a file whose name is too long to exist", "Use an undamaged checkpoint.")
    return index.parent / name


def parse_json(
    data: bytes, where: Location, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> dict[str, Any]:
    try:
        value = json.loads(data, object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise Refusal(where, f"this is not valid JSON ({error})", "Fix the file, or copy it again.") from None
    if not isinstance(value, dict):
        raise Refusal(where, "this JSON is not an object", "Fix the file, or copy it again.")
    return value


def read_json(path: Location) -> dict[str, Any]:
    return parse_json(SourceFile(path).whole(limits.JSON_BYTES), path)
