"""Accept a failed, refused or missed item as it is, until its source or its settings change."""

from dataclasses import replace
from typing import Annotated

from ckptjobs.batch import manifest, survey
from ckptjobs.batch.commands.shared import OnRun
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.rows import BAD
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import IterationOption, Positional


class Options(OnRun):
    iteration: Annotated[IterationOption, Positional]
    """A number, or release."""


def main(options: Options) -> int:
    with Ledger.locked(manifest.load(options.manifest)) as ledger:
        rows = survey.take(ledger).of(options.run, options.iteration)
        bad = [row for row in rows if row.state in BAD]
        if not bad:
            fix = "Only a failed, refused or missed item can be skipped."
            raise Refusal(str(rows[0].item), f"this item is {rows[0].state}", fix)
        for row in bad:
            ledger.put(replace(row.record, skipped=row.item.basis(row.save)))
            print(f"{row.item}: accepted as {row.state}")
    return exits.DONE
