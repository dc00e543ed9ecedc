"""Sending items to Slurm as job arrays, each item once.

A job is submitted on hold, then written to the ledger, then released. Wherever `submit` is killed, the next one
finds a held job that the ledger lacks, and cancels it, or one that the ledger has, and releases it.
"""

import contextlib
import io
import math
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string  # submitit has no public way to show a script

from ckptjobs import storage
from ckptjobs.batch import slurm
from ckptjobs.batch.ledger import Ledger, Record
from ckptjobs.batch.manifest import Manifest, digest
from ckptjobs.batch.manifest.items import Key
from ckptjobs.batch.manifest.settings import Slurm
from ckptjobs.batch.scheduling import attempts
from ckptjobs.batch.status.item_status import ItemStatus
from ckptjobs.batch.task import Task, container
from ckptjobs.batch.task.hooks import outside_any_job
from ckptjobs.core import exits, interpreter
from ckptjobs.core.errors import log
from ckptjobs.core.yaml_tree import has_control
from ckptjobs.trainers.save import order

_MOST_TIMEOUTS = 10
_PYTHON = f"exec {shlex.join(interpreter.PYTHON)}"  # Slurm warns the batch script's process of the time limit
_PASSING = ("unable to contact", "timed out", "temporarily")
_SUBMIT_LIMIT = re.compile(r"(Max|Grp)Submit|^Batch job submission failed: .*job submit limit")
"""Where sbatch names the limit that was broken, it does so first. Its next line is the same for all limits."""


@dataclass(frozen=True)
class Group:
    """The items of one array, or the one item that an array shares."""

    settings: Slurm
    rows: Sequence[ItemStatus]
    comes_last: bool = False
    """Its items wait for the earlier iterations of their runs, so that the newest is the last that `after` gets."""

    @property
    def lane(self) -> str:
        return digest(self.settings.model_dump())

    @property
    def spread(self) -> bool:
        return self.settings.tasks > 1 and not attempts.only_after_is_left(self.rows[0])


def _groups(rows: Sequence[ItemStatus], largest: int, comes_last: bool = False) -> Iterator[Group]:
    lanes: dict[str, list[ItemStatus]] = {}
    for row in rows:
        lanes.setdefault(row.item.run.slurm.model_dump_json(), []).append(row)
    for lane in lanes.values():
        settings = lane[0].item.run.slurm
        size = 1 if settings.tasks > 1 else largest
        yield from (Group(settings, lane[first : first + size], comes_last) for first in range(0, len(lane), size))


def _earlier_jobs(ledger: Ledger, row: ItemStatus) -> list[str]:
    """The Slurm jobs that are to publish earlier iterations of the row's series."""
    return [
        record.jobs[-1]
        for record in ledger.records.values()
        if record.open and record.lane
        if (record.run, record.target_tp) == row.item.series and order(record.iteration) < order(row.item.iteration)
    ]


def _awaited_jobs(ledger: Ledger, row: ItemStatus) -> list[str]:
    """The Slurm job that is to write the row's source, if there is one."""
    record = ledger.records.get(row.awaits) if row.awaits else None
    return [record.jobs[-1]] if record and record.open and record.lane else []


def _rounds(rows: Sequence[ItemStatus]) -> list[list[ItemStatus]]:
    """Each run comes in a later round than the one whose outputs it waits for."""
    reads = {row.item.run.name: row.awaits[0] for row in rows if row.awaits}
    found: dict[int, list[ItemStatus]] = {}
    for row in rows:
        name, depth = row.item.run.name, 0
        while name in reads:
            name, depth = reads[name], depth + 1
        found.setdefault(depth, []).append(row)
    return [found[depth] for depth in sorted(found)]


def _groups_in_order(ledger: Ledger, rows: Sequence[ItemStatus], largest: int) -> list[Group]:
    with_after: dict[tuple[str, int | None], list[ItemStatus]] = {}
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
    home = str(manifest.path.parent)
    is_plain = not has_control(home) and "\\" not in home  # an #SBATCH line has no way to write these
    extra: dict[str, object] = {"requeue": True, "chdir": home if is_plain else manifest.state}
    for key, value in settings.extra.items():
        extra[key] = {"true": True, "false": None}.get(value.lower(), value) if value else None
    extra |= {"hold": True, "signal": f"B:USR2@{min(90, max(settings.seconds, 60) // 4)}"}
    if extra.get("no-requeue"):
        del extra["requeue"]
    return {
        "job_name": slurm.job_name(manifest),
        "partition": settings.partition,
        "account": settings.account,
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


def _require_plain_state(manifest: Manifest) -> None:
    attempts.require_plain_state(manifest, ("%", "\\", "\n", "\r"))


def scripts(manifest: Manifest, rows: Sequence[ItemStatus]) -> list[str]:
    """The batch script for each set of Slurm settings among the rows."""
    logs, found = manifest.state / "logs" / "BATCH", {}
    for group in _groups(rows, len(rows)):
        _require_plain_state(manifest)
        count = group.settings.tasks if group.spread else len(group.rows)
        command = f"{_PYTHON} -u -m submitit.core._submit {shlex.quote(str(logs))}"
        parameters = _parameters(manifest, group.settings, ())
        found[group.lane] = _make_sbatch_string(command, logs, map_count=count if count > 1 else None, **parameters)
    return list(found.values())


def _sbatch(manifest: Manifest, logs: Path, settings: Slurm, tasks: Sequence[Task], after: Sequence[str]) -> list[str]:
    executor = SlurmExecutor(logs, max_num_timeout=_MOST_TIMEOUTS, python=_PYTHON)
    parameters = _parameters(manifest, settings, after)
    executor.update_parameters(**parameters)
    given = [name for name, value in parameters.items() if value is not None] + list(settings.extra)
    quietly = contextlib.redirect_stderr(io.StringIO())  # submitit prints what it also raises
    with outside_any_job(hidden=slurm.overruling(given)), quietly:
        return [job.job_id for job in executor.submit_array(tasks)]


def _send(ledger: Ledger, group: Group, batch: str, ahead: Sequence[str], site: slurm.Site) -> list[Record]:
    """Submit the group on hold. `ahead` are the jobs that use up its `max_parallel`."""
    manifest, settings, logs = ledger.manifest, group.settings, ledger.logs(batch)
    ahead = slurm.arrays_of(ahead)[-1:] if settings.max_parallel else []  # the newest waits for the others
    ahead = [*ahead, *(job for row in group.rows for job in _awaited_jobs(ledger, row))]
    earlier = [job for row in group.rows for job in _earlier_jobs(ledger, row)] if group.comes_last else []
    records = [attempts.begin(row, batch, group.lane) for row in group.rows]
    defaults = tuple(slurm.users_defaults().items())
    tasks = [
        Task(row.item, record, logs, rollback=row.rollback, sbatch_defaults=defaults)
        for row, record in zip(group.rows, records, strict=True)
    ]
    on_hold = (settings.extra.get("hold") or "").lower() == "true"
    records = [
        replace(one, held=not on_hold, on_hold=on_hold, user=os.getuid(), cluster=site.cluster) for one in records
    ]
    if not group.spread:
        jobs = _sbatch(manifest, logs, settings, tasks, [*ahead, *earlier])
        return [replace(record, jobs=(job,)) for record, job in zip(records, jobs, strict=True)]
    shares, jobs = [replace(tasks[0], share=share) for share in range(settings.tasks)], []
    for first in range(0, len(shares), site.largest_array):
        after = [*ahead, *jobs] if settings.max_parallel else ahead
        jobs += _sbatch(manifest, logs, settings, shares[first : first + site.largest_array], after)
    jobs += _sbatch(manifest, logs, settings, tasks, [*jobs, *earlier])
    return [replace(records[0], jobs=tuple(jobs))]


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


def _start(ledger: Ledger, group: Group, site: slurm.Site, stuck: Collection[Key]) -> str:
    """Gives what sbatch said if it did not take the jobs, or else nothing."""
    in_lane = [record for record in ledger.records.values() if record.open and record.lane == group.lane]
    batch = attempts.new_batch()
    try:
        records = _send(ledger, group, batch, [one.jobs[-1] for one in in_lane if one.key not in stuck], site)
    except (FailedJobError, FailedSubmissionError) as error:
        recover(ledger)
        with contextlib.suppress(OSError):
            storage.remove_tree(ledger.logs(batch))
        return " ".join(str(error).replace("sbatch: error:", "").split()) or "it gave no reason"
    ledger.put(*records)
    _release(ledger, records, slurm.arrays_of(job for record in records if record.held for job in record.jobs))
    for row, record in zip(group.rows, records, strict=True):
        print(f"{row.item}: submitted as job {record.jobs[-1]}")
    return ""


def _start_what_fits(
    ledger: Ledger, group: Group, site: slurm.Site, stuck: Collection[Key]
) -> tuple[list[ItemStatus], str]:
    """Gives the rows that were not taken, and why. Slurm rejects a whole array that exceeds the submit limit."""
    left, size, said = list(group.rows), len(group.rows), ""
    while left and size:
        if said := _start(ledger, replace(group, rows=left[:size]), site, stuck):
            size = min(size, len(left)) // 2 if _SUBMIT_LIMIT.search(said) else 0
        else:
            left = left[size:]
    return left, said


def _turn_away(ledger: Ledger, rows: Sequence[ItemStatus], said: str) -> int:
    """Gives an exit status. It is no fault that the manifest's own jobs fill the submit limit."""
    is_full = bool(_SUBMIT_LIMIT.search(said))
    if is_full and any(record.open and record.lane for record in ledger.records.values()):
        print(f"{len(rows)} more must wait for the next submit, because Slurm's submit limit is reached")
        return exits.DONE
    reason = f"sbatch did not take the job: {said}"
    attempts.turn_away(ledger, rows, reason)
    passing = is_full or any(words in said.lower() for words in _PASSING)
    fix = "The next submit tries again." if passing else "Fix the manifest's `slurm` settings."
    log.error("%s", rows[0].item.run.refuse(reason, fix))
    return exits.FAILED if passing else exits.REFUSED


def send(ledger: Ledger, rows: Sequence[ItemStatus], stuck: Collection[Key]) -> int:
    """Submit the rows, and give an exit status. Slurm settings that are rejected do not stop the others.

    `stuck` are the items whose jobs will not start, and so use up nobody's `max_parallel`.
    """
    _require_plain_state(ledger.manifest)
    if box := rows[0].item.run.container:
        container.require_image(box)
    site = slurm.site()
    rejected: dict[str, tuple[list[ItemStatus], str]] = {}
    for in_round in _rounds(rows):
        ready = [row for row in in_round if not row.awaits or _awaited_jobs(ledger, row)]
        for group in _groups_in_order(ledger, ready, site.largest_array):
            if group.lane in rejected:
                rejected[group.lane][0].extend(group.rows)
                continue
            left, said = _start_what_fits(ledger, group, site, stuck)
            if left:
                rejected[group.lane] = left, said
    return max((_turn_away(ledger, left, said) for left, said in rejected.values()), default=exits.DONE)
