"""When an item that is merely on its way has been so for too long."""

from dataclasses import replace

from ckptjobs.batch import clock
from ckptjobs.batch.status.item_status import BAD, LIVE, ItemStatus
from ckptjobs.trainers import runs
from ckptjobs.trainers.save import Save

DEFAULT_AGE = 2 * 86_400


def checked(row: ItemStatus, waiting_since: float | None, is_overtaken: bool) -> ItemStatus:
    """The row, with an alarm if it is late. `is_overtaken` says that a later save of the run is finished."""
    if not row.save or row.state in BAD:
        return row
    if row.state in LIVE:
        return _limited(row, row.record.began)
    if row.save.finished:
        return _limited(row, min(filter(None, [row.saved_at, waiting_since]), default=0))
    return _unfinished(row, row.save, is_overtaken)


def _unfinished(row: ItemStatus, save: Save, is_overtaken: bool) -> ItemStatus:
    """After a rollback, saves stay ahead of the tracker. And some trainers leave the folders of saves they delete."""
    if not row.item.run.max_age and (save.ahead or (is_overtaken and not save.is_begun)):
        return row
    written = runs.last_written(save.home)
    quiet = clock.now() - written
    if save.is_begun and not save.ahead and quiet > runs.WRITTEN_WITHIN:
        reason = f"{save.home} is cut short, and nothing has written to it for {clock.span(quiet)}"
        fix = "Restore it, or accept that with `ckptjobs skip`."
        return replace(row, verdict=replace(row.verdict, reason=f"{reason}. {fix}", alarm=True), stuck=True)
    return _limited(row, written)


def _limited(row: ItemStatus, since: float) -> ItemStatus:
    max_age, age = row.item.run.max_age, clock.now() - since
    if not since or age <= (max_age or DEFAULT_AGE):
        return row
    limit = "`max_age`" if max_age else "the two days that are allowed without `max_age`"
    late = f"{row.state} for {clock.span(age)}, which is past {limit}"
    reason = f"{late}: {row.verdict.reason}" if row.verdict.reason else late
    # The first submit of an old backlog is nothing to tell `on_failure` of.
    is_stuck = row.stuck or bool(max_age) or row.state in LIVE
    return replace(row, verdict=replace(row.verdict, reason=reason, alarm=True), stuck=is_stuck)
