"""Telling the history and `on_failure`, once, of each trouble that no job has told them of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptjobs.batch.ledger import Ledger, log_paths
from ckptjobs.batch.manifest import Manifest, Run
from ckptjobs.batch.status.item_status import LIVE, ItemStatus, Notice, brief
from ckptjobs.batch.status.survey import Survey


@dataclass(frozen=True)
class Alert:
    run: Run
    about: ItemStatus | Notice
    values: dict[str, object]


def _is_being_mended(row: ItemStatus, ledger: Ledger) -> bool:
    return not row.stuck and (row.state in LIVE or ledger.records.get(row.item.key, row.record).open)


def _mark(ledger: Ledger, about: ItemStatus | Notice, told: bool) -> None:
    if isinstance(about, ItemStatus):
        record = ledger.records.get(about.item.key, about.record)
        ledger.put(replace(record, alerted=about.state if told else ""))
    else:
        run = ledger.run(about.run)
        others = tuple(token for token in run.alerted if token != about.token)
        ledger.put_run(replace(run, alerted=(*others, about.token) if told else others))


def _of_row(row: ItemStatus, ledger: Ledger) -> Alert:
    record, reason = row.record, brief(row.verdict.reason)
    if not (record.reason and reason.startswith(record.reason)):  # else the history has it as an attempt's end
        ledger.tell(row.item.key, row.state, reason)
    logs = log_paths(ledger.logs(record.batch), record.jobs)
    values = {"output": row.item.output, "state": row.state, "reason": reason, "log": logs[-1] if logs else None}
    return Alert(row.item.run, row, row.item.placeholders | values)


def _of_notice(notice: Notice, survey: Survey) -> Alert:
    ledger, verdict = survey.ledger, notice.verdict
    ledger.tell((notice.run, None, None), verdict.state, verdict.reason)
    run = survey.runs[notice.run].run if notice.run in survey.runs else ledger.manifest.runs[notice.run]
    blank = dict.fromkeys(["iteration", "target_tp", "output", "log"])
    return Alert(run, notice, {**blank, "run": notice.run, "state": verdict.state, "reason": brief(verdict.reason)})


def collect(survey: Survey) -> list[Alert]:
    """Mark the new troubles in the locked ledger, and give those that `on_failure` is to hear of."""
    ledger = survey.ledger
    rows = [row for row in survey.rows if row.alarming and row.record.alerted != row.state]
    notices = [one for one in survey.notices if one.alarming and one.token not in ledger.run(one.run).alerted]
    found = [_of_row(row, ledger) for row in rows if not _is_being_mended(row, ledger)]
    found += [_of_notice(notice, survey) for notice in notices]
    for alert in found:
        _mark(ledger, alert.about, told=True)
    return [alert for alert in found if alert.run.on_failure]


def send(manifest: Manifest, alerts: Sequence[Alert]) -> None:
    """Call this without the ledger's lock, which the command may want. What it does not take is told again later."""
    if not alerts:
        return
    from ckptjobs.batch.task import hooks

    if untold := [alert for alert in alerts if not hooks.alert(alert.run, alert.values)]:
        with Ledger.locked(manifest) as ledger:
            for alert in untold:
                _mark(ledger, alert.about, told=False)
