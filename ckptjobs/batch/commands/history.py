"""List what has happened, oldest first: each attempt with its reason, prunings, skips, and troubles that were found."""

import json
from collections import Counter
from datetime import datetime
from typing import Annotated, Any

from pydantic import BeforeValidator

from ckptjobs.batch import clock, manifest
from ckptjobs.batch.commands.shared import OnSomeRuns
from ckptjobs.batch.ledger import Ledger, log_paths
from ckptjobs.batch.status import discovery, outcomes, report
from ckptjobs.core import exits

_COLUMNS = {"time": "time", "run": "run", "iteration": "iteration", "target_tp": "tp", "attempt": "attempt"}
_COLUMNS |= {"what": "what", "seconds": "took", "job_id": "job", "reason": "reason"}


def _moment(value: object) -> float:
    try:
        return clock.now() - clock.parse_span(str(value))
    except ValueError:
        try:
            return datetime.fromisoformat(str(value)).timestamp()
        except (ValueError, OverflowError):
            raise ValueError("it is a span such as 36h or 1d, or a date such as 2026-03-01") from None


class Options(OnSomeRuns):
    example = "nightly.yaml --since 1d"

    since: Annotated[float | None, BeforeValidator(_moment)] = None
    """Leave out what is older than a span such as 36h or 1d, or than a date such as 2026-03-01."""
    json_: bool = False
    """Print a JSON list with an object for each event."""


def entries(ledger: Ledger, since: float = 0) -> list[dict[str, Any]]:
    """Each item's attempts are numbered from 1, those that are still going on too."""
    live = outcomes.settle(ledger)
    going_on = [ledger.records[key].event(verdict.state, verdict.reason) for key, verdict in live.items()]
    numbers: Counter[object] = Counter()
    found = []
    for event in [*ledger.events(), *going_on]:
        if event.attempt:
            numbers[event.key] += 1
        entry: dict[str, Any] = {"time": clock.iso(event.time), "run": event.run, "iteration": event.iteration}
        entry |= {"target_tp": event.target_tp, "attempt": numbers[event.key] if event.attempt else None}
        entry |= {"what": event.what, "reason": event.reason or None, "seconds": event.seconds}
        entry |= {"job_id": event.jobs[-1] if event.jobs else None}
        if event.time >= since:
            found.append(entry | {"logs": log_paths(ledger.logs(event.batch), event.jobs)})
    return found


def main(options: Options) -> int:
    ledger = Ledger(manifest.load(options.manifest))
    found = entries(ledger, options.since or 0)
    if options.only is not None:
        ledger.manifest.require_among(options.only, [*ledger.runs, *(event.run for event in ledger.events())])
        names = {options.only, *discovery.remembered_of(ledger, options.only)}
        found = [entry for entry in found if entry["run"] in names]
    if options.json_:
        print(json.dumps(found, indent=2))
        return exits.DONE
    for entry in found:
        entry["time"], entry["seconds"] = report.to_the_minute(entry["time"]), report.took(entry["seconds"])
    lines = [list(_COLUMNS.values()), *([entry[key] for key in _COLUMNS] for entry in found)]
    print(report.table(lines) if found else "nothing has happened" + (" since then" if options.since else ""))
    return exits.DONE
