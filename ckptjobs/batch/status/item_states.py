"""Each item's state, from its source, its output and its record. Items are judged side by side, each on a thread."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ckptjobs.batch.ledger import Record, SaveRecord, provenance
from ckptjobs.batch.ledger.provenance import Damage, Freshness, Published
from ckptjobs.batch.ledger.rollbacks import Rollback
from ckptjobs.batch.manifest import Variant, contents, digest
from ckptjobs.batch.manifest.items import Item, Key, name_of
from ckptjobs.batch.status import overdue
from ckptjobs.batch.status.item_status import ItemStatus, Verdict
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers import runs, trainer_state
from ckptjobs.trainers.save import Save, order

_WAITING = Verdict("waiting")
_GONE = "the output is gone"
_WENT_WRONG = ("refused", "different", "failed")


@dataclass(frozen=True)
class ItemFacts:
    item: Item
    save: Save | None
    record: Record | None
    live: Verdict | None
    wanted: bool
    """The manifest asks for it today, and not only once did."""
    newest: int
    """The run's newest finished iteration."""
    superseded: bool
    rollback: Rollback
    seen: SaveRecord | None
    """Its save, if that has ever been seen finished."""
    was_seen: bool
    """That was while it was wanted, and it is not known to have been converted."""
    waiting_since: float | None
    """When the oldest of the saves that it stands for was finished."""
    is_chained: bool
    awaits: Key | None
    """The item of another run that is about to write its source."""


def rows_of(cases: Sequence[ItemFacts]) -> list[ItemStatus]:
    """The cases of each series are in ascending order, and so are the rows."""
    origin_now = _origins_once()
    rows = overlapped(lambda case: _row_of(case, origin_now), cases)
    last_known = {row.item.series: index for index, row in enumerate(rows) if row and _has_an_old_source(row)}
    rolled_back = {row.item.series for row in rows if row and row.published and row.is_maybe_left_behind}
    for index, row in enumerate(rows):
        if not (row and row.item.series in rolled_back and _is_pruned_and_rewritten(row)):
            continue
        if index > last_known.get(row.item.series, -1):  # the run was rolled back, and wrote the same bytes again
            forgotten = replace(row.record, contents="", proof="")
            rows[index] = _row_of(replace(cases[index], record=forgotten), origin_now)
    return [row for row in rows if row]


def _is_pruned_and_rewritten(row: ItemStatus) -> bool:
    return row.state == "pruned" and row.save is not None and row.record.pruned_source != row.save.fingerprint


def _has_an_old_source(row: ItemStatus) -> bool:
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


def _row_of(case: ItemFacts, origin_now: Callable[[Variant], str]) -> ItemStatus | None:
    """None if there is no longer anything to say of the item."""
    item, save, known = case.item, case.save, case.wanted or case.was_seen or case.record is not None
    record = case.record or Record(*item.key)
    if not save and case.seen and 0 < record.skipped_at < case.seen.seen_at:  # it was an earlier save that was accepted
        record = replace(record, skipped="", skipped_like="")
    row = ItemStatus(
        item,
        save,
        None,
        Freshness(record, None, Damage()),
        _WAITING,
        superseded=case.superseded,
        wanted=case.wanted,
        rollback=case.rollback,
    )
    try:
        if case.superseded:
            verdict = case.live or _superseded(record)
        else:
            published = provenance.read(item)
            if not (known or (published and published.own and published.run == item.run.name)):
                return None
            row = replace(row, published=published, standing=_standing(case, published, record, origin_now))
            row = replace(row, is_outdated=bool(published and _has_lost_a_later_save(case, published)))
            verdict = _in_progress(row, case.live) if case.live else _judge(row, case)
        if verdict is None:
            return None
        row = replace(row, verdict=verdict, stuck=bool(case.live and case.live.alarm))
        if case.awaits and verdict.state == "waiting":
            row = replace(row, awaits=case.awaits)
        elif verdict.state not in ("done", "pruned"):
            row = overdue.checked(row, case.waiting_since, is_overtaken=order(item.iteration) < case.newest)
    except (Refusal, OSError) as error:
        if not known and exits.is_user_error(error):  # the folder is someone else's
            return None
        row = replace(row, verdict=Verdict.of(error))
    return replace(row, skipped=True) if is_accepted(row) else row


def _standing(
    case: ItemFacts, published: Published | None, record: Record, origin_now: Callable[[Variant], str]
) -> Freshness:
    item, save = case.item, case.save
    found = provenance.standing(item, save, published, _after_touching(item, save, record), origin_now)
    if published and published.own and not case.wanted:
        # What `latest` has moved on from keeps its options, and only a save that is known to be new replaces it.
        found = replace(found, other_options=False, saved_again=found.saved_again and bool(published.source.contents))
    if published and found.other_iteration is None and case.was_seen and _has_lost_a_later_save(case, published):
        found = replace(found, saved_again=True)
    if not published or record.made_output or record.open:
        return found
    if record.attempt or record.ending or found.stale:
        return replace(found, record=replace(found.record, had_output=published.own))
    made_at = published.made_at  # the ledger was lost, or the run renamed
    return replace(found, record=replace(found.record, ending="done", began=made_at, ended=made_at))


def _has_lost_a_later_save(case: ItemFacts, published: Published) -> bool:
    """The iteration was saved again after its output was made, and that save is gone."""
    seen = case.seen
    if seen is None or len(seen.samples) < 2 or (case.save and case.save.has_weights):
        return False
    return seen.seen_at > published.made_at and seen.fingerprint != published.source.fingerprint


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


def is_accepted(row: ItemStatus) -> bool:
    if not (row.record.skipped and row.verdict.is_bad):
        return False
    return not row.save or row.superseded or row.record.skipped == _skip_basis(row.item, row.save)


def _superseded(record: Record) -> Verdict | None:
    """It is shown until another iteration has filled the output, but never tried again."""
    if record.ending not in (*_WENT_WRONG, "after-failed"):
        return None
    return Verdict("refused" if record.ending == "refused" else "failed", record.reason)


def _fault(row: ItemStatus) -> str:
    return _GONE if row.is_lost else row.standing.fault


def _in_progress(row: ItemStatus, live: Verdict) -> Verdict:
    fault = _fault(row)
    return replace(live, reason="; ".join(filter(None, [live.reason, fault])), alarm=live.alarm or bool(fault))


def _judge(row: ItemStatus, case: ItemFacts) -> Verdict | None:
    """The state of an item that no job is working on."""
    item, save, record, published, fault = row.item, row.save, row.record, row.published, _fault(row)
    if published and not row.standing.stale:
        if published.attempt == record.attempt and record.owes_after and item.run.after and record.ending != "done":
            return _unfinished(item, record, "the output is published, but `after` has not run")
        if case.awaits and published.own:
            return Verdict("waiting", f"for {name_of(case.awaits)}")
        return Verdict("done", "" if published.own else f"made by {published.manifest}")
    if record.pruned and not published and not (case.wanted and _pruned_and_saved_again(row)):
        return Verdict("pruned")
    if row.is_lost and _is_the_users_to_clear_away(case):
        return None
    if row.standing.damage.edited:
        return Verdict("refused", f"{fault}. Undo that, move the output away, or accept it with `ckptjobs skip`.")
    if case.awaits:
        provenance.require_free(item, published)
        return Verdict("waiting", "; ".join(filter(None, [f"for {name_of(case.awaits)}", fault])), alarm=bool(fault))
    if not save:
        return _without_source(row, case)
    if not save.has_weights and case.was_seen and not save.is_begun:
        return _without_source(row, case)
    if trainer_state.NAME in save.names_at_home and order(item.iteration) > case.newest and not save.is_begun:
        fix = "`ckptjobs inspect` says what it holds."
        raise Refusal(save.home, "the Trainer has finished this save, but it has no weights that we know", fix)
    if not save.finished:
        reason = "the run's tracker has not reached it" if save.ahead else "the save is unfinished"
        return Verdict("waiting", f"{fault}, and {reason}" if fault else reason, alarm=bool(fault))
    provenance.require_free(item, published)
    _require_one_meaning(row, save, case)
    if record.ending in _WENT_WRONG and record.basis == item.basis(save):
        return _unfinished(item, record, "")
    return _due(row)


def _require_one_meaning(row: ItemStatus, save: Save, case: ItemFacts) -> None:
    """Refuse where `convert` would, and where an older model might take the place of a newer one."""
    item, later = row.item, row.standing.other_iteration
    runs.require_no_twin(save)
    if item.run.iterations != "latest" or not case.wanted or row.record.forced:
        return
    if not item.run.input.uses("iteration"):
        runs.require_one_newest(item.run_folder)
    if isinstance(later, int) and later > order(item.iteration) and not row.rollback.allows(item.iteration, later):
        cause = f"it holds iteration {later}, and nothing shows that the run was rolled back to {item.iteration}"
        raise Refusal(item.output, cause, "If it was, replace the output with `ckptjobs redo`.")


def _due(row: ItemStatus) -> Verdict:
    """What has gone wrong fails `status` until it is converted, since a change need not have fixed it."""
    record, fault = row.record, _fault(row)
    setback = record.reason if record.ending == "interrupted" else _last_attempt(record)
    reason = "; ".join(filter(None, [fault or row.standing.stale, setback]))
    return Verdict("stale" if row.published else "pending", reason, "now", alarm=bool(fault or setback))


def _last_attempt(record: Record) -> str:
    return f"its last attempt said: {record.reason}" if record.ending in _WENT_WRONG else ""


def _is_the_users_to_clear_away(case: ItemFacts) -> bool:
    """With `latest` and no `keep`, the manifest asks for the newest output alone."""
    run = case.item.run
    return run.iterations == "latest" and not run.keep and not case.wanted and order(case.item.iteration) < case.newest


def _without_source(row: ItemStatus, case: ItemFacts) -> Verdict | None:
    record = row.record
    if fault := _fault(row):
        return Verdict("missed", f"{fault}, and its source is gone")
    if case.is_chained and not case.was_seen and record.ending in (None, "interrupted"):
        return Verdict("waiting", "the run that it reads has no such output") if case.wanted else None
    if not (record.ending or case.was_seen) and order(row.item.iteration) >= case.newest:
        return Verdict("waiting", "this iteration has not been saved yet")
    reasons = ["the source was deleted before it was converted", _last_attempt(record)]
    return Verdict("missed", "; ".join(filter(None, reasons)))


def _pruned_and_saved_again(row: ItemStatus) -> bool:
    """Whether a pruned iteration has a new source, as after a rollback."""
    return row.has_source and bool(row.record.pruned_source) and row.standing.known is None


def _unfinished(item: Item, record: Record, otherwise: str) -> Verdict:
    if record.ending == "interrupted":
        return Verdict("pending", otherwise, "now", alarm=True)
    if record.ending == "failed" and record.failures <= item.run.slurm.retries:
        return Verdict("failed", f"{record.reason} (it will be tried again)", "now")
    return Verdict("refused" if record.ending == "refused" else "failed", record.reason, "on --retry")
