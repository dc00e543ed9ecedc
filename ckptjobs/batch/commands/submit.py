"""Send a manifest's pending and stale items to Slurm, and delete what `keep` lets go."""

import os
import time
from collections.abc import Collection

from ckptjobs.batch import keep, manifest, report, slurm, survey
from ckptjobs.batch.commands.shared import Starting
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.manifest import Manifest
from ckptjobs.batch.rows import Row
from ckptjobs.batch.survey import Survey
from ckptjobs.core import exits, storage
from ckptjobs.core.errors import in_units, log


class Options(Starting):
    dry_run: bool = False
    """Show the items, their sizes and the batch script, and change nothing."""
    wait: bool = False
    """Return when the jobs have ended, with the exit status of `status`."""


def _size(row: Row) -> str:
    return in_units(storage.size_under(row.save.folder) if row.save else 0)


def _show(seen: Survey, due: list[Row]) -> None:
    from ckptjobs.batch import submission

    here = os.getcwd()
    lines = [[row.item, row.state, _size(row), report.shortened(row.item.output, here)] for row in due]
    print(report.table([["item", "state", "source size", "output"], *lines]) if due else "nothing to submit")
    for row in seen.rows:
        if row.surplus:
            print(f"{row.item}: `keep` would delete {row.item.output}")
    for script in submission.scripts(seen.ledger.manifest, due):
        print(f"\n{script}")


def _send(seen: Survey, due: list[Row]) -> int:
    if not due and not any(record.open and record.lane for record in seen.ledger.records.values()):
        return exits.DONE
    slurm.require_slurm()
    from ckptjobs.batch import submission

    submission.recover(seen.ledger)
    return submission.send(seen.ledger, due) if due else exits.DONE


def _await(loaded: Manifest, jobs: Collection[str]) -> None:
    """Until one of the jobs has ended. We ask often at first, and then spare the scheduler."""
    began = time.monotonic()
    while True:
        time.sleep(min(30, 0.5 + (time.monotonic() - began) / 20))
        try:
            queue = slurm.queue(loaded)
        except slurm.SlurmError as error:
            log.warning("%s; still waiting", error)
        else:
            if not all(job in queue and queue[job].alive for job in jobs):
                return


def _wait(loaded: Manifest, only: str | None) -> int:
    """Follow the jobs to their end, and send again those that died with retries left."""
    while True:
        with Ledger.locked(loaded) as ledger:
            seen = survey.take(ledger, only)
            keep.prune(seen)
            status = _send(seen, [row for row in seen.due(retry=False) if row.state == "failed"])
            records = [ledger.records.get(row.item.key) for row in seen.rows]
        if not (jobs := [record.jobs[-1] for record in records if record and record.open and record.lane]):
            break
        _await(loaded, jobs)
    seen = survey.take(Ledger(loaded), only)
    print(report.status(seen))
    cancelled = any(row.state == "pending" and row.record.ending == "interrupted" for row in seen.rows)
    return status or (exits.FAILED if seen.troubles or cancelled else exits.DONE)


def main(options: Options) -> int:
    loaded = manifest.load(options.manifest)
    if options.dry_run:
        seen = survey.take(Ledger(loaded), options.only)
        _show(seen, seen.due(options.retry))
        report.complain(seen)
        return exits.DONE
    with Ledger.locked(loaded) as ledger:
        seen = survey.take(ledger, options.only)
        keep.prune(seen)
        due = seen.due(options.retry)
        status = _send(seen, due)
    if not due:
        print("nothing to submit")
    if options.wait:
        return max(status, _wait(loaded, options.only))
    if seen.troubles and not due:
        log.warning("some items are %s: see `ckptjobs status`", " or ".join(sorted(seen.troubles)))
    return status
