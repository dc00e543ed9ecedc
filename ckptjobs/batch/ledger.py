"""What receipts cannot say: job ids, attempts, reasons, and what was pruned or skipped.

STATE_DIR/MANIFEST/
    ledger.json    written whole, by the one command that holds `lock/`
    lock/          claims on the ledger
    live/          a claim for each attempt that `ckptjobs run` is making
    logs/BATCH/    submitit's files, and the note in which each job says how it ended

Jobs never write the ledger, so a node needs no lock, and `status` needs none either.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from ckptjobs.batch.items import Key
from ckptjobs.batch.manifest import Manifest
from ckptjobs.core import storage
from ckptjobs.core.claim import Claim
from ckptjobs.core.errors import Refusal
from ckptjobs.core.receipt import Iteration

VERSION = 1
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

    def write(self, path: Path) -> None:
        _rewrite(path, vars(self))

    @staticmethod
    def read(path: Path) -> "Note | None":
        try:
            return Note(**json.loads(storage.read_bytes(path)))
        except (FileNotFoundError, ValueError, TypeError):
            return None


@dataclass(frozen=True)
class Record:
    """An item's latest attempt."""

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
    owes_after: bool = False
    ending: Ending | None = None
    reason: str = ""
    failures: int = 0
    skipped: str = ""
    """The basis on which the user accepted the item as it is."""
    pruned: bool = False
    pruned_source: str = ""
    """The source's fingerprint when the item was pruned. Another save of that iteration is a new model."""

    @property
    def key(self) -> Key:
        return self.run, self.iteration, self.target_tp

    @property
    def open(self) -> bool:
        return bool(self.attempt) and not self.ending

    def closed(self, note: Note) -> "Record":
        basis = note.basis or self.basis
        return replace(self, ending=note.ending, reason=note.reason, failures=note.failures, basis=basis)


def note_path(logs: Path, attempt: str, share: int | None = None) -> Path:
    return logs / (f"{attempt}.json" if share is None else f"{attempt}-{share}.json")


def _rewrite(path: Path, value: object) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        storage.write_flushed(partial, json.dumps(value).encode())
        storage.rename(partial, path)
    except BaseException:
        storage.remove_file(partial)
        raise
    storage.flush_folder(path.parent)


class Ledger:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.live = manifest, manifest.state / "live"
        self._path = manifest.state / "ledger.json"
        self._claim: Claim | None = None
        self.records: dict[Key, Record] = self._read()
        self._saved = dict(self.records)

    @classmethod
    @contextmanager
    def locked(cls, manifest: Manifest) -> Iterator["Ledger"]:
        """The ledger, for writing. It is saved at the end of the block, unless the block raises."""
        with Claim(manifest.state / "lock", manifest.path, patience=_PATIENCE) as claim:
            ledger = cls(manifest)
            ledger._claim = claim
            yield ledger
            ledger.save()

    def logs(self, batch: str) -> Path:
        return self.manifest.state / "logs" / batch

    def put(self, *records: Record) -> None:
        self.records.update((record.key, record) for record in records)

    def save(self) -> None:
        assert self._claim, "only a locked ledger is written"
        if self.records != self._saved:
            self._claim.require_held()
            owner = os.path.relpath(self.manifest.path, storage.real(self.manifest.state))
            _rewrite(
                self._path, {"version": VERSION, "manifest": owner, "items": list(map(vars, self.records.values()))}
            )
            self._saved = dict(self.records)

    def _read(self) -> dict[Key, Record]:
        try:
            data = json.loads(storage.read_bytes(self._path))
            if data["version"] != VERSION:
                cause = f"this ledger has version {data['version']}, and we know {VERSION}"
                raise Refusal(self._path, cause, "Upgrade ckptjobs.")
            owner = storage.real(self.manifest.state / data["manifest"])
            records = TypeAdapter(list[Record]).validate_python(data["items"])
        except FileNotFoundError:
            storage.require_no_dangling_link(self.manifest.state)
            return {}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            what = error.errors()[0]["msg"] if isinstance(error, ValidationError) else repr(error)
            fix = "Restore it, or delete it: finished outputs are known by their receipts, but pruned ones come back."
            raise Refusal(self._path, f"this ledger is damaged ({what})", fix) from None
        if owner != self.manifest.path and storage.exists(owner):
            raise Refusal(self._path, f"this is the ledger of {owner}", "Give each manifest its own `state_dir`.")
        return {record.key: record for record in records}
