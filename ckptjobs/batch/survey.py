"""The state of every item, from the sources, the receipts, the ledger and Slurm. Nothing is changed here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ckptjobs.batch import items, provenance, retention, slurm
from ckptjobs.batch.items import Item, Key
from ckptjobs.batch.ledger import Ledger, Note, Record, note_path
from ckptjobs.batch.manifest import Run
from ckptjobs.batch.provenance import Published
from ckptjobs.batch.settings import Keep
from ckptjobs.core import claim, exits, receipt, storage
from ckptjobs.core.errors import Refusal
from ckptjobs.core.receipt import Iteration
from ckptjobs.trainers.runs import Save, order

State = Literal["waiting", "pending", "queued", "running", "done", "failed", "refused", "missed", "stale", "pruned"]
BAD = ("failed", "refused", "missed")


@dataclass(frozen=True)
class Verdict:
    state: State
    reason: str = ""
    start: Literal["now", "on --retry", "never"] = "never"


@dataclass(frozen=True)
class Row:
    item: Item
    save: Save | None
    record: Record
    published: Published | None
    verdict: Verdict
    skipped: bool
    surplus: bool = False
    """It has an output that `keep` lets go."""

    @property
    def state(self) -> State:
        return self.verdict.state

    @property
    def alarming(self) -> bool:
        return self.state in BAD and not self.skipped

    @property
    def given_up(self) -> bool:
        """No job will come for it."""
        return self.state == "pruned" or (self.state == "missed" and self.skipped)

    def due(self, retry: bool) -> bool:
        return self.verdict.start != "never" if retry else self.verdict.start == "now" and not self.skipped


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
    live = _settle(ledger)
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
            survey.rows += _under_keep(rows, run.keep) if run.keep else rows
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


def _settle(ledger: Ledger) -> dict[Key, Verdict]:
    """Close the attempts that are over, and give the state of the others."""
    unsettled = [record for record in ledger.records.values() if record.open]
    local = claim.live_roles(ledger.live) if any(not record.lane for record in unsettled) else set()
    try:
        queue, silence = slurm.queue(ledger.manifest) if any(record.lane for record in unsettled) else {}, ""
    except slurm.SlurmError as error:
        queue, silence = {}, f"as last known, because {error}"
    live, lost = {}, []
    for record in unsettled:
        jobs = [queue[job] for job in record.jobs if record.lane and job in queue and queue[job].alive]
        if running := [job for job in jobs if not job.waiting]:
            live[record.key] = Verdict("running", f"on {', '.join(sorted({job.detail for job in running}))}")
        elif jobs:
            live[record.key] = Verdict("queued", "" if jobs[0].detail == "None" else f"Slurm: {jobs[0].detail}")
        elif not record.lane and record.attempt in local:
            live[record.key] = Verdict("running", "under `ckptjobs run`")
        else:
            note = Note.read(note_path(ledger.logs(record.batch), record.attempt))
            if record.lane and silence and (not note or note.ending in ("failed", "after-failed")):
                live[record.key] = Verdict("queued", silence)
            elif note and not (note.ending == "failed" and record.lane):
                ledger.put(record.closed(note))
            else:
                lost.append((record, note))
    if forgotten := [record.jobs[-1] for record, _ in lost if record.lane and record.jobs[-1] not in queue]:
        queue |= slurm.history(ledger.manifest, forgotten)
    for record, note in lost:
        job = queue.get(record.jobs[-1]) if record.lane else None
        ledger.put(record.closed(_last_word(record, note, job)))
    return live


def _last_word(record: Record, note: Note | None, job: slurm.Job | None) -> Note:
    """How an attempt ended whose job left no note, or one from before it was requeued."""
    if job and job.state in ("CANCELLED", "PREEMPTED"):
        return Note("interrupted", f"job {record.jobs[-1]} was {job.state.lower()}", (note or record).failures)
    if job and job.state == "COMPLETED":  # a network file system may show us the note late
        return Note("done")
    how = f"as {job.state}" if job and not job.alive else "without a word"
    return note or Note("failed", f"the job ended {how}; see its log", record.failures + 1)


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
    for item in sorted(found, key=lambda item: order(item.iteration)):
        save, record = saves.get(item.iteration), ledger.records.get(item.key) or Record(*item.key)
        is_wanted, published = item.iteration in wanted, None
        known = is_wanted or item.key in ledger.records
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


def _under_keep(rows: Sequence[Row], keep: Keep) -> list[Row]:
    """One run's rows, with the outputs marked that `keep` lets go, and no conversion due that it would delete."""
    series: dict[int | None, dict[int, Row]] = {}
    for row in rows:
        if isinstance(row.item.iteration, int):
            series.setdefault(row.item.variant.target_tp, {})[row.item.iteration] = row
    judged = {}
    for by_iteration in series.values():
        steps = [_step(iteration, row) for iteration, row in by_iteration.items()]
        done = {at for at, row in by_iteration.items() if row.state == "done" and _has_own_output(row)}
        coming = {at for at, row in by_iteration.items() if row.state in ("queued", "running") or row.due(retry=False)}
        for iteration in retention.displaced(keep, steps, done | coming):
            row = by_iteration[iteration]
            judged[row.item.key] = _soon_displaced(row)
        for iteration in retention.displaced(keep, steps, done):
            row = by_iteration[iteration]
            judged[row.item.key] = _displaced(row)
    return [judged.get(row.item.key, row) for row in rows]


def _step(iteration: int, row: Row) -> retention.Step:
    saved_by = row.save.saved_at if row.save else None
    if saved_by is None and row.published:
        written = storage.status(row.item.output / receipt.NAME)
        saved_by = written.st_mtime if written else None
    return retention.Step(iteration, saved_by, has_source=row.save is not None and row.save.finished)


def _has_own_output(row: Row) -> bool:
    return row.published is not None and row.published.own


def _awaits_conversion(row: Row) -> bool:
    return row.state == "stale" or (row.verdict.start == "now" and not row.published)


def _soon_displaced(row: Row) -> Row:
    if not _awaits_conversion(row):
        return row
    return replace(row, verdict=Verdict("waiting", "later iterations will fill `keep`, unless one of them fails"))


def _displaced(row: Row) -> Row:
    if row.state in ("done", "stale") and _has_own_output(row):
        return replace(row, verdict=Verdict(row.state, row.verdict.reason), surplus=True)
    if _awaits_conversion(row):
        return replace(row, verdict=Verdict("pruned", "later iterations fill `keep`"))
    return row
