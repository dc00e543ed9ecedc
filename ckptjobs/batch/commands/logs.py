"""Print the log of an item's latest attempt."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

from ckptjobs.batch import manifest, report, survey
from ckptjobs.batch.commands.shared import OnRun
from ckptjobs.batch.ledger import Ledger
from ckptjobs.core import exits, storage
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import IterationOption, Positional


class Options(OnRun):
    iteration: Annotated[IterationOption | None, Positional] = None
    """A number, or release. The default is the newest iteration that has a log."""


def main(options: Options) -> int:
    ledger = Ledger(manifest.load(options.manifest))
    rows = survey.take(ledger).of(options.run, options.iteration)
    named = ((row.item, Path(path)) for row in rows for path in report.logs_of(ledger, row.record))
    logs = [(item, path) for item, path in named if storage.exists(path)]
    if not logs:
        fix = "A log appears when a job starts, if its node can write to `state_dir`."
        raise Refusal(str(rows[-1].item), f"this item is {rows[-1].state}, and has no log", fix)
    for item, path in logs:
        if item.iteration == logs[-1][0].iteration:
            print(f"==> {item}: {path} <==")
            with open(path, encoding="utf-8", errors="replace") as file:
                shutil.copyfileobj(file, sys.stdout)
    return exits.DONE
