"""A survey in Prometheus's text format, for the node exporter's textfile collector."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from ckptjobs.batch import clock
from ckptjobs.batch.status import link, notices, report
from ckptjobs.batch.status.item_status import State
from ckptjobs.batch.status.survey import Survey

_LONGEST_REASON = 300
_HELP = {
    "ok": "1 if `ckptjobs status` exits with 0.",
    "status_timestamp_seconds": "When these values were taken.",
    "run_ok": "1 if nothing about the run needs its operator.",
    "items": "The lines that `ckptjobs status --all` has in each state.",
    "trouble": "The things that need the operator, with the reason.",
    "newest_iteration": "The iteration of the newest sound output.",
    "newest_output_timestamp_seconds": "When the newest sound output was made.",
    "newest_conversion_seconds": "How long its job took.",
}

_Sample = tuple[str, Mapping[str, object], float]


def _quoted(value: object) -> str:
    text = ("" if value is None else str(value)).encode(errors="backslashreplace").decode()
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _samples(survey: Survey) -> Iterator[_Sample]:
    entries = report.entries(survey)
    troubles = [entry for entry in entries if entry["alarm"]]
    counts, troubled = Counter((entry["run"], entry["state"]) for entry in entries), {one["run"] for one in troubles}
    yield "ok", {}, int(not troubles)
    yield "status_timestamp_seconds", {}, clock.now()
    for run in dict.fromkeys(entry["run"] for entry in entries):
        yield "run_ok", {"run": run}, int(run not in troubled)
        yield from (("items", {"run": run, "state": state}, counts[run, state]) for state in get_args(State))
    for entry in troubles:
        labels = {key: entry[key] for key in ("run", "iteration", "target_tp", "state")}
        yield "trouble", labels | {"reason": (entry["reason"] or "")[:_LONGEST_REASON]}, 1
    for row in map(link.newest, notices.series_of(survey.rows)):
        if row and row.published:
            labels = {"run": row.item.run.name, "target_tp": row.item.variant.target_tp}
            yield "newest_output_timestamp_seconds", labels, row.published.made_at
            if isinstance(row.item.iteration, int):
                yield "newest_iteration", labels, row.item.iteration
            if row.record.seconds is not None:
                yield "newest_conversion_seconds", labels, row.record.seconds


def text(survey: Survey) -> str:
    """Samples with equal labels are added up, since the collector would drop the whole file for them."""
    families: dict[str, dict[str, float]] = {name: {} for name in _HELP}
    for name, labels, value in _samples(survey):
        spelt = ",".join(
            f"{key}={_quoted(one)}" for key, one in {"manifest": survey.ledger.manifest.path, **labels}.items()
        )
        families[name][spelt] = families[name].get(spelt, 0) + value
    lines = []
    for name, samples in families.items():
        lines += [f"# HELP ckptjobs_{name} {_HELP[name]}", f"# TYPE ckptjobs_{name} gauge"]
        lines += [f"ckptjobs_{name}{{{spelt}}} {value}" for spelt, value in samples.items()]
    return "\n".join(lines)
