"""Asking Slurm about a manifest's jobs, and telling it what to do with them.

submitit learns a job's state from `sacct` alone, which many sites lack. `squeue` is always there, so it decides
whether a job is alive, and accounting only adds how a forgotten job ended.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from ckptjobs.batch.manifest import Manifest, digest
from ckptjobs.core.errors import Refusal

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"TIMEOUT", "REVOKED"}
_FILTERS = ("SQUEUE_", "SACCT_", "SCANCEL_")  # a user's defaults would hide jobs from us


class SlurmError(OSError):
    """A Slurm command failed."""


@dataclass(frozen=True)
class Job:
    state: str
    detail: str = ""
    """Why it waits, or where it runs."""

    @property
    def alive(self) -> bool:
        return self.state not in _ENDED

    @property
    def waiting(self) -> bool:
        return self.state == "PENDING" or "REQUEUE" in self.state


def require_slurm() -> None:
    if missing := [name for name in ("sbatch", "srun", "squeue", "scontrol") if not shutil.which(name)]:
        fix = "Add Slurm's folder to PATH, in the crontab too. `ckptjobs run` converts on this machine instead."
        raise Refusal(missing[0], "this Slurm command is not on PATH", fix)


def _call(*words: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    try:
        done = subprocess.run(words, env=environment, capture_output=True, text=True, errors="replace", timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{words[0]} did not answer ({error})") from None
    if done.returncode:
        raise SlurmError(f"{words[0]} failed ({' '.join(done.stderr.split())})")
    return done.stdout


def job_name(manifest: Manifest) -> str:
    """All jobs of a manifest have this name, and no other job has."""
    stem = re.sub(r"[^A-Za-z0-9_.-]", "_", manifest.path.stem)[:30]
    return f"ckptjobs-{stem}-{digest(str(manifest.path))[:8]}"


def _jobs(listing: str) -> dict[str, Job]:
    rows = (line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2)
    return {job: Job(state.partition(" ")[0], detail.strip("()")) for job, state, detail in rows}


def _queue(selector: str) -> dict[str, Job]:
    return _jobs(_call("squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%R", selector))


def queue(manifest: Manifest) -> dict[str, Job]:
    """The manifest's jobs by id: those that are alive, and those that ended in the last few minutes."""
    return _queue(f"--name={job_name(manifest)}")


def history(manifest: Manifest, jobs: Collection[str]) -> dict[str, Job]:
    """How these jobs ended, where the site keeps accounts."""
    with suppress(SlurmError):
        asked = ["--allusers", f"--name={job_name(manifest)}", f"--jobs={','.join(arrays_of(jobs))}"]
        return _jobs(
            _call("sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State,NodeList", *asked)
        )
    return {}


def arrays_of(jobs: Iterable[str]) -> list[str]:
    """The ids that `sbatch` gave: an array's for each of its tasks, and a plain job's own."""
    return sorted({job.partition("_")[0] for job in jobs}, key=lambda job: (len(job), job))


def largest_array() -> int:
    sizes = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)([0-9]+)", _call("scontrol", "show", "config"))
    return max(1, min(map(int, sizes), default=1001))


def release(jobs: Iterable[str]) -> None:
    _call("scontrol", "release", ",".join(jobs))


def cancel(jobs: Iterable[str]) -> None:
    _call("scancel", "--quiet", *jobs)


def requeue(job: str) -> None:
    """Put a running job back in the queue. One that is being cancelled stays cancelled."""
    if _queue(f"--jobs={job}").get(job, Job("")).state == "RUNNING":
        _call("scontrol", "requeue", job)
