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
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "EXPEDITING", "SPECIAL_EXIT", "RESV_DEL_HOLD"}
_FILTERS = ("SQUEUE_", "SACCT_", "SCANCEL_", "SLURM_CLUSTERS")  # a user's defaults would hide jobs from us
_WHOLE_RANGES = {"SLURM_BITSTR_LEN": "0"}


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
        return self.state in _WAITING


def require_slurm() -> None:
    if missing := [name for name in ("sbatch", "srun", "squeue", "scontrol") if not shutil.which(name)]:
        fix = "Add Slurm's folder to PATH, in the crontab too. `ckptjobs run` converts on this machine instead."
        raise Refusal(missing[0], "this Slurm command is not on PATH", fix)


def _call(*words: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    environment |= _WHOLE_RANGES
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


def _tasks(job: str) -> list[str]:
    """`sacct` has one row, such as `12_[0-3,7%2]`, for the tasks of an array that ended before they began."""
    array, bracket, ranges = job.partition("_[")
    if not bracket:
        return [job]
    tasks = []
    for first, last, step in re.findall(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", ranges.partition("%")[0]):
        tasks += [f"{array}_{task}" for task in range(int(first), int(last or first) + 1, int(step or 1))]
    return tasks


def _jobs(listing: str) -> dict[str, Job]:
    rows = (line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2)
    return {
        task: Job(state.partition(" ")[0], detail.strip("()")) for job, state, detail in rows for task in _tasks(job)
    }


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


def users_defaults() -> dict[str, str]:
    """Options that sites have users set in their profiles. Left there, they would overrule a manifest's."""
    values = {option: os.environ.get(f"SBATCH_{option.upper()}") for option in ("account", "partition", "qos")}
    return {option: value for option, value in values.items() if value}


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
