"""Sending items to Slurm as job arrays, each item once.

A job is submitted on hold, then written to the ledger, then released. Wherever `submit` is killed, the next one
finds a held job that the ledger lacks, and cancels it, or one that the ledger has, and releases it.
"""

import contextlib
import io
import math
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string  # submitit has no public way to show a script

from ckptjobs.batch import attempts, container, slurm
from ckptjobs.batch.hooks import outside_any_job
from ckptjobs.batch.ledger import Ledger, Record
from ckptjobs.batch.manifest import Manifest, digest
from ckptjobs.batch.rows import Row
from ckptjobs.batch.settings import Slurm
from ckptjobs.batch.task import Task
from ckptjobs.core import exits, interpreter
from ckptjobs.core.errors import log
from ckptjobs.trainers.save import order

_MOST_TIMEOUTS = 10
_PYTHON = f"exec {shlex.join(interpreter.PYTHON)}"  # Slurm warns the batch script's process of the time limit
_PASSING = ("unable to contact", "timed out", "temporarily", "limit")


@dataclass(frozen=True)
class Group:
    """The items of one array, or the one item that an array shares."""

    settings: Slurm
    rows: Sequence[Row]
    comes_last: bool = False
    """Its items wait for the earlier iterations of their runs, so that the newest is the last that `after` gets."""

    @property
    def lane(self) -> str:
        return digest(self.settings.model_dump())

    @property
    def spread(self) -> bool:
        return self.settings.tasks > 1 and not attempts.only_after_is_left(self.rows[0])


def _groups(rows: Sequence[Row], largest: int, comes_last: bool = False) -> Iterator[Group]:
    lanes: dict[str, list[Row]] = {}
    for row in rows:
        lanes.setdefault(row.item.run.slurm.model_dump_json(), []).append(row)
    for lane in lanes.values():
        settings = lane[0].item.run.slurm
        size = 1 if settings.tasks > 1 else largest
        yield from (Group(settings, lane[first : first + size], comes_last) for first in range(0, len(lane), size))


def _earlier_jobs(ledger: Ledger, row: Row) -> list[str]:
    """The Slurm jobs that are to publish earlier iterations of the row's series."""
    return [
        record.jobs[-1]
        for record in ledger.records.values()
        if record.open and record.lane
        if (record.run, record.target_tp) == row.item.series and order(record.iteration) < order(row.item.iteration)
    ]


def _groups_in_order(ledger: Ledger, rows: Sequence[Row], largest: int) -> list[Group]:
    with_after: dict[tuple[str, int | None], list[Row]] = {}
    for row in rows:
        if row.item.run.after:
            with_after.setdefault(row.item.series, []).append(row)
    last = {}
    for series in with_after.values():
        newest = max(series, key=lambda row: order(row.item.iteration))
        if len(series) > 1 or _earlier_jobs(ledger, newest):
            last[newest.item.key] = newest
    others = [row for row in rows if row.item.key not in last]
    return [*_groups(others, largest), *_groups(list(last.values()), largest, comes_last=True)]


def _parameters(manifest: Manifest, settings: Slurm, after: Sequence[str]) -> dict[str, Any]:
    """submitit's parameters for a job that starts when the jobs in `after` have ended, well or not."""
    usual = slurm.users_defaults()
    extra: dict[str, object] = {"requeue": True, "chdir": manifest.path.parent, "qos": usual.get("qos")}
    for key, value in settings.extra.items():
        extra[key] = {"true": True, "false": None}.get(value.lower(), value) if value else None
    extra |= {"hold": True, "signal": f"B:USR2@{min(90, max(settings.seconds, 60) // 4)}"}
    if extra.get("no-requeue"):
        del extra["requeue"]
    return {
        "job_name": slurm.job_name(manifest),
        "partition": settings.partition or usual.get("partition"),
        "account": settings.account or usual.get("account"),
        "time": math.ceil(settings.seconds / 60),
        "mem": settings.mem,
        "nodes": settings.nodes,
        "ntasks_per_node": settings.tasks_per_node,
        "cpus_per_task": settings.cpus,
        "gpus_per_node": settings.gpus or None,
        "array_parallelism": settings.max_parallel or sys.maxsize,
        "dependency": f"afterany:{':'.join(slurm.arrays_of(after))}" if after else None,
        "wckey": None,
        "stderr_to_stdout": True,
        "use_srun": False,
        "setup": ["trap '' USR2  # until Python listens for it"],
        "additional_parameters": {key.replace("-", "_"): value for key, value in extra.items() if value is not None},
    }


def scripts(manifest: Manifest, rows: Sequence[Row]) -> list[str]:
    """The batch script for each set of Slurm settings among the rows."""
    logs, found = manifest.state / "logs" / "BATCH", {}
    for group in _groups(rows, len(rows)):
        count = group.settings.tasks if group.spread else len(group.rows)
        command = f"{_PYTHON} -u -m submitit.core._submit {shlex.quote(str(logs))}"
        parameters = _parameters(manifest, group.settings, ())
        found[group.lane] = _make_sbatch_string(command, logs, map_count=count if count > 1 else None, **parameters)
    return list(found.values())


def _sbatch(manifest: Manifest, logs: Path, settings: Slurm, tasks: Sequence[Task], after: Sequence[str]) -> list[str]:
    executor = SlurmExecutor(logs, max_num_timeout=_MOST_TIMEOUTS, python=_PYTHON)
    executor.update_parameters(**_parameters(manifest, settings, after))
    with outside_any_job(), contextlib.redirect_stderr(io.StringIO()):  # submitit prints what it also raises
        return [job.job_id for job in executor.submit_array(tasks)]


def _send(ledger: Ledger, group: Group, ahead: Sequence[str], largest: int) -> list[Record]:
    """Submit the group on hold. `ahead` are the jobs that use up its `max_parallel`."""
    manifest, settings, batch = ledger.manifest, group.settings, attempts.new_batch()
    logs = ledger.logs(batch)
    ahead = slurm.arrays_of(ahead)[-1:] if settings.max_parallel else ()  # the newest waits for the others
    earlier = [job for row in group.rows for job in _earlier_jobs(ledger, row)] if group.comes_last else []
    records = [attempts.begin(row, batch, group.lane) for row in group.rows]
    tasks = [Task(row.item, record, logs) for row, record in zip(group.rows, records, strict=True)]
    held = (settings.extra.get("hold") or "").lower() != "true"  # the user's own hold is theirs to lift
    if not group.spread:
        jobs = _sbatch(manifest, logs, settings, tasks, [*ahead, *earlier])
        return [replace(record, jobs=(job,), held=held) for record, job in zip(records, jobs, strict=True)]
    shares, jobs = [replace(tasks[0], share=share) for share in range(settings.tasks)], []
    for first in range(0, len(shares), largest):
        after = [*ahead, *jobs] if settings.max_parallel else ()
        jobs += _sbatch(manifest, logs, settings, shares[first : first + largest], after)
    jobs += _sbatch(manifest, logs, settings, tasks, [*jobs, *earlier])
    return [replace(records[0], jobs=tuple(jobs), held=held)]


def _release(ledger: Ledger, records: Sequence[Record], jobs: Sequence[str]) -> None:
    ledger.save()
    if jobs:
        slurm.release(jobs)
    ledger.put(*(replace(record, held=False) for record in records))
    ledger.save()


def recover(ledger: Ledger) -> None:
    """Finish or undo what a killed `submit` left."""
    queue = slurm.queue(ledger.manifest)
    held = {job for job, view in queue.items() if view.waiting and view.detail == "JobHeldUser"}
    known = set(slurm.arrays_of(job for record in ledger.records.values() if record.lane for job in record.jobs))
    if orphans := [job for job in slurm.arrays_of(held) if job not in known]:
        slurm.cancel(orphans)
    records = [record for record in ledger.records.values() if record.held]
    _release(ledger, records, [job for record in records for job in record.jobs if job in held])


def _start(ledger: Ledger, group: Group, largest: int) -> None:
    ahead = [record.jobs[-1] for record in ledger.records.values() if record.open and record.lane == group.lane]
    records = _send(ledger, group, ahead, largest)
    ledger.put(*records)
    _release(ledger, records, slurm.arrays_of(job for record in records if record.held for job in record.jobs))
    for row, record in zip(group.rows, records, strict=True):
        print(f"{row.item}: submitted as job {record.jobs[-1]}")


def _report_rejection(group: Group, reason: str) -> int:
    passing = any(words in reason.lower() for words in _PASSING)
    fix = "The next submit tries again." if passing else "Mend the manifest's `slurm` settings."
    log.error("%s", group.rows[0].item.run.refuse(reason, fix))
    return exits.FAILED if passing else exits.REFUSED


def send(ledger: Ledger, rows: Sequence[Row]) -> int:
    """Submit the rows, and give an exit status. Slurm settings that are rejected do not stop the others."""
    attempts.require_plain_state(ledger.manifest, ("%", "\\", "\n"))
    if box := rows[0].item.run.container:
        container.require_image(box)
    largest, status = slurm.largest_array(), exits.DONE
    rejected: dict[str, str] = {}
    for group in _groups_in_order(ledger, rows, largest):
        if group.lane not in rejected:
            try:
                _start(ledger, group, largest)
            except (FailedJobError, FailedSubmissionError) as error:
                said = " ".join(str(error).replace("sbatch: error:", "").split())
                rejected[group.lane] = f"sbatch did not take the job: {said}"
                status = max(status, _report_rejection(group, rejected[group.lane]))
                recover(ledger)
        if group.lane in rejected:
            attempts.turn_away(ledger, group.rows, rejected[group.lane])
    return status
