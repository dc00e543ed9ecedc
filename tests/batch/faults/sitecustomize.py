"""Faults for the processes that a manifest starts. Tests put this folder on PYTHONPATH, and Python imports it.

GATE         a folder. A worker that has finished one unit writes its pid there, and waits while `closed` exists.
DISK_FULL    a file that holds a count. While it is above zero, a worker takes one off and meets a full disk.
KILL_SUBMIT  `submit` is killed at this step after its first sbatch. Its steps are listed in the file STEPS.
KILL_TASK    a task is killed as it begins its first note: after publishing, and before `after`.
"""

import errno
import os
import signal
import sys
import time
from pathlib import Path


def _at_gate(gate):
    finished = []

    def hook(event, args):
        if event == "open" and "/done/" in str(args[0]) and args[1] == "w":
            finished.append(args[0])
        elif event == "os.rename" and finished and "/partial/" in str(args[0]):
            (gate / f"{os.getpid()}.pid").write_text(os.environ.get("SLURM_ARRAY_TASK_ID", ""))
            deadline = time.monotonic() + 300
            while (gate / "closed").exists() and time.monotonic() < deadline:
                time.sleep(0.05)

    return hook


def _disk_full(counter):
    def hook(event, args):
        if event == "os.rename" and "/partial/" in str(args[0]):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(args[0]))

    if not (left := int(counter.read_text())):
        return lambda event, args: None
    counter.write_text(str(left - 1))
    return hook


def _kill_submit(at, listing):
    steps = []

    def hook(event, args):
        if event in ("open", "os.rename", "os.symlink", "os.remove", "subprocess.Popen"):
            step = f"{event} {args[1] if event == 'os.rename' else args[0]}"
            if steps or step == "subprocess.Popen sbatch":
                os.write(listing, f"{step}\n".encode())
                if len(steps) == at:
                    os.kill(os.getpid(), signal.SIGKILL)
                steps.append(step)

    return hook


def _kill_task(event, args):
    if event == "open" and "/logs/" in str(args[0]) and args[1] == "w":
        os.kill(os.getpid(), signal.SIGKILL)


if "submitit.core._submit" in sys.orig_argv and "KILL_TASK" in os.environ:
    sys.addaudithook(_kill_task)
elif "ckptjobs.batch.worker" in sys.orig_argv:
    if "GATE" in os.environ:
        sys.addaudithook(_at_gate(Path(os.environ["GATE"])))
    if "DISK_FULL" in os.environ:
        sys.addaudithook(_disk_full(Path(os.environ["DISK_FULL"])))
elif "submit" in sys.orig_argv and "KILL_SUBMIT" in os.environ:
    steps_file = os.open(os.environ["STEPS"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    sys.addaudithook(_kill_submit(int(os.environ["KILL_SUBMIT"]), steps_file))
