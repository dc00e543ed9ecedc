"""What receipts cannot say: job ids, attempts, reasons, and what was pruned or skipped.

STATE_DIR/MANIFEST/
    ledger.json    written whole, by the one command that holds `lock/`
    history/       what has happened, written under the same lock
    lock/          claims on the ledger
    links/         claims on each `link`
    live/          a claim for each attempt that `ckptjobs run` is making
    logs/BATCH/    submitit's files, and the note in which each job says how it ended

Jobs never write the ledger, so a node needs no lock, and `status` never waits for one.
"""

import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from ckptjobs import storage
from ckptjobs.batch import clock
from ckptjobs.batch.ledger import history
from ckptjobs.batch.ledger.history import Event
from ckptjobs.batch.manifest import Manifest
from ckptjobs.batch.manifest.contents import SaveDigest
from ckptjobs.batch.manifest.items import Key
from ckptjobs.core.errors import Busy, Refusal
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.claim import Claim

VERSION = 1
TASK_FORMAT = 1
"""A queued job holds a pickle of `Task`. Raise this when a class in it moves or changes."""
BATCH_TIME = "%Y%m%d-%H%M%S"
_PATIENCE = 600

Ending = Literal["done", "refused", "different", "failed", "after-failed", "interrupted"]
"""`failed` is a machine's failure, and counts against `retries`. `interrupted` is nobody's fault, and does not."""


@dataclass(frozen=True)
class Note:
    """How an attempt ended."""

    ending: Ending
    reason: str = ""
    failures: int = 0
    basis: str = ""
    """`Item.basis` as the job found it, which may be long after it was submitted."""
    began: float = 0
    ended: float = 0
    contents: str = ""
    saved_at: float | None = None
    proof: str = ""
    """These three are `Record`'s."""
    setback: str = ""
    """Why the last failed try failed."""
    alerted: str = ""

    def write(self, path: Path) -> None:
        rewrite(path, json.dumps(vars(self)).encode())

    @staticmethod
    def read(path: Path) -> "Note | None":
        try:
            return Note(**json.loads(storage.read_bytes(path)))
        except (FileNotFoundError, ValueError, TypeError):
            return None


@dataclass(frozen=True)
class Record:
    """An item's latest attempt, and what else must be remembered of it. Each field has a default, and is stored
    only if it differs from that, so releases read each other's ledgers."""

    run: str
    iteration: Iteration
    target_tp: int | None
    attempt: str = ""
    """Goes into the receipt, which ties `after` to one published output."""
    basis: str = ""
    """`Item.basis` when the attempt began."""
    batch: str = ""
    """Its folder under `logs/`."""
    jobs: tuple[str, ...] = ()
    """The last one publishes."""
    lane: str = ""
    """A digest of the Slurm settings; empty for `ckptjobs run`. Jobs in one lane share a `max_parallel`."""
    held: bool = False
    """Slurm has the jobs, but has not yet been told to let them start."""
    on_hold: bool = False
    """The manifest asks for a hold, which is the user's to lift."""
    owes_after: bool = False
    ending: Ending | None = None
    reason: str = ""
    failures: int = 0
    skipped: str = ""
    """The basis on which the user accepted the item as it is."""
    skipped_at: float = 0
    pruned: bool = False
    pruned_source: str = ""
    """The source's fingerprint when the item was pruned. Another save of that iteration is a new model."""
    began: float = 0
    """When the attempt was submitted, or once it has ended, when its job began."""
    ended: float = 0
    output: str = ""
    """As the manifest spelt it, so that it is found after the manifest has changed."""
    had_output: bool = False
    contents: str = ""
    saved_at: float | None = None
    """These two are of the source that was last tried or pruned."""
    proof: str = ""
    """`SaveDigest.proof`, which saves reading a touched source again."""
    same_options: str = ""
    """The same for options that differ from the receipt's only in where the origin is."""
    skipped_like: str = ""
    """`skipped` without file times."""
    forced: bool = False
    """`redo` wants it converted, whatever its output."""
    pinned: bool = False
    """`redo` asked for it although `keep` has no place for it."""
    alerted: str = ""
    """The state of which the history and `on_failure` have been told."""
    undeletable: str = ""
    """Why `keep` could not delete the output."""
    user: int | None = None
    cluster: str = ""
    """Who submitted the jobs, and where. Others may be unable to see them."""
    task_format: int = 0

    @property
    def key(self) -> Key:
        return self.run, self.iteration, self.target_tp

    @property
    def open(self) -> bool:
        return bool(self.attempt) and not self.ending

    @property
    def was_tried(self) -> bool:
        return bool(self.attempt or self.ending or self.skipped)

    @property
    def made_output(self) -> bool:
        """It has had an output, which `keep` did not delete."""
        return not self.pruned and (self.had_output or self.ending in ("done", "after-failed"))

    @property
    def source(self) -> SaveDigest | None:
        is_known = self.contents or self.pruned_source
        return SaveDigest(self.pruned_source, self.contents, self.saved_at) if is_known else None

    @property
    def seconds(self) -> float | None:
        return round(max(0, self.ended - self.began), 1) if self.began and self.ended and self.jobs else None

    def closed(self, note: Note) -> "Record":
        record = replace(self, ending=note.ending, reason=note.reason, failures=note.failures, alerted=note.alerted)
        record = replace(record, began=note.began or self.began, ended=note.ended or clock.now())
        if note.contents:
            record = replace(record, contents=note.contents, saved_at=note.saved_at, proof=note.proof)
        still_forced = self.forced and note.ending not in ("done", "after-failed")
        return replace(record, basis=note.basis or self.basis, forced=still_forced)

    def event(self, what: str, reason: str) -> Event:
        """That of this attempt."""
        return Event(
            self.ended or self.began, *self.key, what, reason, self.seconds, self.attempt, self.batch, self.jobs
        )


@dataclass(frozen=True)
class RunRecord:
    """What is remembered of a run as a whole."""

    run: str
    pattern: str = ""
    """A digest of the `input` that found it, if it was found."""
    stars: tuple[str, ...] = ()
    """What each `*` of that stood for."""
    since: float = 0
    """From when `max_age` counts while there is no output."""
    skipped: tuple[str, ...] = ()
    alerted: tuple[str, ...] = ()
    """These two hold the tokens of notices."""


@dataclass(frozen=True)
class SaveRecord:
    """A finished save that a run has had. It is remembered after the trainer has deleted it."""

    iteration: int
    input: str
    """A digest of the `input` that it was found under."""
    fingerprint: str = ""
    samples: tuple[str, ...] = ()
    """`contents.sample` of each save that the iteration has had."""
    saved_at: float = 0
    seen_at: float = 0
    wanted: bool = False
    """The manifest asks for it, and it has not been converted."""
    left_behind: bool = False
    """A lower iteration was saved after it."""
    shown_by: int | None = None
    """That iteration, if it is sure that the run was rolled back."""


def _stored(record: Record | RunRecord | SaveRecord) -> dict[str, Any]:
    values = vars(record)
    return {field.name: values[field.name] for field in fields(record) if values[field.name] != field.default}


def log_paths(logs: Path, jobs: Iterable[str]) -> list[str]:
    """The log of each job, as submitit names it."""
    return [f"{logs}/{job}_0_log.out" for job in jobs]


def note_path(logs: Path, attempt: str, share: int | None = None) -> Path:
    return logs / (f"{attempt}.json" if share is None else f"{attempt}-{share}.json")


def rewrite(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        storage.write_flushed(partial, data)
        storage.rename(partial, path)
    except BaseException:
        storage.remove_file(partial)
        raise
    storage.flush_folder(path.parent)


class Ledger:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.live = manifest, manifest.state / "live"
        self._path, self._history = manifest.state / "ledger.json", manifest.state / "history"
        self._claim: Claim | None = None
        self.records: dict[Key, Record] = {}
        self.runs: dict[str, RunRecord] = {}
        self.strays: dict[str, Record] = {}
        """Outputs that the manifest made and no longer names, by `Record.output`."""
        self.saves: dict[str, dict[int, SaveRecord]] = {}
        """By run and iteration. A run's table is replaced, and never changed."""
        self._events: list[Event] = []
        self._read()
        self._saved, self._saves_as_read = self._state(), dict(self.saves)
        self._migrate()

    @classmethod
    @contextmanager
    def locked(cls, manifest: Manifest, patience: float = _PATIENCE) -> Iterator["Ledger"]:
        """The ledger, for writing. It is saved at the end of the block, unless the block raises."""
        with Claim(manifest.state / "lock", manifest.path, patience=patience) as claim:
            ledger = cls(manifest)
            ledger._claim = claim
            yield ledger
            ledger.save()

    def remember_saves(self) -> None:
        """Store the saves that this unlocked ledger has seen, and nothing else.

        Only the owner writes, and not while another command has the lock: that one sees the saves too.
        """
        if self.saves == self._saves_as_read:
            return
        with suppress(Busy, OSError):
            home = storage.status(self.manifest.state) or storage.status(self.manifest.path)
            if home and home.st_uid == os.getuid():
                with Ledger.locked(self.manifest, patience=0) as stored:
                    if stored.saves == self._saves_as_read:
                        stored.saves = self.saves

    def logs(self, batch: str) -> Path:
        return self.manifest.state / "logs" / batch

    def put(self, *records: Record) -> None:
        self.records.update((record.key, record) for record in records)

    def close(self, record: Record, note: Note) -> None:
        record = record.closed(note)
        self.put(record)
        setback = f"at try {note.failures + 1}, after: {note.setback}" if note.setback else ""
        self._events.append(record.event(note.ending, note.reason or setback))

    def run(self, name: str) -> RunRecord:
        return self.runs.get(name) or RunRecord(name)

    def put_run(self, record: RunRecord) -> None:
        self.runs[record.run] = record
        if record == RunRecord(record.run):
            del self.runs[record.run]

    def tell(self, key: tuple[str, Iteration | None, int | None], what: str, reason: str = "") -> None:
        """Add to the history something other than an attempt."""
        self._events.append(Event(clock.now(), *key, what, reason))

    def events(self) -> list[Event]:
        return history.read(self._history, self._events)

    def attempts_by_month(self, run: str, iteration: Iteration | None) -> Iterator[list[Event]]:
        """A run's, or one iteration's. The newest month comes first, and a month is read only when it is asked for."""
        for events in chain([self._events], history.of_run(self._history, run, iteration)):
            yield [one for one in events if one.attempt and one.run == run and iteration in (None, one.iteration)]

    def _state(self) -> tuple[object, ...]:
        return dict(self.records), dict(self.runs), dict(self.strays), dict(self.saves)

    def save(self) -> None:
        assert self._claim, "only a locked ledger is written"
        if self._events:
            self._claim.require_held()
            storage.make_folder(self._history)
            for path, data in history.extended(self._history, self._events).items():
                rewrite(path, data)
            self._events = []
        if self._state() != self._saved:
            self._claim.require_held()
            owner = os.path.relpath(self.manifest.path, storage.real(self.manifest.state))
            stored = {"version": VERSION, "manifest": owner, "items": list(map(_stored, self.records.values()))}
            stored |= {
                "runs": list(map(_stored, self.runs.values())),
                "strays": list(map(_stored, self.strays.values())),
                "saves": {run: list(map(_stored, saves.values())) for run, saves in self.saves.items()},
            }
            rewrite(self._path, json.dumps(stored).encode())
            self._saved = self._state()

    def _migrate(self) -> None:
        """Fill in what the first release did not store: an attempt's time and its line in the history."""
        for record in list(self.records.values()):
            if record.ending and not record.ended:
                with suppress(ValueError, OverflowError):
                    self.put(dated := replace(record, ended=time.mktime(time.strptime(record.batch[:15], BATCH_TIME))))
                    self._events.append(dated.event(record.ending, record.reason))

    def _read(self) -> None:
        try:
            data = json.loads(storage.read_bytes(self._path))
            if data["version"] != VERSION:
                cause = f"this ledger has version {data['version']}, and we know {VERSION}"
                raise Refusal(self._path, cause, "Upgrade ckptjobs.")
            owner = storage.real(self.manifest.state / data["manifest"])
            records = TypeAdapter(list[Record])
            self.put(*records.validate_python(data["items"]))
            self.strays = {record.output: record for record in records.validate_python(data.get("strays", []))}
            self.runs = {run.run: run for run in TypeAdapter(list[RunRecord]).validate_python(data.get("runs", []))}
            saves = TypeAdapter(dict[str, list[SaveRecord]]).validate_python(data.get("saves", {}))
            self.saves = {run: {save.iteration: save for save in found} for run, found in saves.items()}
        except FileNotFoundError:
            storage.require_no_dangling_link(self.manifest.state)
            return
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            what = error.errors()[0]["msg"] if isinstance(error, ValidationError) else repr(error)
            fix = "Restore it, or delete it: finished outputs are known by their receipts, but pruned ones come back."
            raise Refusal(self._path, f"this ledger is damaged ({what})", fix) from None
        if owner != self.manifest.path and storage.exists(owner):
            raise Refusal(self._path, f"this is the ledger of {owner}", "Give each manifest its own `state_dir`.")
