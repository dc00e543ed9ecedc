"""Mutual exclusion across hosts, with nothing but files: shared file systems may lack `flock`.

A process makes a file of its own in the folder and then looks for others, so of two that come at once at least one
sees the other. A claim made on this host is dead when its process is. One from elsewhere is dead when it has not
been touched for `EXPIRY` seconds, by the file system's clock.
"""

import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from xxhash import xxh64_hexdigest

from ckptjobs.core.errors import Busy

HEARTBEAT = 2.0
EXPIRY = 45.0
_ROUNDS = 5  # two that come at once both step back, so one look proves nothing


def _process_space() -> str:
    """Names the set of processes that share our process ids: this boot of this host, and this container."""
    name = socket.gethostname()
    with suppress(OSError):
        name += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return xxh64_hexdigest(name.encode())


def _birth(pid: str) -> str:
    """When the process began, which tells it from a later one with its id. Empty for a dead one or without /proc."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    return "" if state == b"Z" else rest[18].decode()


def _touched(path: Path) -> float:
    with open(path, "rb") as file:  # opening makes NFS ask the server, where `stat` may not
        return os.fstat(file.fileno()).st_mtime


class Claim:
    """Hold `folder` in a `with` block, or raise `Busy` about `what` after `patience` seconds.

    Claims whose `role` passes each other's `shares_with` may be held at once.
    """

    def __init__(
        self,
        folder: Path,
        what: Path,
        *,
        role: str = "sole",
        shares_with: Callable[[str], bool] = lambda role: False,
        patience: float = 0,
    ) -> None:
        self._folder, self._what, self._shares_with, self._patience = folder, what, shares_with, patience
        self._space, pid = _process_space(), str(os.getpid())
        self._path = folder / "+".join([role, self._space, pid, _birth(pid), uuid.uuid4().hex[:8]])
        self._released = threading.Event()

    def __enter__(self) -> Self:
        deadline = time.monotonic() + self._patience
        first_seen: dict[str, float] = {}
        losses = 0
        try:
            while rivals := self._stake(first_seen):
                self._path.unlink()
                losses += any(rivals)
                if losses >= _ROUNDS and time.monotonic() >= deadline:
                    raise Busy(self._what, "another job is working on this", "Wait for it to end, or stop it.")
                time.sleep(random.uniform(0.01, 0.1) if any(rivals) else random.uniform(0.2, 1))
        except BaseException:
            self._path.unlink(missing_ok=True)
            raise
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._path.unlink(missing_ok=True)

    def require_held(self) -> None:
        """A process that was suspended for long may have been taken for dead."""
        if not self._path.exists():
            raise Busy(self._what, "another job took this over while this one was stalled", "Wait for that job.")

    def _stake(self, first_seen: dict[str, float]) -> list[bool]:
        """Make our file. For each rival that may be alive, say whether it is known to be."""
        while not self._path.exists():
            with suppress(FileNotFoundError):  # the last holder removes the folder as it leaves
                os.makedirs(self._folder, exist_ok=True)
                self._path.touch()
        now, rivals = _touched(self._path), []
        for other in self._folder.iterdir():
            if other == self._path or other.name.count("+") != 4:
                continue
            role, space, pid, birth, _ = other.name.split("+")
            with suppress(FileNotFoundError):
                if space == self._space and birth and other.stat().st_uid == os.getuid():
                    alive = certain = _birth(pid) == birth
                else:
                    touched = _touched(other)
                    alive, certain = now - touched < EXPIRY, first_seen.setdefault(other.name, touched) != touched
                if not alive:
                    other.unlink()
                elif not self._shares_with(role):
                    rivals.append(certain)
        return rivals

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with suppress(OSError):
                os.utime(self._path)
