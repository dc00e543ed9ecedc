"""Deleting the outputs that `keep` no longer wants, and what dead jobs left beside outputs that will never come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from ckptjobs import storage
from ckptjobs.batch.ledger import Ledger, provenance
from ckptjobs.batch.manifest import contents, items
from ckptjobs.batch.status import item_states, link, retention
from ckptjobs.batch.status.item_status import ItemStatus, Verdict
from ckptjobs.batch.status.survey import Survey
from ckptjobs.core.errors import NO_ROOM, Refusal, log
from ckptjobs.engine import receipt
from ckptjobs.engine.publishers import publisher_of
from ckptjobs.engine.replace import Audit, Entries
from ckptjobs.storage.location import Location
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.save import order


def _inputs(survey: Survey) -> set[Location]:
    """Every folder that some run of the manifest reads, and the folders above those. A chain looks after its own."""
    found = set()
    for run in (seen.run for seen in survey.runs.values()):
        found |= {items.input_root(run), *(folder for variant in run.variants for folder in variant.folders.values())}
        upstream = survey.upstreams.get(run.name)
        if not (upstream and upstream.each) and storage.is_dir(items.input_root(run)):
            found |= {save.home for save in items.sources(run).values()}
    found |= set(map(storage.followed, found))
    return {place for path in map(storage.real, found) for place in (path, *path.parents)}


@contextmanager
def _going_on() -> Iterator[None]:
    try:
        yield
    except (Refusal, OSError) as error:
        log.warning("%s", error)


def _spared(output: Location, why: str) -> Refusal:
    fix = "Move your files out of it, or remove it yourself. An evaluation can write to {results}."
    return Refusal(output, f"`keep` does not delete this, because {why}", fix)


def _mark_pruned(ledger: Ledger, row: ItemStatus) -> None:
    record = replace(
        row.record,
        pruned=True,
        pruned_source="none",
        contents="",
        proof="",
        had_output=False,
        pinned=False,
        undeletable="",
    )
    if row.save:
        source = contents.sight(row.save, whole=False, known=row.standing.known)
        record = replace(record, pruned_source=source.fingerprint, contents=source.contents, saved_at=source.saved_at)
        record = replace(record, proof=source.proof(row.save))
    ledger.put(record)
    if not row.record.pruned:
        ledger.tell(row.item.key, "pruned", "`keep` deleted its output" if row.published else row.verdict.reason)


def _save_if_there_is_room(ledger: Ledger) -> None:
    """Over quota the deletion comes first, and the ledger is saved as its lock is released."""
    try:
        ledger.save()
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise


def _delete(ledger: Ledger, row: ItemStatus, inputs: Callable[[], set[Location]]) -> bool:
    """Delete the row's output, and say whether it had one. Leaving the work folder clears that too."""
    output, audit = row.item.output, Audit()

    def deletable(folder: Location) -> Entries:
        written = receipt.read(folder, checked=True)
        if written is None:
            raise _spared(output, "it has no receipt")
        entries = storage.entries_under(folder)
        if changes := audit.changes(folder, written, entries):
            raise _spared(output, changes)
        return entries

    if storage.is_link(output) or storage.real(output) in inputs() or link.leads_to(row.item):
        log.info("%s: `keep` leaves this, because it is a link, or a run reads it, or `link` leads to it", output)
        return False
    with publisher_of(output).staged("prune") as stage:  # this puts back a folder whose deletion was stopped early
        stage.discard_leftovers()
        published = provenance.read(row.item)
        if not (published and published.own) or row.published not in (published, None):
            return False
        deletable(output)
        _mark_pruned(ledger, row)
        _save_if_there_is_room(ledger)
        stage.delete_output(deletable)
    print(f"{row.item}: pruned {output}")
    return True


def _deleted(ledger: Ledger, row: ItemStatus, inputs: Callable[[], set[Location]]) -> ItemStatus:
    """The row afterwards. An output that cannot be deleted fails `status` from now on."""
    try:
        if _delete(ledger, row, inputs):
            return replace(row, published=None, verdict=Verdict("pruned"), surplus=False)
    except (Refusal, OSError) as error:
        log.warning("%s", error)
        said = Verdict.of(error).reason
        record = replace(row.record, undeletable=said if "`keep`" in said else f"`keep` cannot delete it: {said}")
        if storage.exists(row.item.output):
            ledger.put(record)
        if not row.verdict.is_bad:
            row = replace(row, standing=replace(row.standing, record=record), verdict=Verdict(row.state))
            row = retention.explained(row, reader=None)
            return replace(row, skipped=item_states.is_accepted(row))
    return row


def _is_given_up(row: ItemStatus, newest_done: int) -> bool:
    """No job will come for it by itself. A machine's failure keeps its finished files until a later item is done."""
    if row.state in ("failed", "missed") and row.verdict.start != "now" and row.item.run.output.uses("iteration"):
        return row.skipped or order(row.item.iteration) < newest_done
    return row.state == "pruned" or (row.state == "missed" and row.skipped)


def prune(survey: Survey) -> None:
    """The survey's ledger must be locked."""
    ledger = survey.ledger
    inputs = cache(lambda: _inputs(survey))
    newest_done = {row.item.series: order(row.item.iteration) for row in survey.rows if row.state == "done"}
    given_up = [row for row in survey.rows if _is_given_up(row, newest_done.get(row.item.series, -1))]
    untidy = {row.item.key for row, left in zip(given_up, overlapped(_has_leftovers, given_up), strict=True) if left}
    for index, row in enumerate(survey.rows):
        with _going_on():
            if row.state == "pruned" and _is_not_noted(row):
                _mark_pruned(ledger, row)
            if row.surplus:
                survey.rows[index] = row = _deleted(ledger, row, inputs)
            elif row.item.key in untidy:
                log.info("%s: clearing away what a stopped job left", row.item)
                _clear_leftovers(ledger, row, inputs)
            if _is_history(row, survey):
                ledger.records.pop(row.item.key, None)


def _is_not_noted(row: ItemStatus) -> bool:
    """The ledger lacks the pruned item's source, or the times that it has now."""
    noted = row.record.pruned_source
    return not noted or (row.save is not None and row.save.finished and noted != row.save.fingerprint)


def _has_leftovers(row: ItemStatus) -> bool:
    """If that cannot be told, clearing them away will say why."""
    try:
        return publisher_of(row.item.output).has_work_left()
    except OSError:
        return True


def _is_history(row: ItemStatus, survey: Survey) -> bool:
    """A pruned item whose source the trainer has deleted cannot come back, so the ledger need not grow with it."""
    run = row.item.run
    is_listed = isinstance(run.iterations, frozenset)
    return row.state == "pruned" and not row.save and not is_listed and bool(survey.runs[run.name].saves)


def _clear_leftovers(ledger: Ledger, row: ItemStatus, inputs: Callable[[], set[Location]]) -> None:
    if row.state == "pruned":
        _delete(ledger, row, inputs)
    else:
        with publisher_of(row.item.output).staged("prune") as stage:
            stage.discard_leftovers()
