"""Print the log of an item's latest attempt, or of an earlier one."""

import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

from pydantic import Field

from ckptjobs import storage
from ckptjobs.batch import manifest
from ckptjobs.batch.commands.shared import OnRun
from ckptjobs.batch.ledger import Ledger, history, log_paths
from ckptjobs.batch.ledger.history import Event
from ckptjobs.batch.manifest import items
from ckptjobs.batch.status import outcomes, survey
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import ItemIteration, Positional
from ckptjobs.trainers.save import order


class Options(OnRun):
    iteration: Annotated[ItemIteration | None, Positional] = None
    """A number, or release. The default is the newest iteration that has a log."""
    attempt: Annotated[int, Field(ge=1)] | None = None
    """Which attempt, as `ckptjobs history` numbers them. The default is the latest that has a log."""


def _logs(ledger: Ledger, attempt: Event) -> list[Path]:
    return [path for path in map(Path, log_paths(ledger.logs(attempt.batch), attempt.jobs)) if storage.exists(path)]


def _with_logs(ledger: Ledger, tried: list[Event]) -> list[Event]:
    """The latest attempt that has a log at each degree, of the newest iteration that has one."""
    found: dict[object, Event] = {}
    for attempt in reversed(sorted(tried, key=lambda attempt: order(attempt.iteration))):  # noqa: C413
        if any(attempt.iteration != other.iteration for other in found.values()):
            break
        if attempt.target_tp not in found and _logs(ledger, attempt):
            found[attempt.target_tp] = attempt
    return list(reversed(found.values()))


def _numbered(tried: list[Event], number: int) -> list[Event]:
    """Each item's attempt with this number."""
    counts: Counter[object] = Counter()
    found = []
    for attempt in tried:
        counts[attempt.key] += 1
        if counts[attempt.key] == number:
            found.append(attempt)
    return found


def _chosen(ledger: Ledger, options: Options) -> list[Event]:
    """The ledger has each item's latest attempt. The history is read only as far back as the others require."""
    name = items.name_of((options.run, options.iteration, None))
    outcomes.settle(ledger)
    records = [record for record in ledger.records.values() if record.attempt and record.run == options.run]
    tried = [record.event("", "") for record in records if options.iteration in (None, record.iteration)]
    months = ledger.attempts_by_month(options.run, options.iteration)
    if options.attempt:
        tried = history.in_order([*(attempt for month in months for attempt in month), *tried])
        if tried and not _numbered(tried, options.attempt):
            raise Refusal(name, f"it has had no attempt {options.attempt}", "`ckptjobs history` lists the attempts.")
        return _with_logs(ledger, _numbered(tried, options.attempt))
    while not (chosen := _with_logs(ledger, history.in_order(tried))):
        month = next(months, None)
        if month is None:
            break
        tried += month
    return chosen


def main(options: Options) -> int:
    ledger = Ledger(manifest.load(options.manifest))
    chosen = _chosen(ledger, options)
    if not chosen:
        state = survey.take(ledger).of(options.run, options.iteration)[-1].state
        fix = "A log appears when a job starts, if its node can write to `state_dir`."
        raise Refusal(
            items.name_of((options.run, options.iteration, None)), f"this item is {state}, and has no log", fix
        )
    for attempt in chosen:
        for path in _logs(ledger, attempt):
            print(f"==> {items.name_of(attempt.key)}: {path} <==")
            with open(path, encoding="utf-8", errors="replace") as file:
                shutil.copyfileobj(file, sys.stdout)
    return exits.DONE
