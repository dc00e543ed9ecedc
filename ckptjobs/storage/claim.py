"""Mutual exclusion across hosts, with nothing but files: shared file systems may lack `flock`, and buckets do.

A process makes a file of its own in the folder and then looks for others, so of two that come at once at least one
sees the other. A claim made on this host is dead when its process is. One from elsewhere is dead when we have watched
it stay untouched for `EXPIRY` seconds. Its file's time is never taken for its age, because hosts' clocks differ.
"""

import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from typing_extensions import Self
from xxhash import xxh64_hexdigest

from ckptjobs import storage
from ckptjobs.core.errors import Busy, Refusal
from ckptjobs.storage.location import Location, Url
from ckptjobs.storage.store import Status

HEARTBEAT = 2.0
EXPIRY = 45.0
_ROUNDS = 5  # two that come at once both step back, so one look proves nothing
_TRIES_TO_CREATE = 50


class _Holder(NamedTuple):
    """A claim's file name is these, joined by `+`."""

    role: str
    process_space: str
    pid: str
    birth: str
    token: str


class _Life(Enum):
    ALIVE = auto()
    DEAD = auto()
    UNKNOWN = auto()


def _process_space(folder: Location) -> str:
    """Names the set of processes that share our process ids: this boot of this host, and this container."""
    name = socket.gethostname()
    if isinstance(folder, Url):  # an object has no owner, and /proc may hide other users' processes
        name += str(os.getuid())
    with suppress(OSError):
        name += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return xxh64_hexdigest(name.encode())


def _birth(pid: str) -> str:
    """When the process began, which tells it from a later one with its id. Empty for a dead one or without /proc."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, ValueError):
        return ""
    return "" if state == b"Z" else rest[18].decode()


def _holders(folder: Location) -> dict[Location, _Holder]:
    split = {name: name.split("+") for name in storage.names(folder)}
    return {folder / name: _Holder(*parts) for name, parts in split.items() if len(parts) == len(_Holder._fields)}


class _Watch:
    """Tells live claims from dead ones, over several looks."""

    def __init__(self, folder: Location) -> None:
        self._process_space = _process_space(folder)
        self._first_seen: dict[Location, tuple[int, float]] = {}
        """Claim -> its file's time when we first saw it, and our own clock then."""

    def is_local(self, holder: _Holder, file: Status) -> bool:
        return holder.process_space == self._process_space and bool(holder.birth) and file.st_uid == os.getuid()

    def judge(self, path: Location, holder: _Holder, file: Status) -> _Life:
        if self.is_local(holder, file):
            return _Life.ALIVE if _birth(holder.pid) == holder.birth else _Life.DEAD
        now = time.monotonic()
        touched, since = self._first_seen.setdefault(path, (file.st_mtime_ns, now))
        if file.st_mtime_ns != touched:
            self._first_seen[path] = file.st_mtime_ns, now
            return _Life.ALIVE
        return _Life.DEAD if now - since >= EXPIRY else _Life.UNKNOWN


def live_roles(folder: Path) -> set[str]:
    """The roles that live processes hold. A claim from elsewhere is believed while it looks fresh, and else watched."""
    watch, alive = _Watch(folder), set()
    may_clear = os.access(folder, os.W_OK)  # or every call would watch the same dead claim again
    undecided = _holders(folder)
    while undecided:
        for path, holder in list(undecided.items()):
            file = storage.fresh_status(path)
            if file is None:
                life = _Life.DEAD
            elif not watch.is_local(holder, file) and (abs(time.time() - file.st_mtime) < EXPIRY or not may_clear):
                life = _Life.ALIVE
            else:
                life = watch.judge(path, holder, file)
            if life is _Life.ALIVE:
                alive.add(holder.role)
            if life is _Life.DEAD and may_clear:
                storage.remove_file(path)
            if life is not _Life.UNKNOWN:
                del undecided[path]
        if undecided:
            time.sleep(HEARTBEAT / 4)
    return alive


class Claim:
    """Hold `folder` in a `with` block, or raise `Busy` about `what` after `patience` seconds.

    Claims whose `role` passes each other's `shares_with` may be held at once.
    """

    def __init__(
        self,
        folder: Location,
        what: Location,
        *,
        role: str = "sole",
        shares_with: Callable[[str], bool] = lambda role: False,
        patience: float = 0,
    ) -> None:
        self._folder, self._what, self._shares_with, self._patience = folder, what, shares_with, patience
        self.role, pid = role, str(os.getpid())
        self._path = folder / "+".join(_Holder(role, _process_space(folder), pid, _birth(pid), uuid.uuid4().hex[:8]))
        self._released = threading.Event()

    def __enter__(self) -> Self:
        try:
            self._win()
        except BaseException:
            with suppress(OSError, Refusal):
                storage.remove_file(self._path)
            raise
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()  # a bucket could carry out a late touch after the deletion
        storage.remove_file(self._path)

    def require_held(self) -> None:
        """A process that was suspended for long may have been taken for dead."""
        if storage.fresh_status(self._path) is None:
            raise Busy(self._what, "another job took this over while this one was stalled", "Wait for that job.")

    def _win(self) -> None:
        deadline = time.monotonic() + self._patience
        watch, losses = _Watch(self._folder), 0
        while True:
            self._create()
            rivals = self._rivals(watch)
            if not rivals:
                return
            storage.remove_file(self._path)
            if _Life.ALIVE in rivals:
                losses += 1
                if losses >= _ROUNDS and time.monotonic() >= deadline:
                    raise Busy(self._what, "another job is working on this", "Wait for it to end, or stop it.")
                time.sleep(random.uniform(0.01, 0.1))
            else:
                time.sleep(random.uniform(0.2, 1))

    def _create(self) -> None:
        path = self._path
        if isinstance(path, Url):
            return storage.bucket_of(path).put(path, b"")

        def create() -> None:
            storage.make_folder(path.parent)
            storage.retried(lambda: os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)))

        for _ in range(_TRIES_TO_CREATE):
            with suppress(FileNotFoundError):  # the last holder removes the folder as it leaves
                return create()
            time.sleep(0.1)
        return create()

    def _rivals(self, watch: _Watch) -> list[_Life]:
        """The claims in our way that are not dead. Dead ones are removed."""
        rivals: list[_Life] = []
        for path, holder in _holders(self._folder).items():
            file = None if path == self._path else storage.fresh_status(path)
            if file is None:
                continue
            life = watch.judge(path, holder, file)
            if life is _Life.DEAD:
                storage.remove_file(path)
            elif not self._shares_with(holder.role):
                rivals.append(life)
        return rivals

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with suppress(OSError, Refusal):
                if isinstance(self._path, Url):
                    storage.bucket_of(self._path).touch(self._path)
                else:
                    os.utime(self._path)
