"""A survey as JSON and as a table."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ckptjobs.batch.ledger import Ledger, Record
from ckptjobs.batch.rows import BAD
from ckptjobs.batch.survey import Survey
from ckptjobs.core.errors import log

_COLUMNS = {"run": "run", "iteration": "iteration", "target_tp": "tp", "state": "state", "job_id": "job"}
_COLUMNS |= {"output": "output", "reason": "reason"}


def logs_of(ledger: Ledger, record: Record) -> list[str]:
    """The log of each job of an attempt, as submitit names it."""
    return [f"{ledger.manifest.state}/logs/{record.batch}/{job}_0_log.out" for job in record.jobs]


def entries(survey: Survey) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for row in survey.rows:
        entry = row.item.placeholders | {"state": row.state, "output": str(row.item.output)}
        entry["job_id"] = row.record.jobs[-1] if row.record.jobs else None
        entry["log"] = logs_of(survey.ledger, row.record)[-1] if row.record.jobs else None
        entry["reason"] = ("skipped: " if row.skipped else "") + row.verdict.reason or None
        found.append(entry)
    blank = dict.fromkeys(["run", "iteration", "target_tp", "state", "output", "job_id", "log", "reason"])
    return found + [blank | {"run": run, "state": why.state, "reason": why.reason} for run, why in survey.empty.items()]


def table(rows: Sequence[Sequence[object]]) -> str:
    """Plain columns under a heading, which read as well in cron's mail as on a terminal. Empty ones are left out."""
    columns = [["" if cell is None else str(cell) for cell in column] for column in zip(*rows, strict=True)]
    columns = [column for column in columns if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns, strict=True))


def shortened(path: object, here: str) -> str:
    return str(path).removeprefix(here + os.sep)


def status(survey: Survey) -> str:
    found, here = entries(survey), os.getcwd()
    for entry in found:
        entry["output"] = entry["output"] and shortened(entry["output"], here)
    lines = table([list(_COLUMNS.values()), *([entry[key] for key in _COLUMNS] for entry in found)])
    counts = Counter(entry["state"] for entry in found)
    return f"{lines}\n{', '.join(f'{count} {state}' for state, count in counts.items())}"


def complain(survey: Survey) -> None:
    """Say what is wrong with each item that needs its user."""
    for run, verdict in survey.empty.items():
        if verdict.state in BAD:
            log.error("%s: %s: %s", run, verdict.state, verdict.reason)
    for row in survey.rows:
        if row.alarming:
            log.error("%s: %s: %s", row.item, row.state, row.verdict.reason)
