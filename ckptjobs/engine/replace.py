"""Which folders may be replaced or deleted: what our receipt lists, unchanged, or else one checkpoint and no more."""

import re
import stat
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.engine import copier, receipt
from ckptjobs.engine.receipt import Receipt
from ckptjobs.storage.location import Location, absolute, is_within
from ckptjobs.storage.store import Status

ELSEWHERE = "Choose another output folder."

Entries = Mapping[str, Status]
Deletable = Callable[[Location], Entries]
"""Gives all that the old output holds, in the folder where it now lies, or refuses if any of it must stay."""


class OutputExists(Refusal, FileExistsError):
    """The output folder is not empty, and the job was not told to replace it."""


class Audit:
    """Finds what a user added to an output or edited in it. It may be asked again, also after the folder has moved."""

    def __init__(self) -> None:
        self._proved: dict[tuple[str, str], list[int]] = {}
        """(name, checksum) -> the times of a large file when it was read and found to have that checksum."""

    def changes(self, folder: Location, written: Receipt, entries: Entries) -> str:
        """In words, or empty if there are none. A file that was removed is no loss, and so no change."""
        folders = {str(parent) for name in written.files for parent in PurePosixPath(name).parents}
        added, listed = [], []
        for name, entry in entries.items():
            if stat.S_ISREG(entry.st_mode) and name in written.files:
                listed.append(name)
            elif stat.S_ISDIR(entry.st_mode):
                if name not in folders:
                    added.append(f"{name}/")
            elif name != receipt.NAME or not stat.S_ISREG(entry.st_mode):
                added.append(name)
        if added:
            return f"these were added to it: {some(added)}"
        with ThreadPoolExecutor(copier.default_workers()) as pool:
            intact = list(pool.map(lambda name: self._is_intact(folder, name, written.files[name]), listed))
        edited = [name for name, same in zip(listed, intact, strict=True) if not same]
        return f"these files were edited: {some(edited)}" if edited else ""

    def _is_intact(self, folder: Location, name: str, noted: Mapping[str, Any]) -> bool:
        now = storage.fresh_status(folder / name)
        if now is None or now.st_size != noted["size"]:
            return False
        times = receipt.times_of(now)
        if times and times in (noted.get("times"), self._proved.get((name, noted["xxh128"]))):
            return True
        if receipt.file_checksum(folder / name) != noted["xxh128"]:
            return False
        if times:
            self._proved[name, noted["xxh128"]] = times
        return True


def require_apart(output: Location, inputs: Iterable[Location]) -> None:
    """Refuse an output, given by its real path, that is an input or holds one."""
    if not storage.exists(output):
        return
    inputs = list(dict.fromkeys(inputs))
    real_parents = {parent: storage.real(parent) for parent in {path.parent for path in inputs}}
    for path in inputs:
        named = absolute(real_parents[path.parent] / path.name)
        target = storage.real(named) if storage.is_link(named) else named
        if is_within(named, output) or is_within(target, output):
            raise Refusal(output, f"this output is, or holds, the job's input {path}", ELSEWHERE)


@dataclass(frozen=True)
class Replacement:
    """What a job may delete to put its output in place."""

    output: Location
    force: bool
    flag: str
    names: Collection[str]
    """The files about to be written."""
    patterns: Sequence[str]
    """`Plan.replaces`."""
    sources: Sequence[Location]
    """The input folders."""
    public: bool = False
    """The output may be one that everyone can read."""
    _audit: Audit = field(default_factory=Audit)

    def deletable(self, folder: Location) -> Entries:
        """All that the old output holds, or a refusal if any of it must stay. `folder` is where it is now."""
        if not storage.is_dir(folder):
            raise Refusal(self.output, "this output is a file, not a folder", ELSEWHERE)
        if not self.force:
            if storage.names(folder):
                fix = f"Pass {self.flag} to replace it."
                raise OutputExists(self.output, "this output exists and is not empty", fix)
            return {}
        written = receipt.read(folder, checked=True)
        if written is None:
            return self._lone_checkpoint(folder)
        entries = storage.entries_under(folder)
        if changes := self._audit.changes(folder, written, entries):
            fix = "Only what ckptjobs wrote is deleted. Move those away, or choose another output folder."
            raise Refusal(self.output, f"this output is not replaced, because {changes}", fix)
        return entries

    def _lone_checkpoint(self, folder: Location) -> Entries:
        """A folder that someone else wrote must be one checkpoint of the format that takes its place."""
        if not storage.names(folder):
            return {}
        for source in self.sources:
            if is_within(self.output, storage.real(source)):
                raise Refusal(self.output, f"this output is a part of the input {source}", ELSEWHERE)
        entries = storage.entries_under(folder)
        files = [name for name, entry in entries.items() if not stat.S_ISDIR(entry.st_mode)]
        groups = {name: self._groups(name) for name in files}
        known = [found for found in groups.values() if found is not None]
        iterations = sorted({found["iteration"] for found in known if found.get("iteration")}, key=natural)
        strays = [name for name in files if groups[name] is None and name not in self.names]
        if len(iterations) > 1:
            cause = f"this output is a run with several iterations: {some(iterations)}"
        elif strays:
            cause = f"this output holds files that are no part of such a checkpoint: {some(strays)}"
        elif files and not any(found.get("weights") for found in known):
            cause = f"this output is no checkpoint: it has no weights, only {some(files)}"
        else:
            return entries
        fix = "Move the rest away, or choose another output folder."
        raise Refusal(self.output, cause, f"{self.flag} replaces one checkpoint and nothing more. {fix}")

    def _groups(self, name: str) -> dict[str, str] | None:
        """Those of the first pattern that matches the name."""
        matches = (re.fullmatch(pattern, name) for pattern in self.patterns)
        return next((match.groupdict() for match in matches if match), None)
