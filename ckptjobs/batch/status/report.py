"""A survey as JSON and as a table."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from ckptjobs.batch import clock
from ckptjobs.batch.ledger import Record, log_paths
from ckptjobs.batch.status import orphans
from ckptjobs.batch.status.item_status import ItemStatus, Notice, brief
from ckptjobs.batch.status.survey import Survey
from ckptjobs.core.errors import log

_KEYS = ("run", "iteration", "target_tp", "state", "output", "job_id", "log", "reason", "ended", "seconds", "alarm")
_COLUMNS = {"run": "run", "iteration": "iteration", "target_tp": "tp", "state": "state", "ended": "ended"}
_COLUMNS |= {"seconds": "took", "job_id": "job", "output": "output", "reason": "reason"}
_STRAY = "the manifest no longer names this output, so `keep` never deletes it"


def _said(one: ItemStatus | Notice) -> dict[str, Any]:
    reason = ("skipped: " if one.skipped else "") + brief(one.verdict.reason)
    return {"state": one.verdict.state, "reason": reason or None, "alarm": one.alarming}


def _of_record(survey: Survey, record: Record) -> dict[str, Any]:
    logs = log_paths(survey.ledger.logs(record.batch), record.jobs[-1:])
    entry: dict[str, Any] = dict(zip(_KEYS, record.key, strict=False))
    entry |= {"ended": clock.iso(record.ended) if record.ended else None, "seconds": record.seconds}
    return entry | ({"job_id": record.jobs[-1], "log": logs[0]} if logs else {})


def entries(survey: Survey, states: Collection[str] = ()) -> list[dict[str, Any]]:
    """Those in these states, or all."""
    found = [_of_record(survey, row.record) | _said(row) | {"output": str(row.item.output)} for row in survey.rows]
    for stray in survey.strays:
        said = {"state": "orphaned", "reason": _STRAY, "alarm": False}
        found.append(_of_record(survey, stray) | said | {"output": str(orphans.path_of(survey.ledger, stray))})
    found += [{"run": notice.run} | _said(notice) for notice in survey.notices]
    return [dict.fromkeys(_KEYS) | entry for entry in found if not states or entry["state"] in states]


def _cell(value: object) -> str:
    """A folder's name may hold a newline, or a terminal's escape."""
    text = "" if value is None else str(value)
    return text if text.isprintable() else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Plain columns under a heading, which read as well in cron's mail as on a terminal. Empty ones are left out."""
    columns = [list(map(_cell, column)) for column in zip(*rows, strict=True)]
    columns = [column for column in columns if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns, strict=True))


def shortened(path: object, here: str) -> str:
    return str(path).removeprefix(here + os.sep)


def to_the_minute(iso: str | None) -> str | None:
    return iso and iso[:16].replace("T", " ")


def took(seconds: float | None) -> str | None:
    return None if seconds is None else clock.span(seconds)


def status(survey: Survey, states: Collection[str] = (), with_pruned: bool = False) -> str:
    """The last line counts all, whichever are shown."""
    found, here = entries(survey), os.getcwd()
    shown = [one for one in found if (one["state"] in states if states else with_pruned or one["state"] != "pruned")]
    for entry in shown:
        entry["output"] = entry["output"] and shortened(entry["output"], here)
        entry["ended"], entry["seconds"] = to_the_minute(entry["ended"]), took(entry["seconds"])
    lines = table([list(_COLUMNS.values()), *([entry[key] for key in _COLUMNS] for entry in shown)])
    counts = ", ".join(f"{count} {state}" for state, count in Counter(entry["state"] for entry in found).items())
    alarms = sum(entry["alarm"] for entry in found)
    return f"{lines}\n{counts}".lstrip("\n") + (
        f"; {alarms} {'needs' if alarms == 1 else 'need'} attention" if alarms else ""
    )


def complain(survey: Survey) -> None:
    """Say what is wrong with each run and item that needs its user."""
    for notice in survey.notices:
        if notice.alarming:
            log.error("%s: %s: %s", notice.run, notice.verdict.state, brief(notice.verdict.reason))
    for row in survey.rows:
        if row.alarming:
            log.error("%s: %s: %s", row.item, row.state, brief(row.verdict.reason))
