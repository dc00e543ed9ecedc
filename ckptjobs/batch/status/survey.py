"""The state of every item, from the sources, the receipts, the ledger and Slurm. No file is changed here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckptjobs import storage
from ckptjobs.batch.ledger import Ledger, Record, SaveRecord, rollbacks
from ckptjobs.batch.ledger.rollbacks import Rollback
from ckptjobs.batch.manifest import Run, items
from ckptjobs.batch.manifest.items import Item, Key
from ckptjobs.batch.status import chains, discovery, item_states, notices, orphans, outcomes, retention
from ckptjobs.batch.status.chains import Upstream
from ckptjobs.batch.status.discovery import Seen
from ckptjobs.batch.status.item_states import ItemFacts
from ckptjobs.batch.status.item_status import LIVE, ItemStatus, Notice, State, Verdict
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.location import normal
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.save import order

_Remembered = Mapping[tuple[str, int | None], Mapping[Iteration, Record]]


@dataclass
class Survey:
    ledger: Ledger
    """With what jobs have reported, and what this survey has learnt, since it was written."""
    runs: dict[str, Seen]
    """All of them, whichever the rows are of."""
    rows: list[ItemStatus] = field(default_factory=list)
    """In the manifest's order, oldest iteration first."""
    notices: list[Notice] = field(default_factory=list)
    strays: list[Record] = field(default_factory=list)
    upstreams: dict[str, Upstream] = field(default_factory=dict)
    """Of the runs that read another's outputs."""

    @property
    def troubles(self) -> set[State]:
        found: list[ItemStatus | Notice] = [*self.rows, *self.notices]
        return {one.verdict.state for one in found if one.alarming}

    def due(self, retry: bool) -> list[ItemStatus]:
        """What should be started, newest iteration first. Runs with `after` follow, and end with their newest."""
        rows = [row for row in self.rows if row.due(retry)]
        plain = [row for row in rows if not row.item.run.after]
        with_after = [row for row in rows if row.item.run.after]
        return sorted(plain, key=_position, reverse=True) + sorted(with_after, key=_position)

    def in_turn(self, due: Sequence[ItemStatus], on_slurm: bool) -> list[ItemStatus]:
        """Without those whose `after` could come before that of an item in progress. Slurm orders its own jobs."""
        live = [row for row in self.rows if row.state in LIVE and not (on_slurm and row.record.lane)]
        busy = {row.item.series for row in live if row.item.run.after}
        return [row for row in due if row.item.series not in busy]

    def followers(self, due: Sequence[ItemStatus]) -> list[ItemStatus]:
        """The rows that wait for these, for a Slurm job or for each other. Each comes after the one it waits for."""
        sent = {row.item.key for row in due} | {
            key for key, one in self.ledger.records.items() if one.open and one.lane
        }
        depths, found = chains.depths(self.upstreams), []
        waiting = [row for row in self.rows if row.awaits and not (row.displaced or row.skipped)]
        for row in sorted(waiting, key=lambda row: depths[row.item.run.name]):
            if row.awaits in sent:
                sent.add(row.item.key)
                found.append(row)
        return self.in_turn(found, on_slurm=True)

    def names_for(self, name: str) -> set[str]:
        """The run with this name, or those that the entry with this name has found."""
        self.ledger.manifest.require_among(name, [*self.runs, *(stray.run for stray in self.strays)])
        return {name, *(seen.run.name for seen in self.runs.values() if seen.run.entry == name)}

    def of(self, run: str, iteration: Iteration | None) -> list[ItemStatus]:
        """The rows that a user names."""
        self.names_for(run)
        rows = [row for row in self.rows if row.item.run.name == run and iteration in (None, row.item.iteration)]
        if not rows:
            cause = f"the run {run!r} has no item" + ("" if iteration is None else f" at iteration {iteration}")
            raise Refusal(self.ledger.manifest.path, cause, "`ckptjobs status` lists the items.")
        return rows


def _position(row: ItemStatus) -> int:
    return order(row.item.iteration)


def take(ledger: Ledger, only: str | None = None) -> Survey:
    """Jobs are asked about before files are read, so a job that ends meanwhile is never taken for lost."""
    live = outcomes.settle(ledger)
    runs, about_patterns = discovery.look(ledger)
    survey = Survey(ledger, {seen.run.name: seen for seen in runs}, notices=about_patterns)
    survey.upstreams = chains.upstreams([seen.run for seen in runs])
    by_run = _rows(survey, live)
    read = {name: upstream.run for name, upstream in survey.upstreams.items()}
    about_runs = overlapped(
        lambda seen: notices.of_run(ledger, seen, by_run[seen.run.name], read.get(seen.run.name)), runs
    )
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


def _is_readable(seen: Seen) -> bool:
    return seen.absent or not seen.trouble


def _rows(survey: Survey, live: Mapping[Key, Verdict]) -> dict[str, list[ItemStatus]]:
    """A run that reads another's outputs is judged after that one."""
    ledger, depths = survey.ledger, chains.depths(survey.upstreams)
    remembered: dict[tuple[str, int | None], dict[Iteration, Record]] = {}
    for record in ledger.records.values():
        remembered.setdefault((record.run, record.target_tp), {})[record.iteration] = record
    by_run: dict[str, list[ItemStatus]] = {name: [] for name in survey.runs}
    count = 0
    for depth in range(max(depths.values(), default=0) + 1):
        runs = [seen for name, seen in survey.runs.items() if depths.get(name, 0) == depth and _is_readable(seen)]
        cases: list[ItemFacts] = []
        found = overlapped(lambda seen: _cases(seen, survey, by_run, remembered, live), runs)
        for seen, of_run in zip(runs, found, strict=True):
            cases += of_run
            count += len(of_run)
            if count > items.MOST_ITEMS:
                raise seen.run.refuse(f"the manifest has more than the limit of {items.MOST_ITEMS} items", "Split it.")
        for index, case in enumerate(cases):
            if case.record and orphans.has_moved(ledger, case.record, case.item):
                orphans.let_go(ledger, ledger.records.pop(case.item.key), ())
                cases[index] = replace(case, record=None)
        for row in item_states.rows_of(cases):
            by_run[row.item.run.name].append(row)
        for run in (seen.run for seen in runs):
            if run.keep:
                by_run[run.name] = retention.applied(by_run[run.name], run.keep)
    return _with_surplus_explained(survey, by_run)


def _with_surplus_explained(survey: Survey, by_run: Mapping[str, list[ItemStatus]]) -> dict[str, list[ItemStatus]]:
    """A run whose input cannot be listed may need any of the outputs there."""
    readers = dict(chains.unread(survey.upstreams, by_run))
    blind = {one.run.name: name for name, one in survey.upstreams.items() if not _is_readable(survey.runs[name])}

    def explained(row: ItemStatus) -> ItemStatus:
        row = retention.explained(row, readers.get(row.item.key) or blind.get(row.item.run.name))
        return replace(row, skipped=item_states.is_accepted(row))

    return {name: [explained(row) if row.surplus else row for row in rows] for name, rows in by_run.items()}


def _cases(
    seen: Seen,
    survey: Survey,
    by_run: Mapping[str, list[ItemStatus]],
    remembered: _Remembered,
    live: Mapping[Key, Verdict],
) -> list[ItemFacts]:
    """The wanted items, and those that the ledger or a folder on disk tells of. Oldest first."""
    run, saves, upstream = seen.run, seen.saves, survey.upstreams.get(seen.run.name)
    by_degree = {one.target_tp: dict(remembered.get((run.name, one.target_tp), {})) for one in run.variants}
    outputs = {degree: _outputs_on_disk(run, degree) for degree in by_degree}
    converted = {at for records in by_degree.values() for at, record in records.items() if record.made_output}
    converted = converted.union(*outputs.values())
    history = rollbacks.observe(run, saves, seen.tracked, survey.ledger.saves.get(run.name, {}), converted)
    if history:
        survey.ledger.saves[run.name] = history
    rollback = rollbacks.rollback_of(history, seen.tracked)
    before = by_run[upstream.run.name] if upstream else []
    awaited = chains.awaited(run, upstream, before) if upstream else {}
    if upstream and upstream.each and before:
        rollback = before[0].rollback
    newest = next((order(at) for at in sorted(saves, key=order, reverse=True) if saves[at].finished), -2)
    unconverted = {at for at, record in history.items() if record.wanted}
    if run.iterations == "latest":  # a later save takes the place of one that is gone
        unconverted = {at for at in unconverted if at > newest and at not in rollback.possible}
    found = []
    for variant in run.variants:
        records = by_degree[variant.target_tp]
        wanted = _wanted(Item(run, variant, 0), seen, records, awaited, rollback)
        if run.output.uses("iteration"):
            known = {*records, *outputs[variant.target_tp], *unconverted}
            iterations, holder = wanted.union(items.admitted(run, known)), None
        else:
            lost: set[Iteration] = {max(unconverted)} if unconverted and run.iterations == "latest" else set()
            iterations, holder = _for_fixed_output(Item(run, variant, 0), lost or wanted, records)
        backlog = _backlog_since(run, history, {*converted, *(at for at in records if records[at].was_tried)}, rollback)
        latest = max((order(at) for at in wanted if at in saves and saves[at].finished), default=None)
        for at in iterations:
            item, record = Item(run, variant, at), history.get(order(at))
            case = ItemFacts(
                item=item,
                save=saves.get(at),
                record=records.get(at),
                live=live.get(item.key),
                wanted=at in wanted,
                newest=newest,
                superseded=holder is not None and at != holder,
                rollback=rollback,
                seen=record,
                was_seen=at in unconverted,
                waiting_since=(backlog if at == latest else None) or (record.saved_at if record else None),
                is_chained=upstream is not None,
                awaits=awaited.get(at),
            )
            found.append(case)
    return sorted(found, key=lambda case: order(case.item.iteration))


def _outputs_on_disk(run: Run, target_tp: int | None) -> list[Iteration]:
    values = {"run": run.name, "target_tp": target_tp}
    return run.output.iterations(run.manifest.parent, values) if run.output.uses("iteration") else []


def _wanted(
    like: Item, seen: Seen, records: Mapping[Iteration, Record], awaited: Collection[Iteration], rollback: Rollback
) -> set[Iteration]:
    """`latest` does not go back to an older save because the one that it has converted is gone."""
    wanted = items.selected(seen.run, seen.saves)
    if seen.run.iterations != "latest":
        return wanted if seen.run.words else wanted.union(items.admitted(seen.run, awaited))
    newest = max(map(order, wanted), default=-2)
    later = [at for at in awaited if order(at) >= newest]
    for at, record in records.items() if wanted else ():
        is_later = record.ending in ("done", "after-failed") and order(at) > newest and at not in rollback.possible
        if is_later and (not record.skipped or storage.exists(replace(like, iteration=at).output)):
            later.append(at)
    return {max(later, key=order)} if later else wanted


def _backlog_since(
    run: Run, history: Mapping[int, SaveRecord], tried: Collection[Iteration], rollback: Rollback
) -> float | None:
    """With `latest` or `keep`, each save takes the place of one that waited. This is when the first of them came."""
    if run.words or not (run.keep or run.iterations == "latest"):
        return None
    last = max((order(at) for at in tried if at not in rollback.possible), default=None)
    since = [at for at in history if (last is None or at > last) and at not in rollback.possible]
    records = [history[order(at)] for at in items.admitted(run, since)]
    # Saves that were there before the manifest have not been waiting for it.
    times = [record.seen_at if last is None else record.saved_at for record in records if record.seen_at]
    return min(times, default=None)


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
        if record.undeletable and not row.surplus:
            record = replace(record, undeletable="")
        if row.item.key in ledger.records or record.ending or record.had_output:
            is_noted = record.open or record.output == row.item.spelt_output
            ledger.put(record if is_noted else replace(record, output=row.item.spelt_output))
    listed, runs = {row.item.key for row in survey.rows}, [seen.run for seen in survey.runs.values()]
    for record in [record for record in ledger.records.values() if record.key not in listed and not record.open]:
        seen = survey.runs.get(record.run)
        if not (seen and seen.trouble and not seen.absent):
            orphans.let_go(ledger, record, runs)
            if not _may_matter_again(record, seen):
                del ledger.records[record.key]
    named = {normal(row.item.output) for row in survey.rows} if ledger.strays else set()
    survey.strays = orphans.remaining(ledger, named)
    _remember_wanted_saves(survey)
    _apply_skips(survey)


def _remember_wanted_saves(survey: Survey) -> None:
    """So that one which the trainer deletes is missed."""
    ledger = survey.ledger
    unconverted = [row for row in survey.rows if not (row.is_sound or row.superseded or row.state == "pruned")]
    present = {row.item.key[:2] for row in unconverted if row.has_source and row.wanted}
    listed = {row.item.key[:2] for row in unconverted}
    for name, history in list(ledger.saves.items()):
        if name in survey.runs and _is_readable(survey.runs[name]):
            wanted = {at for at, one in history.items() if (name, at) in (listed if one.wanted else present)}
            flipped = {
                at: replace(one, wanted=at in wanted) for at, one in history.items() if one.wanted != (at in wanted)
            }
            ledger.saves[name] = history | flipped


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
