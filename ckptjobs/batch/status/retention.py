"""Which iterations of one run `keep` discards. keep.py deletes them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ckptjobs.batch.manifest.settings import Keep
from ckptjobs.batch.status.item_status import LIVE, ItemStatus, Verdict


def _behind(ranking: Iterable[int], holders: Collection[int], places: int) -> set[int]:
    """Those that come after the first `places` holders."""
    found = set()
    for iteration in ranking:
        if not places:
            found.add(iteration)
        elif iteration in holders:
            places -= 1
    return found


def _without_a_place(keep: Keep, rows: Mapping[int, ItemStatus], holders: Collection[int]) -> set[int]:
    """The iterations that have no place in `keep` if the `holders` have outputs.

    Those that a rollback may have left behind rank below all others. Where that is not sure, an output stays if
    either this ranking or the one by number has a place for it.
    """
    rollback = next(iter(rows.values())).rollback
    replaced = {at for at in rollback.replaced(holders) if at in rows and not rows[at].has_source}
    highest_first = sorted(rows, reverse=True)
    by_number = sorted(highest_first, key=lambda iteration: iteration in replaced)
    live_first = sorted(highest_first, key=lambda iteration: iteration in rollback.possible)
    found = _behind(by_number, holders, keep.last) & _behind(live_first, holders, keep.last)
    named = {at for at, row in rows.items() if row.wanted and row.item.run.words}
    return {iteration for iteration in found - named if not (keep.every and iteration % keep.every == 0)}


def applied(rows: Sequence[ItemStatus], keep: Keep) -> list[ItemStatus]:
    """One run's rows, with the outputs marked that `keep` discards, and no conversion due that it would delete."""
    series: dict[int | None, dict[int, ItemStatus]] = {}
    for row in rows:
        if isinstance(row.item.iteration, int) and not row.superseded:
            series.setdefault(row.item.variant.target_tp, {})[row.item.iteration] = row
    judged = {}
    for by_iteration in series.values():
        done = {at for at, row in by_iteration.items() if row.state == "done" and row.has_own_output}
        done -= {at for at in done if by_iteration[at].is_outdated}
        coming = {at for at, row in by_iteration.items() if row.state in LIVE or row.due(retry=False) or row.awaits}
        for iteration in _without_a_place(keep, by_iteration, done | coming):
            row = by_iteration[iteration]
            judged[row.item.key] = _soon_displaced(replace(row, displaced=True))
        for iteration in _without_a_place(keep, by_iteration, done):
            row = by_iteration[iteration]
            judged[row.item.key] = _displaced(replace(row, displaced=True))
    return [judged.get(row.item.key, row) for row in rows]


def _awaits_conversion(row: ItemStatus) -> bool:
    if row.state == "missed":  # one that was only seen is no loss, if `keep` has no place for it
        return not (row.published or row.record.ending or row.is_lost or isinstance(row.item.run.iterations, frozenset))
    return row.state == "stale" or ((row.verdict.start == "now" or bool(row.awaits)) and not row.published)


def _is_pinned(row: ItemStatus) -> bool:
    """Until the user deletes the output that `redo` made."""
    return row.record.pinned and (row.record.forced or not row.is_lost)


def _soon_displaced(row: ItemStatus) -> ItemStatus:
    if not _awaits_conversion(row) or _is_pinned(row):
        return row
    reason = "later iterations will fill `keep`, unless one of them fails"
    is_faulty = bool(row.standing.fault) or row.is_lost
    return replace(row, verdict=Verdict("waiting", reason, alarm=is_faulty), stuck=False)


def _noting(row: ItemStatus, words: str) -> ItemStatus:
    return replace(row, verdict=replace(row.verdict, reason="; ".join(filter(None, [row.verdict.reason, words]))))


def _displaced(row: ItemStatus) -> ItemStatus:
    if row.state in LIVE:
        return row
    if _is_pinned(row):
        return _noting(row, "`keep` has no place for it, but leaves what `redo` made for you to delete")
    if row.has_own_output:
        if row.is_sound and row.state != "done" and not row.skipped:
            return _noting(row, "`keep` has no place for it, but leaves it until `after` succeeds or is skipped")
        return replace(row, verdict=replace(row.verdict, start="never"), surplus=True)
    if _awaits_conversion(row) or (row.is_lost and row.state in ("missed", "waiting")):
        return replace(row, verdict=Verdict("pruned", "later iterations fill `keep`"), stuck=False)
    return row


def explained(row: ItemStatus, reader: str | None) -> ItemStatus:
    """The row of an output that `keep` discards, with what will become of it. `reader` is a run that still needs it."""
    if reader:
        return _noting(replace(row, surplus=False), f"`keep` deletes it once the run {reader} is done with it")
    if row.standing.damage.cut_short or row.standing.damage.edited:
        return _noting(row, "`keep` has no place for it, but leaves a changed output for you to delete")
    if row.record.undeletable:
        return _noting(replace(row, verdict=replace(row.verdict, alarm=True)), row.record.undeletable)
    return _noting(row, "the next `run` or `submit` deletes it, for `keep`")
