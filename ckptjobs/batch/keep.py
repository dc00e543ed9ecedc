"""Deleting the outputs that `keep` no longer wants, and what dead jobs left beside outputs that will never come."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from ckptjobs.batch import items, provenance
from ckptjobs.batch.survey import Row, Survey
from ckptjobs.core import receipt, staging
from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.core.replace import files_under


def surplus(survey: Survey) -> Iterator[Row]:
    """Finished outputs that are neither among the last of their run and degree nor at a multiple of `every`."""
    seen: dict[tuple[str, int | None], int] = {}
    for row in reversed(survey.rows):
        keep, iteration, series = row.item.run.keep, row.item.iteration, row.item.key[::2]
        if keep and row.state == "done" and row.published and row.published.own and isinstance(iteration, int):
            seen[series] = seen.get(series, 0) + 1
            if seen[series] > keep.last and not (keep.every and iteration % keep.every == 0):
                yield row


def _inputs(survey: Survey) -> set[Path]:
    """Every folder that some run of the manifest reads, and the folders above those."""
    found = set()
    for run in survey.ledger.manifest.runs.values():
        found |= {items.input_root(run), *(folder for variant in run.variants for folder in variant.folders.values())}
        if items.input_root(run).is_dir():
            found |= {save.home for save in items.sources(run).values()}
    return {place for path in found for place in (path.resolve(), *path.resolve().parents)}


@contextmanager
def _going_on() -> Iterator[None]:
    try:
        yield
    except (Refusal, OSError) as error:
        log.warning("%s", error)


def _emptying_work_folder(output: Path) -> AbstractContextManager[object]:
    """Claim the output as a job does. On leaving, a job that finished no unit clears its whole work folder."""
    return staging.staged(output, "prune")


def _delete(survey: Survey, row: Row, inputs: set[Path]) -> None:
    output, fix = row.item.output, "It stays until you remove it yourself."
    if output.is_symlink() or output.resolve() in inputs:
        raise Refusal(output, "`keep` does not delete this, because it is a link or the source of a run", fix)
    with _emptying_work_folder(output):
        published, found = provenance.read(row.item), receipt.read(output)
        if published != row.published or not found:
            return
        if strays := sorted(set(files_under(output)) - {receipt.NAME, *found.files}):
            raise Refusal(output, f"`keep` does not delete this, because files were added to it: {some(strays)}", fix)
        survey.ledger.put(replace(row.record, pruned=True))
        survey.ledger.save()
        output.rename(staging.work_folder(output) / "pruned")
    print(f"{row.item}: pruned {output}")


def prune(survey: Survey) -> None:
    """The survey's ledger must be locked."""
    inputs: set[Path] = set()
    for row in surplus(survey):
        with _going_on():
            _delete(survey, row, inputs := inputs or _inputs(survey))
    for row in survey.rows:
        given_up = row.state == "pruned" or (row.state == "missed" and row.skipped)
        if given_up and os.path.exists(staging.work_folder(row.item.output)):
            with _going_on(), _emptying_work_folder(row.item.output):
                log.info("%s: clearing away what a stopped job left", row.item)
