"""Which iterations of one run `keep` lets go. keep.py deletes them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf

from ckptjobs.batch.rows import LIVE, Row, Verdict
from ckptjobs.batch.settings import Keep

_CLEARLY_LATER = 1.0  # seconds; some file systems keep no finer times


@dataclass(frozen=True)
class Step:
    iteration: int
    saved_by: float | None
    """When its source was saved, or else when its output was written."""
    has_source: bool
    """Its source is there, and finished."""


def _abandoned(steps: Sequence[Step]) -> set[int]:
    """Iterations that a rollback left behind: an earlier one has been saved since."""
    found, last_save = set(), -inf
    for step in steps:
        if step.saved_by is None:
            continue
        if last_save - step.saved_by >= _CLEARLY_LATER:
            found.add(step.iteration)
        if step.has_source:
            last_save = max(last_save, step.saved_by)
    return found


def _behind(ranking: Iterable[int], holders: Collection[int], places: int) -> set[int]:
    """Those that come after the first `places` holders."""
    found = set()
    for iteration in ranking:
        if not places:
            found.add(iteration)
        elif iteration in holders:
            places -= 1
    return found


def _without_a_place(keep: Keep, steps: Sequence[Step], holders: Collection[int]) -> set[int]:
    """The iterations that have no place in `keep` if the `holders` have outputs. `steps` are in ascending order.

    Abandoned iterations rank below all others. But a copy of a run in another order looks like a rollback too, so one
    that still has its source also keeps the place that its number gives it.
    """
    abandoned = _abandoned(steps)
    highest_first = [step.iteration for step in reversed(steps)]
    live_first = sorted(highest_first, key=lambda iteration: iteration in abandoned)
    with_source = {step.iteration for step in steps if step.has_source}
    kept_by_number = with_source - _behind(highest_first, holders, keep.last)
    found = _behind(live_first, holders, keep.last) - kept_by_number
    return {iteration for iteration in found if not (keep.every and iteration % keep.every == 0)}


def applied(rows: Sequence[Row], keep: Keep) -> list[Row]:
    """One run's rows, with the outputs marked that `keep` lets go, and no conversion due that it would delete."""
    series: dict[int | None, dict[int, Row]] = {}
    for row in rows:
        if isinstance(row.item.iteration, int) and not row.superseded:
            series.setdefault(row.item.variant.target_tp, {})[row.item.iteration] = row
    judged = {}
    for by_iteration in series.values():
        steps = [_step(iteration, row) for iteration, row in by_iteration.items()]
        done = {at for at, row in by_iteration.items() if row.state == "done" and row.has_own_output}
        coming = {at for at, row in by_iteration.items() if row.state in LIVE or row.due(retry=False)}
        for iteration in _without_a_place(keep, steps, done | coming):
            row = by_iteration[iteration]
            judged[row.item.key] = _soon_displaced(replace(row, displaced=True))
        for iteration in _without_a_place(keep, steps, done):
            row = by_iteration[iteration]
            judged[row.item.key] = _displaced(replace(row, displaced=True))
    return [judged.get(row.item.key, row) for row in rows]


def _step(iteration: int, row: Row) -> Step:
    saved_by = row.saved_at if row.save else None
    if saved_by is None and row.published:
        saved_by = row.published.made_at
    return Step(iteration, saved_by, row.has_source)


def _awaits_conversion(row: Row) -> bool:
    return row.state == "stale" or (row.verdict.start == "now" and not row.published)


def _is_pinned(row: Row) -> bool:
    """Until the user deletes the output that `redo` made."""
    return row.record.pinned and (row.record.forced or not row.is_lost)


def _soon_displaced(row: Row) -> Row:
    if not _awaits_conversion(row) or _is_pinned(row):
        return row
    reason = "later iterations will fill `keep`, unless one of them fails"
    is_faulty = bool(row.standing.fault) or row.is_lost
    return replace(row, verdict=Verdict("waiting", reason, alarm=is_faulty), stuck=False)


def _noting(row: Row, words: str) -> Row:
    return replace(row, verdict=replace(row.verdict, reason="; ".join(filter(None, [row.verdict.reason, words]))))


def _displaced(row: Row) -> Row:
    if row.state in LIVE:
        return row
    if _is_pinned(row):
        return _noting(row, "`keep` has no place for it, but leaves what `redo` made for you to delete")
    if row.has_own_output:
        if row.is_sound and row.state != "done" and not row.skipped:
            return _noting(row, "`keep` has no place for it, but leaves it until `after` succeeds or is skipped")
        surplus = replace(row, verdict=replace(row.verdict, start="never"), surplus=True)
        if row.standing.damage.cut_short or row.standing.damage.edited:
            return _noting(surplus, "`keep` has no place for it, but leaves a changed output for you to delete")
        return _noting(surplus, "`keep` deletes it, unless you have added to it or changed it")
    if _awaits_conversion(row) or (row.is_lost and row.state == "missed"):
        return replace(row, verdict=Verdict("pruned", "later iterations fill `keep`"), stuck=False)
    return row
