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

from ckptjobs.core import engine
from tests.helpers import cli, process_context

WRITES = {"write", "fsync", "create", "os.mkdir", "os.rename"}
READS = {"preadv", "open"}


@dataclass(frozen=True)
class Fault:
    kind: str = "none"
    at: int = 0
    victim: Path | None = None
    after: tuple[str, str] | None = None
    """Count from this event on."""


def _tamper(kind, path):
    if kind == "delete":
        path.unlink()
    elif kind == "truncate":
        os.truncate(path, path.stat().st_size // 2)
    else:
        with open(path, "r+b") as file:
            file.write(bytes(byte ^ 0x55 for byte in path.read_bytes()))


def _child(words, root, fault, report, start):
    events, lock, counted = [], threading.RLock(), 0
    counts = {"full": WRITES, "unreadable": READS}.get(fault.kind)

    def event(name, path=""):
        nonlocal counted
        with lock:
            events.append((name, path))
            if (counts and name not in counts) or (fault.after and fault.after not in events):
                return
            counted += 1
            # A disk stays full, though a rename needs no room.
            if fault.kind == "full" and (counted == fault.at or (counted > fault.at and name != "os.rename")):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path or None)
            if counted != fault.at:
                return
            if fault.kind == "unreadable":
                raise OSError(errno.EIO, os.strerror(errno.EIO), path or None)
            if fault.kind in ("SIGKILL", "SIGTERM", "SIGINT"):
                os.kill(os.getpid(), getattr(signal, fault.kind))
            elif fault.victim:
                _tamper(fault.kind, fault.victim)

    def audit(name, args):
        if name in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            path = str(args[0])
            if path.startswith(str(root)) or (name in ("os.remove", "os.rmdir") and not path.startswith("/")):
                event("create" if name == "open" and args[2] & os.O_CREAT else name, path)

    def counting(call):
        return lambda *args: event(call.__name__) or call(*args)

    os.write, os.preadv, os.fsync = map(counting, (os.write, os.preadv, os.fsync))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    engine.BLOCK = 4096  # tiny files, and yet many blocks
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
        self.result, self.events, self.seconds = None, [], 0

    def wait(self, kill_after=None):
        try:
            self._pipe.recv()
            if kill_after is not None:
                time.sleep(kill_after)
                self._process.kill()
            assert self._pipe.poll(300), "the job hangs"
            self.result, self.events, self.seconds = self._pipe.recv()
        except EOFError:
            pass
        finally:
            self._process.join(5)
            self._process.kill()
            self._process.join()
        assert self.result or self._process.exitcode == -signal.SIGKILL, "the job crashed"
        return self
