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
_HELD = {"REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_FED", "EXPEDITING", *_HELD}
_NEVER_STARTS = re.compile(
    r"held|JobHold|NeverSatisfied|BadConstraints|Invalid(Account|QOS)|NotAllowed|Reservation ?Deleted|MaxMemPerLimit"
    r"|Partition(Time|Node)Limit|PartitionConfig|(QOS|Assoc)(Min|Max\w*Per(Job|Node))|not permitted to use",
    re.IGNORECASE,
)
"""The reasons for waiting that do not pass until somebody acts."""
_OUR_VARIABLES = (
    *("ARRAY_INX", "CLUSTERS", "ERROR", "EXPORT", "IGNORE_PBS", "INPUT", "JOB_NAME", "NO_REQUEUE", "OPEN_MODE"),
    *("OUTPUT", "REQUEUE", "SIGNAL", "TIMELIMIT", "WAIT"),
)
_ONE_SETTING = {
    "mem": ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"),
    "gpus": ("GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"),
}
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

    @property
    def stuck(self) -> bool:
        """Slurm holds it, or will never start it."""
        return self.state in _HELD or (self.waiting and bool(_NEVER_STARTS.search(self.detail)))


@dataclass(frozen=True)
class Site:
    cluster: str
    largest_array: int
    hides_jobs: bool
    """Users see only their own."""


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
    found: dict[str, Job] = {}
    for job, state, detail in rows:
        for task in _tasks(job):
            if state != "REVOKED" or task not in found:  # the record of the sibling that runs it comes first
                found[task] = Job(state.partition(" ")[0], detail.strip("()"))
    return found


def _queue(selector: str) -> dict[str, Job]:
    every_job = ["--all", "--federation", "--array", "--states=all"]
    return _jobs(_call("squeue", "--noheader", *every_job, "--format=%i|%T|%R", selector))


def queue(manifest: Manifest) -> dict[str, Job]:
    """The manifest's jobs by id: those that are alive, and those that ended in the last few minutes."""
    return _queue(f"--name={job_name(manifest)}")


def history(manifest: Manifest, jobs: Collection[str]) -> dict[str, Job]:
    """How these jobs ended, where the site keeps accounts."""
    with suppress(SlurmError):
        asked = ["--allusers", "--federation", f"--name={job_name(manifest)}", f"--jobs={','.join(arrays_of(jobs))}"]
        return _jobs(
            _call("sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State,NodeList", *asked)
        )
    return {}


def arrays_of(jobs: Iterable[str]) -> list[str]:
    """The ids that `sbatch` gave: an array's for each of its tasks, and a plain job's own."""
    return sorted({job.partition("_")[0] for job in jobs}, key=lambda job: (len(job), job))


def users_defaults() -> dict[str, str]:
    """The `SBATCH_*` variables, which sites have users set in their profiles."""
    return {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}


def overruling(options: Iterable[str]) -> set[str]:
    """The variables that would overrule these options of a batch script, or those that every job of ours needs."""
    names = set(_OUR_VARIABLES)
    for option in options:
        names.add(option.upper().replace("-", "_"))
        names.update(_ONE_SETTING.get(re.split("[-_]", option)[0], ()))
    return {f"SBATCH_{name}" for name in names}


def site() -> Site:
    config = _call("scontrol", "show", "config")
    sizes = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)([0-9]+)", config)
    name = re.search(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE)
    private = re.search(r"^PrivateData\s*=.*\bjobs\b", config, re.MULTILINE)
    return Site(name[1] if name else "", max(1, min(map(int, sizes), default=1001)), hides_jobs=bool(private))


def is_being_preempted(job: str) -> bool:
    with suppress(SlurmError):
        return bool(re.search(r"\bPreemptTime=[0-9]", _call("scontrol", "show", "job", job)))
    return False


def release(jobs: Iterable[str]) -> None:
    _call("scontrol", "release", ",".join(jobs))


def cancel(jobs: Iterable[str]) -> None:
    _call("scancel", "--quiet", *jobs)


def requeue(job: str) -> None:
    """Put a running job back in the queue. One that is being cancelled stays cancelled."""
    if _queue(f"--jobs={job}").get(job, Job("")).state == "RUNNING":
        _call("scontrol", "requeue", job)
