"""Which saves a run has had, and which of them a rollback has left behind. File times play no part in that.

A rollback is sure if an iteration that we have seen now holds other weights, or if the tracker has gone back to a new
save. An old save that is touched, or copied back, is one that we have seen.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ckptjobs.batch import clock
from ckptjobs.batch.ledger import SaveRecord
from ckptjobs.batch.manifest import Run, contents, digest
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.save import Save, order

_News = Literal["", "new", "resized", "rewritten"]


@dataclass(frozen=True)
class Rollback:
    """What is known of a run's rollbacks."""

    possible: frozenset[int] = frozenset()
    """The iterations that may have been left behind."""
    sure: Mapping[int, int] = field(default_factory=dict)
    """Those that have been -> the iteration whose new save shows it."""
    tracked: int | None = None
    """The iteration that the tracker names."""

    def allows(self, lower: Iteration, higher: Iteration) -> bool:
        """Whether the model at the lower iteration is the newer one."""
        if lower in self.possible or not isinstance(higher, int):
            return False
        return self.sure.get(higher, higher) <= order(lower) or (lower == self.tracked and order(lower) < higher)

    def replaced(self, converted: Iterable[Iteration]) -> set[int]:
        """Those that were surely left behind, and for which a save from after the rollback has been converted."""
        newest = max((order(at) for at in converted if at not in self.possible), default=-1)
        return {iteration for iteration, shown_by in self.sure.items() if shown_by <= newest}


NO_ROLLBACK = Rollback()


def _looked_at(save: Save, blank: SaveRecord, before: SaveRecord | None) -> tuple[SaveRecord | None, _News]:
    """A save that cannot be read now is looked at another time. Its item reports the error."""
    try:
        if not save.finished or (before and before.fingerprint == save.fingerprint):
            return before, ""
        sample = contents.sample(save)
    except (Refusal, OSError):
        return before, ""
    if before and sample in before.samples:
        return replace(before, fingerprint=save.fingerprint), ""
    now, earlier = clock.now(), before.samples if before else ()
    record = replace(blank, fingerprint=save.fingerprint, samples=(*earlier, sample), seen_at=now)
    record = replace(record, saved_at=min(now, save.saved_at or now))
    if before is None:
        return record, "new"
    if not earlier:  # only its output was known
        return replace(record, left_behind=before.left_behind, shown_by=before.shown_by), ""
    return record, "rewritten" if any(contents.is_rewrite(sample, other) for other in earlier) else "resized"


def _after(record: SaveRecord, news: Mapping[int, _News], has_source: bool, tracked: int | None) -> SaveRecord:
    """The record of a save that was there before, in the light of the lower iterations that have been saved since."""
    if has_source and tracked is not None and record.shown_by is not None:  # the tracker has come back to it
        record = replace(record, shown_by=None)
    is_ahead = tracked is not None and tracked < record.iteration
    for iteration, kind in news.items():
        if iteration >= record.iteration or (kind == "new" and tracked is not None and not is_ahead):
            continue
        record = replace(record, left_behind=True)
        is_shown = (kind == "rewritten" and tracked is None and not has_source) or (kind != "resized" and is_ahead)
        if is_shown and record.shown_by is None:
            record = replace(record, shown_by=iteration)
    return record


def observe(
    run: Run,
    saves: Mapping[Iteration, Save],
    tracked: int | None,
    remembered: Mapping[int, SaveRecord],
    converted: Collection[Iteration],
) -> dict[int, SaveRecord]:
    """The run's records, brought up to date. `converted` are the iterations that have, or have had, an output."""
    place = digest(run.input.pieces)
    before = {at: record for at, record in remembered.items() if record.input == place}
    present = {at: save for at, save in saves.items() if isinstance(at, int)}
    looks = overlapped(lambda at: _looked_at(present[at], SaveRecord(at, place), before.get(at)), present)
    found = before | {record.iteration: record for record, _ in looks if record}
    changed: dict[int, _News] = {record.iteration: kind for record, kind in looks if record and kind}
    first = min(before, default=None)  # a save from before we began to look may be a restored one
    news = {at: kind for at, kind in sorted(changed.items()) if first is not None and at >= first}
    lowest_news = min(news, default=None)
    for at in before.keys() - changed.keys():
        if found[at].shown_by is not None or (lowest_news is not None and lowest_news < at):
            found[at] = _after(found[at], news, at in present and present[at].finished, tracked)
    newest = max(found, default=None)
    for at in (at for at in converted if isinstance(at, int) and at not in found):
        found[at] = SaveRecord(at, place, left_behind=not before and newest is not None and newest < at)
    return found


def rollback_of(records: Mapping[int, SaveRecord], tracked: int | None) -> Rollback:
    possible = (at for at, record in records.items() if record.left_behind or (tracked is not None and tracked < at))
    sure = {at: record.shown_by for at, record in records.items() if record.shown_by is not None}
    return Rollback(frozenset(possible), sure, tracked)
