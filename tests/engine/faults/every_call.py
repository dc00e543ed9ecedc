"""Fails each file-system call of a command in turn: `python -m tests.engine.faults.every_call SCENE_JSON`.

All commands run in this one process, which never imports torch, so that a fault costs little.
test_every_call.py sets the scenes.
"""

import contextlib
import errno
import hashlib
import io
import json
import os
import re
import shutil
import sys
import threading
import uuid
from collections import Counter
from pathlib import Path
from unittest import mock

from ckptjobs import storage
from ckptjobs.batch import worker
from ckptjobs.batch.scheduling import local
from ckptjobs.batch.task import launch
from ckptjobs.cli import main
from ckptjobs.storage import claim

CHANGES = ("mkdir", "rename", "replace", "rmdir", "unlink")
OTHERS = ("stat", "lstat", "fstat", "statvfs", "listdir", "scandir", "readlink", "open", "preadv", "pwrite", "fsync")
_RANDOM = re.compile(r"[0-9]{8}-[0-9]{6}-\w+|(\+\w+){4}|[0-9a-f]{8,}")  # in the names of batches, claims and drafts
_readlink = os.readlink


class Calls:
    """Notes each call on a path under `root` as (name, path, how many such came before), and fails the `victim`.

    It fails `once`; or `for good`, with every later call of that name on that path; or `though done`, as on NFS.
    """

    def __init__(self, root, victim=None, how=None):
        self.root, self.victim, self.how = str(root), victim, how
        self.seen, self.fired = [], False
        self._counts, self._lock = Counter(), threading.Lock()

    def through(self, name, target, call):
        path = _readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.path.abspath(target)
        if path.startswith(self.root) and self._fails(name, _RANDOM.sub("*", path.removeprefix(self.root))):
            number = errno.EIO
            if self.how == "though done":
                call()
                number = errno.EEXIST if name == "mkdir" else errno.ENOENT
            raise OSError(number, os.strerror(number), path)
        return call()

    def _fails(self, name, path):
        with self._lock:
            self.seen.append([name, path, self._counts[name, path]])
            self._counts[name, path] += 1
            if self.seen[-1] == self.victim:
                self.fired = True
                return True
            return self.fired and self.how == "for good" and [name, path] == self.victim[:2]

    @contextlib.contextmanager
    def installed(self):
        def wrapped(name, call):
            return lambda target, *args, **more: self.through(name, target, lambda: call(target, *args, **more))

        calls = self

        class File(io.FileIO):
            def readinto(self, buffer):
                return calls.through("read", self.name, lambda: io.FileIO.readinto(self, buffer))

            def readall(self):
                return calls.through("read", self.name, super().readall)

            def write(self, data):
                return calls.through("write", self.name, lambda: io.FileIO.write(self, data))

        def opened(path, mode="r", buffering=-1, encoding=None, errors=None, newline=None):
            raw = self.through("open", path, lambda: File(path, mode.replace("t", "")))
            if not buffering:
                return raw
            file = io.BufferedReader(raw) if "r" in mode else io.BufferedWriter(raw)
            return file if "b" in mode else io.TextIOWrapper(file, encoding, errors, newline)

        functions = {name: wrapped(name, getattr(os, name)) for name in (*CHANGES, *OTHERS)}
        with mock.patch.multiple(os, **functions), mock.patch("io.open", opened), mock.patch("builtins.open", opened):
            yield


class InlineExecutor:
    """Runs the task in this process, where its calls can be counted. It stands for submitit's executor and its job."""

    job_id = "1"

    def __init__(self, logs, python):
        self._logs = logs

    def update_parameters(self, **parameters):
        pass

    def submit(self, task):
        storage.make_folder(self._logs)
        with contextlib.suppress(SystemExit, OSError):  # these end a task's process, and not its parent
            task()
        return self

    def done(self):
        return True

    def cancel(self):
        pass


def inline_worker(self):
    return worker.judged(lambda: worker._convert(self._order().text()))[1:]


def command(words):
    birth = uuid.uuid4().hex  # so that the claims of earlier commands are those of a dead process
    claim._birth = lambda pid: birth
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as err:
        return main(words), err.getvalue()


def contents(folder):
    """Each file's digest, or None if there is no such folder. Receipts differ, so one need only be there."""
    if not folder.exists():
        return None
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: "" if name == "ckptjobs.json" else hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in files.items()
    }


def state(root, folders):
    """What each folder holds. An output that waits in its work folder to be put back counts as in its place."""
    found = {}
    for name in folders:
        path = root / name
        work = path.with_name(f".{path.name}.ckptjobs")
        found[name] = contents(path) or contents(work / "old") or contents(work / "replaced")
    return found


def leftovers(folder):
    """All that a later run could go by, apart from random names."""
    texts = {path: path.read_text("latin-1") if path.is_file() else "" for path in folder.rglob("*")}
    return frozenset(_RANDOM.sub("*", str(path)) + _RANDOM.sub("*", text) for path, text in texts.items())


def sweep(root, words, status, allowed, finished):
    """`allowed` are the states that a fault may leave. `status` and `finished` are those of a run without one."""
    root = Path(root)
    template = shutil.copytree(root / "outputs", root.with_name("template"))

    def reset():
        shutil.rmtree(root / "outputs")
        shutil.copytree(template, root / "outputs")

    clean, mended = Calls(root), set()
    with clean.installed():
        command(words)
    faults = [(call, how) for call in clean.seen for how in ("once", "for good")]
    faults += [(call, "though done") for call in clean.seen if call[0] in CHANGES]
    for victim, how in faults:
        reset()
        calls = Calls(root, victim, how)
        with calls.installed():
            ended, said = command(words)
        about = f"{victim} failing {how}: {ended}, {said}"
        assert calls.fired, about
        assert state(root, finished) in allowed, about
        if how == "though done":
            assert ended == status, about
        left = leftovers(root / "outputs")
        if left in mended:  # many faults leave the same files, and one rerun answers for all of those
            continue
        mended.add(left)
        assert command(words)[0] == status, about
        assert {name: contents(root / name) for name in finished} == finished, about
        assert not list((root / "outputs").glob("*.kept-*")), about
    return {"calls": len(clean.seen), "faults": len(faults), "kinds": sorted({call[0] for call in clean.seen})}


if __name__ == "__main__":
    storage.local.PAUSES = (0,)
    local.LocalExecutor, launch.Launch.run = InlineExecutor, inline_worker
    os.fsync = lambda descriptor: None  # it is still counted and failed, but no disk need be waited for
    print(json.dumps(sweep(**json.loads(sys.argv[1]))))
