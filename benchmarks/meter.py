"""Timing a command beside `cp`: flushing included, rounds interleaved, best round counted."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

# A child's peak includes that of the process that forked it, so a bare interpreter does the forking.
_BARE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def timed(command: list[str], root: Path) -> tuple[float, float]:
    """Seconds and peak MiB of a command that runs in `root` and may write `out` there."""
    shutil.rmtree(root / "out", ignore_errors=True)
    os.sync()
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _BARE, *map(str, command)], cwd=root, capture_output=True, text=True
    )
    os.sync()
    seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return seconds, int(done.stdout) / 1024


def evict(folder: Path) -> None:
    """Take a folder's files out of the page cache."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def race_the_larger(name: str, command: list[str], root: Path, rounds: int = 3) -> tuple[float, float]:
    """Beside a copy of the input, or of the output if that is larger."""
    timed(command, root)
    if size_of(root / "out") < 1.01 * size_of(root / "in"):
        return race(name, command, root, rounds)
    shutil.copytree(root / "out", root / "larger")  # which leaves it in the page cache, as the input is
    try:
        return race(name, command, root, rounds, copied="larger")
    finally:
        shutil.rmtree(root / "larger")


def race(
    name: str, command: list[str], root: Path, rounds: int = 3, cold: bool = False, copied: str = "in"
) -> tuple[float, float]:
    """Print and give the ratio of the command's time to that of copying the folder `copied`, and its peak MiB."""

    def turn(contestant: list[str]) -> tuple[float, float]:
        if cold:
            evict(root / "in")
        return timed(contestant, root)

    cp = ["cp", "-r", "--reflink=never", copied, "out"]
    copies, runs = [], []
    for _ in range(rounds):  # twice each: a virtual machine's host may take idle memory, and the first gets it back
        copies += turn(cp), turn(cp)
        runs += turn(command), turn(command)
    copy, ours, peak = min(copies)[0], min(runs)[0], max(mib for _, mib in runs)
    print(f"{name:40} {ours:6.2f} s   cp {copy:6.2f} s   {ours / copy:5.2f} x cp   {peak:5.0f} MiB", flush=True)
    return ours / copy, peak
