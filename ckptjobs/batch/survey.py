"""The state of every item, from the sources, the receipts, the ledger and Slurm. Nothing is changed here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckptjobs.batch import endings, items, provenance, retention
from ckptjobs.batch.items import Item, Key
from ckptjobs.batch.ledger import Ledger, Record
from ckptjobs.batch.manifest import Run
from ckptjobs.batch.provenance import Published
from ckptjobs.batch.rows import BAD, Row, State, Verdict
from ckptjobs.core import exits, storage
from ckptjobs.core.errors import Refusal
from ckptjobs.core.receipt import Iteration
from ckptjobs.trainers.save import Save, order


@dataclass
class Survey:
    ledger: Ledger
    """With the endings that jobs have reported since it was written."""
    rows: list[Row] = field(default_factory=list)
    """In the manifest's order, oldest iteration first."""
    empty: dict[str, Verdict] = field(default_factory=dict)
    """Runs that have no item, or whose folder cannot be read."""

    @property
    def troubles(self) -> set[State]:
        unread = {verdict.state for verdict in self.empty.values() if verdict.state in BAD}
        return unread | {row.state for row in self.rows if row.alarming}

    def due(self, retry: bool) -> list[Row]:
        """What should be started, newest iteration first. Runs with `after` follow, and end with their newest."""
        rows = [row for row in self.rows if row.due(retry)]
        plain = [row for row in rows if not row.item.run.after]
        with_after = [row for row in rows if row.item.run.after]
        return sorted(plain, key=_position, reverse=True) + sorted(with_after, key=_position)

    def of(self, run: str, iteration: Iteration | None) -> list[Row]:
        """The rows that a user names."""
        self.ledger.manifest.require_run(run)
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
    remembered: dict[tuple[str, int | None], set[Iteration]] = {}
    for run_name, iteration, target_tp in ledger.records:
        remembered.setdefault((run_name, target_tp), set()).add(iteration)
    survey = Survey(ledger)
    for run in ledger.manifest.runs.values():
        root, room = items.input_root(run), items.MOST_ITEMS - len(survey.rows)
        try:
            saves, trouble = items.sources(run), None
        except (Refusal, OSError) as error:
            saves, trouble = {}, _trouble(error)
        unreadable = trouble is not None and not _is_absent(root)
        rows = [] if unreadable else list(_rows(run, saves, remembered, ledger, live, room))
        if trouble and all(row.state == "waiting" for row in rows):  # a run that is over and deleted is no trouble
            survey.empty[run.name] = trouble
        elif not rows:
            survey.empty[run.name] = Verdict("waiting", f"no iteration to convert yet in {root}")
        else:
            survey.rows += retention.applied(rows, run.keep) if run.keep else rows
    items.require_own_outputs([row.item for row in survey.rows])
    if only is not None:
        ledger.manifest.require_run(only)
        survey.rows = [row for row in survey.rows if row.item.run.name == only]
        survey.empty = {name: verdict for name, verdict in survey.empty.items() if name == only}
    return survey


def _trouble(error: Refusal | OSError) -> Verdict:
    return Verdict("refused" if exits.is_the_users_to_mend(error) else "failed", str(error).replace("\n", " "))


def _is_absent(path: Path) -> bool:
    """Known to be, that is."""
    try:
        return not storage.exists(path)
    except OSError:
        return False


def _items(
    run: Run, wanted: set[Iteration], remembered: Mapping[tuple[str, int | None], set[Iteration]], room: int
) -> list[Item]:
    """The wanted items, and those that the ledger or a folder on disk tells of. Oldest first."""
    found: list[Item] = []
    for variant in run.variants:
        past = remembered.get((run.name, variant.target_tp), set())
        if run.output.uses("iteration"):
            outputs = run.output.iterations(run.manifest.parent, {"run": run.name, "target_tp": variant.target_tp})
            earlier = items.admitted(run, past.union(outputs))
        else:  # each iteration takes the place of the one before
            earlier = [] if wanted else sorted(past, key=order)[-1:]
        iterations = wanted.union(earlier)
        if len(found) + len(iterations) > room:
            raise run.refuse(f"the manifest has more than the limit of {items.MOST_ITEMS} items", "Split it.")
        found += [Item(run, variant, iteration) for iteration in iterations]
    return sorted(found, key=lambda item: order(item.iteration))


def _rows(
    run: Run,
    saves: Mapping[Iteration, Save],
    remembered: Mapping[tuple[str, int | None], set[Iteration]],
    ledger: Ledger,
    live: Mapping[Key, Verdict],
    room: int,
) -> Iterator[Row]:
    wanted = items.selected(run, saves)
    newest = max((order(at) for at, save in saves.items() if save.finished), default=-2)
    for item in _items(run, wanted, remembered, room):
        save = saves.get(item.iteration)
        record = ledger.records.get(item.key) or Record(*item.key)
        is_wanted = item.iteration in wanted
        known = is_wanted or item.key in ledger.records
        published = None
        try:
            published = provenance.read(item)
            if not (known or (published and published.own and published.run == run.name)):
                continue
            verdict = live.get(item.key) or _judge(item, save, record, published, is_wanted, newest)
        except (Refusal, OSError) as error:
            someone_elses = not known and exits.is_the_users_to_mend(error)
            verdict = None if someone_elses else _trouble(error)
        if verdict:
            skipped = bool(record.skipped) and verdict.state in BAD and (not save or record.skipped == item.basis(save))
            yield Row(item, save, record, published, verdict, skipped)


def _judge(
    item: Item, save: Save | None, record: Record, published: Published | None, wanted: bool, newest: int
) -> Verdict | None:
    """The state of an item that no job is working on, or None if there is no longer anything to say of it."""
    stale = published.stale(item, save) if published else ""
    if published and (not stale or (published.own and not wanted)):
        if published.attempt == record.attempt and record.owes_after and item.run.after and record.ending != "done":
            return _unfinished(item, record, "the output is published, but `after` has not run")
        return Verdict("done", "" if published.own else f"made by {published.manifest}")
    if record.pruned and not published and not (wanted and _saved_again(record, save)):
        return Verdict("pruned")
    if record.ending == "done" and not wanted:
        return None  # its output was removed by hand
    if not save:
        if record.ending or order(item.iteration) < newest:
            return Verdict("missed", "the source was deleted before it was converted")
        return Verdict("waiting", "this iteration has not been saved yet")
    if not save.finished:
        return Verdict("waiting", "the run's tracker has not reached it" if save.ahead else "the save is unfinished")
    provenance.require_free(item, published)
    if record.ending in ("refused", "different", "failed") and record.basis == item.basis(save):
        return _unfinished(item, record, "")
    if stale:
        return Verdict("stale", stale, "now")
    return Verdict("pending", record.reason if record.ending == "interrupted" else "", "now")


def _saved_again(record: Record, save: Save | None) -> bool:
    """Whether a pruned iteration has a new source, as after a rollback."""
    return save is not None and save.finished and record.pruned_source not in ("", save.fingerprint)


def _unfinished(item: Item, record: Record, otherwise: str) -> Verdict:
    if record.ending == "interrupted":
        return Verdict("pending", otherwise, "now")
    if record.ending == "failed" and record.failures <= item.run.slurm.retries:
        return Verdict("failed", f"{record.reason} (it will be tried again)", "now")
    return Verdict("refused" if record.ending == "refused" else "failed", record.reason, "on --retry")
