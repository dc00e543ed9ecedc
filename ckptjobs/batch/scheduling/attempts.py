"""The first steps of an attempt, which `run` and `submit` share."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import replace

from ckptjobs.batch import clock
from ckptjobs.batch.ledger import BATCH_TIME, TASK_FORMAT, Ledger, Note, Record
from ckptjobs.batch.manifest import Manifest
from ckptjobs.batch.status.item_status import ItemStatus
from ckptjobs.core.errors import Refusal

_LASTING = ("contents", "saved_at", "proof", "same_options", "forced", "pinned")


def new_batch() -> str:
    """A name for a folder of logs. Names sort by time."""
    return f"{time.strftime(BATCH_TIME)}-{uuid.uuid4().hex[:6]}"


def only_after_is_left(row: ItemStatus) -> bool:
    published = row.published
    return bool(published and published.attempt == row.record.attempt and not (row.standing.stale or row.awaits))


def begin(row: ItemStatus, batch: str, lane: str) -> Record:
    """The record of a new attempt. Failures are counted on while the item is the same and has retries left."""
    item, old, basis = row.item, row.record, row.item.basis(row.save)
    goes_on = only_after_is_left(row)
    counted = row.verdict.start == "now" and old.ending != "done" and (goes_on or old.basis == basis)
    lasting = Record(*item.key, **{name: getattr(old, name) for name in _LASTING})
    return replace(
        lasting,
        attempt=old.attempt if goes_on else uuid.uuid4().hex[:16],
        basis=basis,
        batch=batch,
        lane=lane,
        owes_after=bool(item.run.after),
        failures=old.failures if counted else 0,
        began=clock.now(),
        output=item.spelt_output,
        had_output=old.made_output,
        task_format=TASK_FORMAT,
    )


def turn_away(ledger: Ledger, rows: Iterable[ItemStatus], reason: str) -> None:
    """Note that these could not be submitted. They stay due, and fail `status` meanwhile."""
    for row in (row for row in rows if not row.awaits):
        record = begin(row, "", "")
        ledger.close(record, Note("interrupted", reason, record.failures))


def require_plain_state(manifest: Manifest, signs: tuple[str, ...]) -> None:
    """submitit and Slurm both read a log's path as a pattern."""
    if wrong := next((sign for sign in signs if sign in str(manifest.state)), None):
        fix = "Set `state_dir` to a path without it, or rename the manifest if the sign is in its name."
        raise Refusal(manifest.state, f"the folder for job logs cannot have {wrong!r} in its path", fix)
