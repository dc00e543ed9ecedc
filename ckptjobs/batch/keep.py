"""Deleting the outputs that `keep` no longer wants, and what dead jobs left beside outputs that will never come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from ckptjobs.batch import items, provenance
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.manifest import Manifest
from ckptjobs.batch.rows import Row
from ckptjobs.batch.survey import Survey
from ckptjobs.core import receipt, staging, storage
from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.replace import Audit, Entries


def _inputs(manifest: Manifest) -> set[Path]:
    """Every folder that some run of the manifest reads, and the folders above those."""
    found = set()
    for run in manifest.runs.values():
        found |= {items.input_root(run), *(folder for variant in run.variants for folder in variant.folders.values())}
        if storage.is_dir(items.input_root(run)):
            found |= {save.home for save in items.sources(run).values()}
    return {place for path in map(storage.real, found) for place in (path, *path.parents)}


@contextmanager
def _going_on() -> Iterator[None]:
    try:
        yield
    except (Refusal, OSError) as error:
        log.warning("%s", error)


def _spared(output: Path, why: str) -> Refusal:
    return Refusal(output, f"`keep` does not delete this, because {why}", "It stays until you remove it yourself.")


def _mark_pruned(ledger: Ledger, row: Row) -> None:
    source = row.save.fingerprint if row.save else "none"
    ledger.put(replace(row.record, pruned=True, pruned_source=source))


def _save_if_there_is_room(ledger: Ledger) -> None:
    """Over quota the deletion comes first, and the ledger is saved as its lock is released."""
    try:
        ledger.save()
    except OSError as error:
        if error.errno not in storage.NO_ROOM:
            raise


def _delete(ledger: Ledger, row: Row, inputs: Callable[[], set[Path]]) -> None:
    """Delete the row's output, if it has one. Leaving the work folder clears that too."""
    output, audit = row.item.output, Audit()

    def deletable(folder: Path) -> Entries:
        written = receipt.read(folder, checked=True)
        if written is None:
            raise _spared(output, "it has no receipt")
        entries = storage.entries_under(folder)
        if changes := audit.changes(folder, written, entries):
            raise _spared(output, changes)
        return entries

    if storage.is_link(output) or storage.real(output) in inputs():
        raise _spared(output, "it is a link or the source of a run")
    with staging.staged(output, "prune") as stage:  # this puts back an output whose deletion was stopped early
        published = provenance.read(row.item)
        if not (published and published.own) or row.published not in (published, None):
            return
        deletable(output)
        _mark_pruned(ledger, row)
        _save_if_there_is_room(ledger)
        stage.delete_output(deletable)
    print(f"{row.item}: pruned {output}")


def prune(survey: Survey) -> None:
    """The survey's ledger must be locked."""
    ledger = survey.ledger
    inputs = cache(lambda: _inputs(ledger.manifest))
    for row in survey.rows:
        with _going_on():
            if row.state == "pruned" and not row.record.pruned_source:
                _mark_pruned(ledger, row)
            if row.surplus:
                _delete(ledger, row, inputs)
            elif row.given_up and storage.exists(staging.work_folder(row.item.output)):
                log.info("%s: clearing away what a stopped job left", row.item)
                _clear_leftovers(ledger, row, inputs)


def _clear_leftovers(ledger: Ledger, row: Row, inputs: Callable[[], set[Path]]) -> None:
    if row.state == "pruned":
        _delete(ledger, row, inputs)
    else:
        with staging.staged(row.item.output, "prune"):
            pass
