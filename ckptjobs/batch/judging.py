"""Each item's state, from its source, its output and its record. Items are judged side by side, each on a thread."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ckptjobs import storage
from ckptjobs.batch import clock, contents, provenance
from ckptjobs.batch.items import Item
from ckptjobs.batch.ledger import Record
from ckptjobs.batch.manifest import Variant, digest
from ckptjobs.batch.provenance import Damage, Published, Standing
from ckptjobs.batch.rows import BAD, LIVE, Row, Verdict
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.save import Save, order

_GONE = "the output is gone"
_WENT_WRONG = ("refused", "different", "failed")


@dataclass(frozen=True)
class Case:
    item: Item
    save: Save | None
    record: Record | None
    live: Verdict | None
    wanted: bool
    """The manifest asks for it today, and not only once did."""
    newest: int
    """The run's newest finished iteration."""
    superseded: bool = False


def rows_of(cases: Sequence[Case]) -> list[Row]:
    """The cases of each series are in ascending order, and so are the rows."""
    origin_now = _origins_once()
    rows = overlapped(lambda case: _row_of(case, origin_now), cases)
    last_known = {row.item.series: index for index, row in enumerate(rows) if row and _has_an_old_source(row)}
    for index, row in enumerate(rows):
        if row and _is_pruned_and_rewritten(row) and index > last_known.get(row.item.series, -1):
            # The saves after it are gone, so this is a rollback that wrote the same bytes, and no `touch`.
            forgotten = replace(row.record, contents="", proof="")
            rows[index] = _row_of(replace(cases[index], record=forgotten), origin_now)
    return [row for row in rows if row]


def _is_pruned_and_rewritten(row: Row) -> bool:
    return row.state == "pruned" and row.save is not None and row.record.pruned_source != row.save.fingerprint


def _has_an_old_source(row: Row) -> bool:
    return row.has_source and row.standing.known is not None and not _is_pruned_and_rewritten(row)


def _origins_once() -> Callable[[Variant], str]:
    """`contents.of_folders`, which reads each origin once however many threads ask."""
    found: dict[int, str] = {}
    lock = threading.Lock()

    def origin_now(variant: Variant) -> str:
        with lock:
            if id(variant) not in found:
                found[id(variant)] = contents.of_folders(variant)
            return found[id(variant)]

    return origin_now


def _row_of(case: Case, origin_now: Callable[[Variant], str]) -> Row | None:
    """None if there is no longer anything to say of the item."""
    item, save, known = case.item, case.save, case.wanted or case.record is not None
    record = case.record or Record(*item.key)
    row = Row(item, save, None, Standing(record, None, Damage()), Verdict("waiting"), superseded=case.superseded)
    try:
        if case.superseded:
            verdict = case.live or _superseded(record)
        else:
            published = provenance.read(item)
            if not (known or (published and published.own and published.run == item.run.name)):
                return None
            row = replace(row, published=published, standing=_standing(case, published, record, origin_now))
            verdict = _in_progress(row, case.live) if case.live else _judge(row, case)
        if verdict is None:
            return None
        row = _held_to_max_age(replace(row, verdict=verdict))
    except (Refusal, OSError) as error:
        if not known and exits.is_the_users_to_mend(error):  # the folder is someone else's
            return None
        row = replace(row, verdict=Verdict.of(error))
    return replace(row, skipped=_is_accepted(row))


def _standing(
    case: Case, published: Published | None, record: Record, origin_now: Callable[[Variant], str]
) -> Standing:
    item, save = case.item, case.save
    found = provenance.standing(item, save, published, _after_touching(item, save, record), origin_now)
    if published and published.own and not case.wanted:
        # What `latest` has moved on from keeps its options, and only a save that is known to be new replaces it.
        found = replace(found, other_options=False, saved_again=found.saved_again and bool(published.source.contents))
    if not published or record.made_output or record.open:
        return found
    if record.attempt or record.ending or found.stale:
        return replace(found, record=replace(found.record, had_output=published.own))
    made_at = published.made_at  # the ledger was lost, or the run renamed
    return replace(found, record=replace(found.record, ending="done", began=made_at, ended=made_at))


def acceptance(item: Item, save: Save | None) -> tuple[str, str]:
    """`skipped` and `skipped_like`, for the item as it is now."""
    return _skip_basis(item, save), _likeness(item, save)


def _skip_basis(item: Item, save: Save | None) -> str:
    """A save that was accepted as unfinished is still converted, should it be finished after all."""
    return item.basis(save) + ("" if not save or save.finished else "-unfinished")


def _likeness(item: Item, save: Save | None) -> str:
    outline = contents.sight(save, whole=False).contents if save else ""
    return digest([outline, save and save.finished, item.settings()]) if outline else ""


def _after_touching(item: Item, save: Save | None, record: Record) -> Record:
    """A skip outlasts new file times."""
    if not (save and record.skipped_like) or record.skipped == _skip_basis(item, save):
        return record
    if record.skipped_like != _likeness(item, save):
        return replace(record, skipped_like="")
    basis = item.basis(save) if record.basis == record.skipped else record.basis
    return replace(record, skipped=_skip_basis(item, save), basis=basis)


def _is_accepted(row: Row) -> bool:
    if not (row.record.skipped and row.verdict.is_bad):
        return False
    return not row.save or row.superseded or row.record.skipped == _skip_basis(row.item, row.save)


def _superseded(record: Record) -> Verdict | None:
    """It is shown until another iteration has filled the output, but never tried again."""
    if record.ending not in (*_WENT_WRONG, "after-failed"):
        return None
    return Verdict("refused" if record.ending == "refused" else "failed", record.reason)


def _fault(row: Row) -> str:
    return _GONE if row.is_lost else row.standing.fault


def _in_progress(row: Row, live: Verdict) -> Verdict:
    fault = _fault(row)
    return replace(live, reason="; ".join(filter(None, [live.reason, fault])), alarm=bool(fault))


def _judge(row: Row, case: Case) -> Verdict | None:
    """The state of an item that no job is working on."""
    item, save, record, published, fault = row.item, row.save, row.record, row.published, _fault(row)
    if published and not row.standing.stale:
        if published.attempt == record.attempt and record.owes_after and item.run.after and record.ending != "done":
            return _unfinished(item, record, "the output is published, but `after` has not run")
        return Verdict("done", "" if published.own else f"made by {published.manifest}")
    if record.pruned and not published and not (case.wanted and _pruned_and_saved_again(row)):
        return Verdict("pruned")
    if row.is_lost and _is_the_users_to_clear_away(case):
        return None
    if row.standing.damage.edited:
        return Verdict("refused", f"{fault}. Undo that, move the output away, or accept it with `ckptjobs skip`.")
    if not save:
        return _without_source(row, case.newest)
    if not save.finished:
        reason = "the run's tracker has not reached it" if save.ahead else "the save is unfinished"
        return Verdict("waiting", f"{fault}, and {reason}" if fault else reason, alarm=bool(fault))
    provenance.require_free(item, published)
    if record.ending in _WENT_WRONG and record.basis == item.basis(save):
        return _unfinished(item, record, "")
    return _due(row)


def _due(row: Row) -> Verdict:
    """What has gone wrong fails `status` until it is converted, since a change need not have mended it."""
    record, fault = row.record, _fault(row)
    setback = record.reason if record.ending == "interrupted" else _last_attempt(record)
    reason = "; ".join(filter(None, [fault or row.standing.stale, setback]))
    return Verdict("stale" if row.published else "pending", reason, "now", alarm=bool(fault or setback))


def _last_attempt(record: Record) -> str:
    return f"its last attempt said: {record.reason}" if record.ending in _WENT_WRONG else ""


def _is_the_users_to_clear_away(case: Case) -> bool:
    """With `latest` and no `keep`, the manifest asks for the newest output alone."""
    run = case.item.run
    return run.iterations == "latest" and not run.keep and not case.wanted and order(case.item.iteration) < case.newest


def _without_source(row: Row, newest: int) -> Verdict:
    record = row.record
    if fault := _fault(row):
        return Verdict("missed", f"{fault}, and its source is gone")
    if not record.ending and order(row.item.iteration) >= newest:
        return Verdict("waiting", "this iteration has not been saved yet")
    reasons = ["the source was deleted before it was converted", _last_attempt(record)]
    return Verdict("missed", "; ".join(filter(None, reasons)))


def _pruned_and_saved_again(row: Row) -> bool:
    """Whether a pruned iteration has a new source, as after a rollback."""
    return row.has_source and bool(row.record.pruned_source) and row.standing.known is None


def _unfinished(item: Item, record: Record, otherwise: str) -> Verdict:
    if record.ending == "interrupted":
        return Verdict("pending", otherwise, "now", alarm=True)
    if record.ending == "failed" and record.failures <= item.run.slurm.retries:
        return Verdict("failed", f"{record.reason} (it will be tried again)", "now")
    return Verdict("refused" if record.ending == "refused" else "failed", record.reason, "on --retry")


def _held_to_max_age(row: Row) -> Row:
    limit = row.item.run.max_age
    if not limit or not row.save or row.state in ("done", "pruned", *BAD):
        return row
    since = row.record.began if row.state in LIVE else row.saved_at
    if not since:
        folder = storage.status(row.save.home)
        since = folder.st_mtime if folder else clock.now()
    if (age := clock.now() - since) <= limit:
        return row
    late = f"{row.state} for {clock.span(age)}, which is past `max_age`"
    reason = f"{late}: {row.verdict.reason}" if row.verdict.reason else late
    return replace(row, verdict=replace(row.verdict, reason=reason, alarm=True), stuck=True)
