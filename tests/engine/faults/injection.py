"""Running a command in a child process in which a chosen call to the file system goes wrong.

Every call that opens, reads, writes, flushes, renames or removes is an event. The events of a clean run are counted,
and a fault is aimed at one of them by its number.
"""

import errno
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ckptjobs import storage
from ckptjobs.engine import copier
from tests.helpers import cli, process_context

WRITES = {"pwrite", "fsync", "create", "os.mkdir", "os.rename"}
READS = {"preadv", "open"}


@dataclass(frozen=True)
class Fault:
    kind: str = "none"
    at: int = 0
    victim: Path | None = None
    after: tuple[str, str] | None = None
    """Count from this event on."""
    only: tuple[str, ...] = ()
    """Count only events of these names."""


def _tamper(kind, path):
    if kind == "delete":
        path.unlink()
    elif kind == "truncate":
        os.truncate(path, path.stat().st_size // 2)
    else:
        with open(path, "r+b") as file:
            file.write(bytes(byte ^ 0x55 for byte in path.read_bytes()))


def _strike(fault, name, path, first):
    if fault.kind == "full" and (first or name != "os.rename"):  # a disk stays full, though a rename needs no room
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path or None)
    if fault.kind == "unreadable" or (fault.kind == "hiccup" and first):
        raise OSError(errno.EIO, os.strerror(errno.EIO), path or None)
    if first and fault.kind in ("SIGKILL", "SIGTERM", "SIGINT", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault.kind))
    if first and fault.victim:
        _tamper(fault.kind, fault.victim)


def _child(words, root, fault, report, start):
    events, lock, counted = [], threading.RLock(), 0
    counts = fault.only or {"full": WRITES, "unreadable": READS, "hiccup": {"preadv"}}.get(fault.kind)

    def event(name, path=""):
        nonlocal counted
        with lock:
            events.append((name, path))
            if (counts and name not in counts) or (fault.after and fault.after not in events):
                return
            counted += 1
            if counted == fault.at:
                report.send("fired")
            if 0 < fault.at <= counted:
                _strike(fault, name, path, first=counted == fault.at)

    def audit(name, args):
        if name in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            path = str(args[0])
            if path.startswith(str(root)) or (name in ("os.remove", "os.rmdir") and not path.startswith("/")):
                event("create" if name == "open" and args[2] & os.O_CREAT else name, path)

    def counting(call):
        return lambda *args: event(call.__name__) or call(*args)

    os.pwrite, os.preadv, os.fsync = map(counting, (os.pwrite, os.preadv, os.fsync))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    copier.BLOCK = 4096  # tiny files, and yet many blocks
    storage.local.PAUSES = (0, 0)
    sys.addaudithook(audit)
    if start:
        start.wait(60)
    report.send("ready")
    began = time.monotonic()
    result = cli(*words)
    fault = Fault()
    report.send((result, list(events), time.monotonic() - began))
    os._exit(0)


class Run:
    """A command in a process of its own. `result` stays None if it was killed."""

    def __init__(self, words, root, fault=None, start=None):
        context = process_context()
        self._pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_child, args=(words, root, fault or Fault(), theirs, start))
        self._process.start()
        theirs.close()
        self.result, self.events, self.seconds, self.fired = None, [], 0, False

    def _receive(self):
        assert self._pipe.poll(300), "the job hangs"
        return self._pipe.recv()

    def wait(self, kill_after=None):
        self._receive()
        if kill_after is not None:
            time.sleep(kill_after)
            self._process.kill()
        return self._finish()

    def wait_until_stopped(self):
        assert (self._receive(), self._receive()) == ("ready", "fired")
        state = Path(f"/proc/{self._process.pid}/stat")
        while state.read_text().rpartition(")")[2].split()[0] != "T":
            time.sleep(0.01)
        return self

    def resume(self):
        os.kill(self._process.pid, signal.SIGCONT)
        self._finish()

    def _finish(self):
        try:
            message = self._receive()
            if message == "fired":
                self.fired = True
                message = self._receive()
            self.result, self.events, self.seconds = message
        except EOFError:
            pass
        finally:
            self._process.join(5)
            self._process.kill()
            self._process.join()
        assert self.result or self._process.exitcode == -signal.SIGKILL, "the job crashed"
        return self
