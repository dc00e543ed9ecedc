"""A round of `run`, `submit` or `redo`: survey, switch links, prune, start what is due, and raise alerts."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack

from ckptjobs.batch import slurm
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.manifest import Manifest
from ckptjobs.batch.manifest.items import Key
from ckptjobs.batch.scheduling import alerts, attempts, keep
from ckptjobs.batch.status import link, notices, report, survey
from ckptjobs.batch.status.item_status import LIVE, ItemStatus
from ckptjobs.batch.status.survey import Survey
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal, log

Choice = Callable[[Survey], list[ItemStatus]]
"""Gives the rows to start, in order."""


def _switch_links(seen: Survey) -> None:
    """A job does this as it ends. Here it is done for one that could not, and for a `link` that is new."""
    behind = {notice.token for notice in seen.notices}
    for series in notices.series_of([row for row in seen.rows if row.item.run.link]):
        row = link.newest(series)
        if row and row.state not in LIVE and notices.link_token(row) in behind:
            try:
                if link.advance(row.item, row.rollback, seen.ledger.manifest.state):
                    print(f"{row.item}: linked as {row.item.link}")
                    seen.notices = [notice for notice in seen.notices if notice.token != notices.link_token(row)]
            except (Refusal, OSError) as error:
                log.warning("%s", error)


def _tended(ledger: Ledger, only: str | None) -> Survey:
    seen = survey.take(ledger, only)
    _switch_links(seen)
    keep.prune(seen)
    return seen


def run_here(manifest: Manifest, only: str | None, choose: Choice) -> Survey:
    """Convert one item after another, and give the survey that follows the last."""
    tried: set[Key] = set()
    last: Key | None = None
    while True:
        with ExitStack() as waiting, Ledger.locked(manifest) as ledger:
            seen = _tended(ledger, only)
            for row in (row for row in seen.rows if row.item.key == last):
                print(f"{row.item}: {row.state}", flush=True)
            due = next((row for row in seen.in_turn(choose(seen), on_slurm=False) if row.item.key not in tried), None)
            if not due:
                news = alerts.collect(seen)
                break
            from ckptjobs.batch.scheduling import local

            last = due.item.key
            tried.add(last)
            log.info("%s: converting to %s", due.item, due.item.output)
            waiting.enter_context(local.converting(ledger, due))
    if not tried:
        print("nothing to convert")
    alerts.send(manifest, news)
    return seen


def exit_status(states: Collection[str]) -> int:
    """That of `run`."""
    if "failed" in states:
        return exits.FAILED
    return exits.REFUSED if "refused" in states else exits.DONE


def _send(seen: Survey, due: list[ItemStatus]) -> int:
    if not due and not any(record.open and record.lane for record in seen.ledger.records.values()):
        return exits.DONE
    slurm.require_slurm()
    from ckptjobs.batch.scheduling import submission

    submission.recover(seen.ledger)
    stuck = {row.item.key for row in seen.rows if row.stuck and row.state == "queued"}
    return submission.send(seen.ledger, due, stuck) if due else exits.DONE


def submit(manifest: Manifest, only: str | None, choose: Choice) -> tuple[Survey, list[ItemStatus], int]:
    """Gives the survey, the rows that were due, and an exit status. Alerts go out even if Slurm cannot be reached."""
    failure: Refusal | OSError | None = None
    with Ledger.locked(manifest) as ledger:
        seen = _tended(ledger, only)
        due = seen.in_turn(choose(seen), on_slurm=True)
        due += seen.followers(due)
        try:
            status = _send(seen, due)
        except (Refusal, slurm.SlurmError) as error:
            status, failure = exits.FAILED, error
            unsent = [row for row in due if not ledger.records.get(row.item.key, row.record).open]
            attempts.turn_away(ledger, unsent, str(error).replace("\n", " "))
        if status:
            seen = survey.take(ledger, only)
        news = alerts.collect(seen)
    alerts.send(manifest, news)
    if failure:
        raise failure
    return seen, due, status


def _await(manifest: Manifest, jobs: Collection[str], on_hold: Collection[str]) -> None:
    """Until one of the jobs has ended, or is stuck. We ask often at first, and then spare the scheduler."""
    began = time.monotonic()
    while True:
        time.sleep(min(30, 0.5 + (time.monotonic() - began) / 20))
        try:
            queue = slurm.queue(manifest)
        except slurm.SlurmError as error:
            log.warning("%s; still waiting", error)
            continue
        if not all(job in queue and queue[job].alive for job in jobs):
            return
        if any(queue[job].stuck for job in jobs if job not in on_hold):
            return


def _jobs_to_wait_for(seen: Survey) -> list[str]:
    """None once all that are left are stuck, or depend on others while one is stuck."""
    moving, is_any_stuck = [], any(row.stuck and row.state == "queued" for row in seen.rows)
    for row in seen.rows:
        record = seen.ledger.records.get(row.item.key)
        is_blocked = is_any_stuck and row.state == "queued" and (row.stuck or "Dependency" in row.verdict.reason)
        if record and record.open and record.lane and not is_blocked:
            moving.append(record.jobs[-1])
    return moving


def wait(manifest: Manifest, only: str | None, due: Sequence[ItemStatus]) -> int:
    """Follow the jobs to their end. Send those of the `due` that did not fit, and those that died with retries left."""
    before = {row.item.key: row.record.attempt for row in due}

    def choose(seen: Survey) -> list[ItemStatus]:
        unsent = {row.item.key for row in seen.rows if before.get(row.item.key) == row.record.attempt}
        return [row for row in seen.due(retry=False) if row.state == "failed" or row.item.key in unsent]

    while True:
        seen, _, status = submit(manifest, only, choose)
        if not (jobs := _jobs_to_wait_for(seen)):
            break
        records = seen.ledger.records.values()
        on_hold = {job for record in records if record.open and record.on_hold for job in record.jobs}
        _await(manifest, jobs, on_hold)
    seen = survey.take(Ledger(manifest), only)
    print(report.status(seen))
    cancelled = any(row.state == "pending" and row.record.ending == "interrupted" for row in seen.rows)
    return status or (exits.FAILED if seen.troubles or cancelled else exits.DONE)
