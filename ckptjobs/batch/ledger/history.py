"""What has happened, a JSON line for each event, in a file for each month. It outlives ledger entries and sources."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, log
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.streams import overlapped

VERSION = 1


@dataclass(frozen=True)
class Event:
    """The end of an attempt, which has an `attempt`; or a pruning, a skip, or a trouble that a survey found."""

    time: float
    run: str
    iteration: Iteration | None
    target_tp: int | None
    what: str
    reason: str = ""
    seconds: float | None = None
    attempt: str = ""
    batch: str = ""
    jobs: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, Iteration | None, int | None]:
        return self.run, self.iteration, self.target_tp


def _bytes(path: Path) -> bytes:
    try:
        return storage.read_bytes(path)
    except FileNotFoundError:
        return b""


def extended(folder: Path, events: Iterable[Event]) -> dict[Path, bytes]:
    """Each month's file that the events belong in -> what it is to hold."""
    files: dict[Path, list[bytes]] = {}
    for event in events:
        path = folder / time.strftime("%Y-%m.jsonl", time.gmtime(event.time))
        if path not in files:
            files[path] = _bytes(path).splitlines()
        files[path].append(json.dumps({"version": VERSION, **vars(event)}).encode())
    return {path: b"\n".join([*lines, b""]) for path, lines in files.items()}


def _of_our_version(line: bytes, path: Path) -> object:
    data = json.loads(line)
    if data["version"] > VERSION:
        raise Refusal(path, f"this history has version {data['version']}, and we know {VERSION}", "Upgrade ckptjobs.")
    return data


def _months(folder: Path) -> list[Path]:
    return [folder / name for name in storage.names(folder) if name.endswith(".jsonl") and not name.startswith(".")]


def _events(path: Path, mentioning: bytes = b"") -> list[Event]:
    """Lines that lack these bytes are not parsed."""
    adapter, events = TypeAdapter(Event), []
    for number, line in enumerate(_bytes(path).splitlines(), 1):
        try:
            if mentioning in line and line.strip():
                events.append(adapter.validate_python(_of_our_version(line, path)))
        except (ValueError, KeyError, TypeError, RecursionError):
            log.warning("%s, line %d: this is damaged, and is left out", path, number)
    return events


def in_order(events: Iterable[Event]) -> list[Event]:
    """Oldest first. A command that was killed before it wrote the ledger leaves an attempt's end here twice."""
    distinct: dict[object, Event] = {}
    for event in events:
        distinct.setdefault((event.attempt, event.batch) if event.attempt else event, event)
    return sorted(distinct.values(), key=lambda event: event.time)


def read(folder: Path, unwritten: Sequence[Event]) -> list[Event]:
    written = [event for month in overlapped(_events, _months(folder)) for event in month]
    return in_order([*written, *unwritten])


def of_run(folder: Path, run: str, iteration: Iteration | None) -> Iterator[list[Event]]:
    """Each month's events of the run, or of that iteration, from the newest month back."""
    fields = {"run": run} if iteration is None else {"run": run, "iteration": iteration}
    mention = json.dumps(fields)[1:-1].encode() + b","
    return (_events(path, mention) for path in reversed(_months(folder)))
