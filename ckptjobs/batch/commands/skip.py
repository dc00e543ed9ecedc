"""Accept an item that fails `status` as it is, until its source or its settings change; or a run's own trouble."""

from dataclasses import replace
from typing import Annotated

from ckptjobs.batch import clock, manifest
from ckptjobs.batch.commands.shared import OnRun
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.status import item_states, survey
from ckptjobs.batch.status.item_status import LIVE
from ckptjobs.batch.status.survey import Survey
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import ItemIteration, Positional
from ckptjobs.engine.receipt import Iteration


class Options(OnRun):
    iteration: Annotated[ItemIteration | None, Positional] = None
    """A number, or release. Leave it out for what is wrong with the run as a whole, such as a folder that is gone."""


def _skip_item(seen: Survey, run: str, iteration: Iteration) -> None:
    rows = seen.of(run, iteration)
    bad = [row for row in rows if row.verdict.is_bad and row.state not in LIVE]
    if not bad:
        fix = "Only an item that fails `status`, and has no job, can be skipped."
        if any(notice.run == run and notice.alarming for notice in seen.notices):
            fix = "Leave out the iteration to accept what is wrong with the run."
        raise Refusal(str(rows[0].item), f"this item is {rows[0].state}", fix)
    for row in bad:
        skipped, like = item_states.acceptance(row.item, row.save)
        seen.ledger.put(replace(row.record, skipped=skipped, skipped_like=like, skipped_at=clock.now()))
        seen.ledger.tell(row.item.key, "skipped", row.verdict.reason)
        print(f"{row.item}: accepted as {row.state}")


def _skip_run(seen: Survey, run: str) -> None:
    seen.names_for(run)
    bad = [notice for notice in seen.notices if notice.run == run and notice.verdict.is_bad]
    if not bad:
        raise Refusal(run, "nothing is wrong with this run as a whole", "Name the iteration to skip after the run.")
    seen.ledger.put_run(replace(seen.ledger.run(run), skipped=tuple(notice.token for notice in bad)))
    for notice in bad:
        seen.ledger.tell((run, None, None), "skipped", notice.verdict.reason)
        print(f"{run}: accepted as {notice.verdict.state}")


def main(options: Options) -> int:
    with Ledger.locked(manifest.load(options.manifest)) as ledger:
        if options.iteration is None:
            _skip_run(survey.take(ledger), options.run)
        else:
            _skip_item(survey.take(ledger), options.run, options.iteration)
    return exits.DONE
