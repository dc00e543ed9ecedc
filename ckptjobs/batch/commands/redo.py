"""Convert one iteration again and run its `after`, whether it is done, failed, skipped or pruned."""

from dataclasses import replace
from typing import Annotated

from ckptjobs.batch import manifest, slurm
from ckptjobs.batch.commands.shared import OnRun
from ckptjobs.batch.ledger import Ledger, Record, provenance
from ckptjobs.batch.manifest import items
from ckptjobs.batch.scheduling import attempts, rounds
from ckptjobs.batch.status import survey
from ckptjobs.batch.status.item_status import LIVE, ItemStatus
from ckptjobs.batch.status.survey import Survey
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.options import ItemIteration, Positional


class Options(OnRun):
    iteration: Annotated[ItemIteration, Positional]
    """A number, or release."""
    local: bool = False
    """Convert on this machine, as `run` does, and not on Slurm."""
    wait: bool = False
    """Return when the run's jobs have ended, with the exit status of `status` for that run."""


def _rows(ledger: Ledger, options: Options) -> list[ItemStatus]:
    """With a save that `latest` skipped, too."""
    seen = survey.take(ledger)
    found = seen.runs.get(options.run)
    if found and options.iteration in items.admitted(found.run, found.saves) and found.run.output.uses("iteration"):
        for variant in found.run.variants:
            key = (options.run, options.iteration, variant.target_tp)
            ledger.records.setdefault(key, Record(*key))
        seen = survey.take(ledger)
    has_row = any(row.item.key[:2] == (options.run, options.iteration) for row in seen.rows)
    if found and options.iteration not in found.saves and not has_row:
        raise _without_source(f"{options.run} {options.iteration}")
    return seen.of(options.run, options.iteration)


def _without_source(item: str) -> Refusal:
    return Refusal(item, "this item has no finished save to convert", "Restore the save, or name another iteration.")


def _mark(ledger: Ledger, row: ItemStatus) -> None:
    if row.state in LIVE:
        raise Refusal(
            str(row.item), f"this item is {row.state}", "Wait for its job, or stop it with `ckptjobs cancel`."
        )
    if row.superseded:
        raise Refusal(str(row.item), "its output is now another iteration's", "Redo that one.")
    if not row.has_source:
        if not (attempts.only_after_is_left(row) and row.due(retry=True)):
            raise _without_source(str(row.item))
        return
    provenance.require_free(row.item, row.published)
    if row.standing.damage.edited:
        raise Refusal(
            row.item.output, row.standing.fault, "Only what ckptjobs wrote is replaced. Move the output away."
        )
    record = replace(row.record, attempt="", ending=None, reason="", failures=0, skipped="", skipped_like="")
    record = replace(record, forced=True, had_output=row.record.made_output, pruned=False, pruned_source="")
    ledger.put(replace(record, pinned=row.record.pinned or row.displaced or row.state == "pruned"))


def main(options: Options) -> int:
    loaded = manifest.load(options.manifest)
    if not options.local:
        try:
            slurm.require_slurm()
        except Refusal as refusal:
            raise Refusal(refusal.where, refusal.cause, "Add Slurm's folder to PATH, or pass --local.") from None
    with Ledger.locked(loaded) as ledger:
        rows = _rows(ledger, options)
        for row in rows:
            _mark(ledger, row)
    keys = {row.item.key for row in rows}

    def choose(seen: Survey) -> list[ItemStatus]:
        return [row for row in seen.due(retry=True) if row.item.key in keys]

    if not options.local:
        _, due, status = rounds.submit(loaded, options.run, choose)
        return max(status, rounds.wait(loaded, options.run, due) if options.wait else exits.DONE)
    bad = [
        row for row in rounds.run_here(loaded, options.run, choose).rows if row.item.key in keys and row.state != "done"
    ]
    for row in bad:
        log.error("%s: %s: %s", row.item, row.state, row.verdict.reason)
    return rounds.exit_status({row.state for row in bad}) or (exits.FAILED if bad else exits.DONE)
