"""The state of every item, from the sources, the receipts, the ledger and Slurm. No file is changed here."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckptjobs.batch import discovery, endings, items, judging, notices, retention, strays
from ckptjobs.batch.discovery import Seen
from ckptjobs.batch.items import Item, Key
from ckptjobs.batch.judging import Case
from ckptjobs.batch.ledger import Ledger, Record
from ckptjobs.batch.rows import Notice, Row, State, Verdict
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.save import order

_Remembered = Mapping[tuple[str, int | None], Mapping[Iteration, Record]]


@dataclass
class Survey:
    ledger: Ledger
    """With what jobs have reported, and what this survey has learnt, since it was written."""
    runs: dict[str, Seen]
    """All of them, whichever the rows are of."""
    rows: list[Row] = field(default_factory=list)
    """In the manifest's order, oldest iteration first."""
    notices: list[Notice] = field(default_factory=list)
    strays: list[Record] = field(default_factory=list)

    @property
    def troubles(self) -> set[State]:
        found: list[Row | Notice] = [*self.rows, *self.notices]
        return {one.verdict.state for one in found if one.alarming}

    def due(self, retry: bool) -> list[Row]:
        """What should be started, newest iteration first. Runs with `after` follow, and end with their newest."""
        rows = [row for row in self.rows if row.due(retry)]
        plain = [row for row in rows if not row.item.run.after]
        with_after = [row for row in rows if row.item.run.after]
        return sorted(plain, key=_position, reverse=True) + sorted(with_after, key=_position)

    def names_for(self, name: str) -> set[str]:
        """The run with this name, or those that the entry with this name has found."""
        self.ledger.manifest.require_among(name, [*self.runs, *(stray.run for stray in self.strays)])
        return {name, *(seen.run.name for seen in self.runs.values() if seen.run.entry == name)}

    def of(self, run: str, iteration: Iteration | None) -> list[Row]:
        """The rows that a user names."""
        self.names_for(run)
        rows = [row for row in self.rows if row.item.run.name == run and iteration in (None, row.item.iteration)]
        if not rows:
            cause = f"the run {run!r} has no item" + ("" if iteration is None else f" at iteration {iteration}")
            raise Refusal(self.ledger.manifest.path, cause, "`ckptjobs status` lists the items.")
        return rows


def _position(row: Row) -> int:
    return order(row.item.iteration)


def take(ledger: Ledger, only: str | None = None) -> Survey:
    """Jobs are asked about before files are read, so a job that ends meanwhile is never taken for lost."""
    live = endings.settle(ledger)
    runs, about_patterns = discovery.look(ledger)
    survey = Survey(ledger, {seen.run.name: seen for seen in runs}, notices=about_patterns)
    by_run = _rows(ledger, runs, live)
    about_runs = overlapped(lambda seen: notices.of_run(ledger, seen, by_run[seen.run.name]), runs)
    survey.rows = [row for rows in by_run.values() for row in rows]
    survey.notices += [notice for found in about_runs for notice in found]
    items.require_own_outputs([row.item for row in survey.rows if not row.superseded])
    _remember(survey)
    if only is not None:
        names = survey.names_for(only)
        survey.rows = [row for row in survey.rows if row.item.run.name in names]
        survey.notices = [notice for notice in survey.notices if notice.run in names]
        survey.strays = [stray for stray in survey.strays if stray.run in names]
    return survey


def _rows(ledger: Ledger, runs: Sequence[Seen], live: Mapping[Key, Verdict]) -> dict[str, list[Row]]:
    remembered: dict[tuple[str, int | None], dict[Iteration, Record]] = {}
    for record in ledger.records.values():
        remembered.setdefault((record.run, record.target_tp), {})[record.iteration] = record
    readable = [seen for seen in runs if seen.absent or not seen.trouble]
    cases: list[Case] = []
    for seen, found in zip(readable, overlapped(lambda seen: _cases(seen, remembered, live), readable), strict=True):
        cases += found
        if len(cases) > items.MOST_ITEMS:
            raise seen.run.refuse(f"the manifest has more than the limit of {items.MOST_ITEMS} items", "Split it.")
    for index, case in enumerate(cases):
        if case.record and strays.has_moved(ledger, case.record, case.item):
            strays.let_go(ledger, ledger.records.pop(case.item.key), ())
            cases[index] = replace(case, record=None)
    by_run: dict[str, list[Row]] = {seen.run.name: [] for seen in runs}
    for row in judging.rows_of(cases):
        by_run[row.item.run.name].append(row)
    for run in (seen.run for seen in runs):
        if run.keep:
            by_run[run.name] = retention.applied(by_run[run.name], run.keep)
    return by_run


def _cases(seen: Seen, remembered: _Remembered, live: Mapping[Key, Verdict]) -> list[Case]:
    """The wanted items, and those that the ledger or a folder on disk tells of. Oldest first."""
    run, saves = seen.run, seen.saves
    wanted = items.selected(run, saves)
    newest = next((order(at) for at in sorted(saves, key=order, reverse=True) if saves[at].finished), -2)
    found = []
    for variant in run.variants:
        records = dict(remembered.get((run.name, variant.target_tp), {}))
        if run.output.uses("iteration"):
            outputs = run.output.iterations(run.manifest.parent, {"run": run.name, "target_tp": variant.target_tp})
            iterations, holder = wanted.union(items.admitted(run, {*records, *outputs})), None
        else:
            iterations, holder = _for_fixed_output(Item(run, variant, 0), wanted, records)
        for at in iterations:
            item = Item(run, variant, at)
            superseded = holder is not None and at != holder
            found.append(
                Case(item, saves.get(at), records.get(at), live.get(item.key), at in wanted, newest, superseded)
            )
    return sorted(found, key=lambda case: order(case.item.iteration))


def _for_fixed_output(
    like: Item, wanted: set[Iteration], records: dict[Iteration, Record]
) -> tuple[set[Iteration], Iteration | None]:
    """The iterations that still matter where each takes the place of the one before, and whose the output is now."""
    tried = [record for record in records.values() if record.attempt or record.ending or record.forced]
    in_turn = sorted(tried, key=lambda record: (record.began, order(record.iteration)))
    filled = [place for place, record in enumerate(in_turn) if record.ending in ("done", "after-failed")]
    since = in_turn[filled[-1] :] if filled else in_turn
    holder = next(iter(wanted), since[0].iteration if since else None)
    if holder is None:
        return set(), None
    if any(record.made_output and record.output in ("", like.spelt_output) for record in records.values()):
        own = records.get(holder) or Record(like.run.name, holder, like.variant.target_tp)
        records[holder] = replace(own, had_output=True)  # so that the loss of the output is noticed
    return {holder, *(record.iteration for record in in_turn if record.open or record in since)}, holder


def _remember(survey: Survey) -> None:
    """Bring the ledger up to date, and let it forget what no longer matters. The history has that."""
    ledger = survey.ledger
    for row in survey.rows:
        record = row.record
        if record.alerted and not row.verdict.is_bad:
            record = replace(record, alerted="")
        if row.item.key in ledger.records or record.ending or record.had_output:
            ledger.put(record if record.open else replace(record, output=row.item.spelt_output))
    listed, runs = {row.item.key for row in survey.rows}, [seen.run for seen in survey.runs.values()]
    for record in [record for record in ledger.records.values() if record.key not in listed and not record.open]:
        seen = survey.runs.get(record.run)
        if not (seen and seen.trouble and not seen.absent):
            strays.let_go(ledger, record, runs)
            if not _may_matter_again(record, seen):
                del ledger.records[record.key]
    named = {os.path.normpath(row.item.output) for row in survey.rows} if ledger.strays else set()
    survey.strays = strays.remaining(ledger, named)
    _apply_skips(survey)


def _may_matter_again(record: Record, seen: Seen | None) -> bool:
    """The user may only have commented out the run, or narrowed its `iterations` for a while."""
    if seen is None:
        return record.pruned or record.ending != "done"
    has_own_place = seen.run.output.uses("iteration") and (record.iteration in seen.saves or not seen.saves)
    return has_own_place and (record.pruned or bool(record.skipped))


def _apply_skips(survey: Survey) -> None:
    """A trouble that has passed is forgotten, so that it is news again if it comes back."""
    ledger, current = survey.ledger, {(notice.run, notice.token) for notice in survey.notices if notice.verdict.is_bad}
    for run in list(ledger.runs.values()):
        skipped, alerted = (
            tuple(t for t in tokens if (run.run, t) in current) for tokens in (run.skipped, run.alerted)
        )
        ledger.put_run(replace(run, skipped=skipped, alerted=alerted))
    survey.notices = [replace(one, skipped=one.token in ledger.run(one.run).skipped) for one in survey.notices]
