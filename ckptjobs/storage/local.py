"""The file system as a store, and what only a file system can do.

`Path.exists`, `is_dir`, `glob`, `resolve` and `os.walk` answer "no" or "nothing" when the file system fails. Here only
a path that is not there is absent. An error that may pass is tried again, and every other one is raised.
"""

import errno
import os
import resource
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ckptjobs.core.errors import Refusal, natural
from ckptjobs.storage.store import OpenFile, Status, Store
from ckptjobs.storage.streams import overlapped

T = TypeVar("T")

PAUSES = (0.1, 1.0, 4.0)
"""The seconds before each further try."""

_ABSENT = (FileNotFoundError, NotADirectoryError)
_MAY_PASS = {  # what NFS and Lustre clients report while a server fails over
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.EAGAIN,
    errno.ENOTCONN,
    errno.ESHUTDOWN,
    errno.ECONNRESET,
    errno.ECONNABORTED,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
}


def retried(call: Callable[[], T]) -> T:
    """Only for a call that does no harm if repeated. A failed write or fsync is not one: its data may be gone."""
    for pause in PAUSES:
        try:
            return call()
        except OSError as error:
            if error.errno not in _MAY_PASS:
                raise
        time.sleep(pause)
    return call()


class _Descriptor:
    def __init__(self, path: Path) -> None:
        self._number = os.open(path, os.O_RDONLY)

    def read_into(self, buffers: Sequence[memoryview], position: int) -> int:
        return os.preadv(self._number, buffers, position)

    def close(self) -> None:
        os.close(self._number)


class FileSystem(Store[Path]):
    publishing = "rename"

    def status(self, path: Path, follow_links: bool = True) -> Status | None:
        try:
            return retried(lambda: os.stat(path, follow_symlinks=follow_links))
        except _ABSENT:
            return None

    def fresh_status(self, path: Path) -> Status | None:
        """`stat` may answer from a cache that is a minute old, but `open` always asks."""

        def ask() -> Status:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a named pipe would wait for its writer
            try:
                return os.fstat(descriptor)
            finally:
                os.close(descriptor)

        try:
            return retried(ask)
        except _ABSENT:
            return None

    def names(self, folder: Path) -> list[str]:
        try:
            return sorted(retried(lambda: os.listdir(folder)))
        except _ABSENT:
            return []

    def entries_under(self, folder: Path) -> dict[str, Status]:
        """Links are not followed. An entry that is listed and then cannot be found is an error."""

        def at_and_under(name: str) -> dict[str, Status]:
            own = retried((folder / name).lstat)
            inside = self.entries_under(folder / name) if stat.S_ISDIR(own.st_mode) else {}
            return {name: own} | {f"{name}/{inner}": entry for inner, entry in inside.items()}

        listed = sorted(retried(lambda: os.listdir(folder)), key=natural)
        return {name: entry for found in overlapped(at_and_under, listed) for name, entry in found.items()}

    def read_bytes(self, path: Path, most: int, start: int) -> bytes:
        def read() -> bytes:
            with open(path, "rb") as file:
                if start:
                    file.seek(start)
                return file.read(most)

        try:
            return retried(read)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def open(self, path: Path, seen: Status) -> OpenFile:
        return _Descriptor(path)


FILE_SYSTEM = FileSystem()


def _is(kind: Callable[[int], bool], path: Path, follow_links: bool = True) -> bool:
    found = FILE_SYSTEM.status(path, follow_links)
    return found is not None and kind(found.st_mode)


def link_target(link: Path) -> Path:
    return link.parent / retried(link.readlink)


def real(path: Path) -> Path:
    """The absolute path without links. It need not exist."""
    try:
        return Path(retried(lambda: os.path.realpath(path, strict=True)))
    except _ABSENT:
        path = path.absolute()
    place = real(path.parent) / path.name
    return real(link_target(place)) if _is(stat.S_ISLNK, place, follow_links=False) else Path(os.path.normpath(place))


def require_no_dangling_link(path: Path) -> None:
    for place in (path, *path.parents):
        if FILE_SYSTEM.status(place):
            return
        if _is(stat.S_ISLNK, place, follow_links=False):
            cause = f"this is a link to {link_target(place)}, which does not exist"
            raise Refusal(place, cause, "Make or mount that folder, or remove the link.")


def write_flushed(path: Path, data: bytes) -> None:
    """Write a small file through to the disk."""
    try:
        with open(path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def flush_folder(folder: Path) -> None:
    descriptor = retried(lambda: os.open(folder, os.O_RDONLY))
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Make it and those above it, where they are not there."""
    if _is(stat.S_ISDIR, folder):
        return
    make_folder(folder.parent)
    try:
        retried(folder.mkdir)
    except FileExistsError:  # a rival's work, or our own request sent twice
        require_no_dangling_link(folder)
        if _is(stat.S_ISREG, folder):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), os.fspath(folder)) from None


def rename(source: Path, target: Path) -> None:
    """Move what is known to exist. NFS may send a request twice, and report the second's failure after a success."""

    def move() -> None:
        try:
            os.rename(source, target)
        except OSError:
            # Listings come from the server, while `stat` may still remember the names from before.
            if source.name in FILE_SYSTEM.names(source.parent) or target.name not in FILE_SYSTEM.names(target.parent):
                raise

    retried(move)


def remove_file(path: Path) -> None:
    with suppress(*_ABSENT):
        retried(path.unlink)


def remove_if_empty(folder: Path) -> None:
    try:
        retried(folder.rmdir)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise


def remove_tree(path: Path) -> None:
    """Remove a file, a link, or a folder with all in it. A folder stays if something appears in it meanwhile."""
    found = FILE_SYSTEM.status(path, follow_links=False)
    if found and stat.S_ISDIR(found.st_mode):
        overlapped(remove_tree, [path / name for name in FILE_SYSTEM.names(path)])
        remove_if_empty(path)
    else:
        remove_file(path)


def raise_open_file_limit() -> None:
    """A checkpoint has a file for each rank, and reopening them is slow. Child processes inherit the new limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
