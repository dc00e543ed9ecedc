"""The work folder beside an output, where units are written, remembered, and finally renamed into place.

.NAME.ckptjobs/
    claims/      who is at work here
    KEY/new/     finished files; KEY names the source, the options and the plan
    KEY/done/    a note for each finished unit, with its checksums
    KEY/partial/ files being written, under names that no other process uses
    old/         the output being replaced, between the two renames
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from ckptjobs.core.claim import Claim
from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.plan import File, Unit


def work_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.ckptjobs")


def flush_folder(folder: str | Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Staging:
    def __init__(self, output: Path, key: str, role: str, claim: Claim) -> None:
        self._output, self._work, self._claim, self._role = output, work_folder(output), claim, role
        self._home = self._work / key
        self.new = self._home / "new"
        self._partial = self._home / "partial" / role / uuid.uuid4().hex[:8]

    def tidy(self, keep_units: bool) -> None:
        """Undo what a kill between the two renames left, and clear away the work of other plans and dead jobs."""
        _put_back(self._output)
        with suppress(FileNotFoundError):
            (self._work / "old").rename(self._work / f"trash-{uuid.uuid4().hex[:8]}")  # `old` is never a mere part
        for entry in self._work.iterdir():
            if entry.name not in ("claims", "old") and not (keep_units and entry == self._home):
                shutil.rmtree(entry, ignore_errors=True)
        shutil.rmtree(self._home / "partial" / ("" if self._role == "sole" else self._role), ignore_errors=True)

    def _note(self, unit: Unit) -> Path:
        return self._home / "done" / xxh3_64_hexdigest(os.fsencode(unit[0].name))

    def checksums(self, unit: Unit) -> list[str] | None:
        """Those of a unit that is finished, by this process or an earlier one."""
        with suppress(FileNotFoundError, ValueError):
            noted: list[str] = json.loads(self._note(unit).read_bytes())
            if len(noted) == len(unit) and all((self.new / file.name).stat().st_size == file.size for file in unit):
                return noted
        return None

    def partial(self, file: File) -> Path:
        self._claim.require_held()
        path = self._partial / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def finish(self, unit: Unit, checksums: Sequence[str]) -> None:
        self._claim.require_held()
        for file in unit:
            (self.new / file.name).parent.mkdir(parents=True, exist_ok=True)
            (self._partial / file.name).rename(self.new / file.name)
        self._note(unit).parent.mkdir(exist_ok=True)
        self._note(unit).write_text(json.dumps(checksums))  # a note that is cut short counts as none

    def publish(self) -> None:
        for folder, _, _ in os.walk(self.new):
            flush_folder(folder)
        self._claim.require_held()
        if self._output.exists():
            self._output.rename(self._work / "old")
        self.new.rename(self._output)
        flush_folder(self._output.parent)


@contextmanager
def staged(output: Path, key: str, share: tuple[int, int] | None = None) -> Iterator[Staging]:
    """Claim the output's work folder, alone or as task `share[0]` of `share[1]` that write one plan together.

    Finished units outlive a signal, a kill and a machine's failure, but not a refusal.
    """
    work = work_folder(output)
    team = f"{key}-{share[1]}-" if share else None
    role = f"{team}{share[0]}" if share else "sole"
    made = [parent for parent in work.parents if not parent.exists()]
    claim = Claim(
        work / "claims", output, role=role, shares_with=lambda r: bool(team and r.startswith(team)) and r != role
    )
    try:
        with claim:
            staging = Staging(output, key, role, claim)
            staging.tidy(keep_units=True)
            keep = True
            try:
                yield staging
                keep = bool(share)
            except Refusal:
                keep = bool(share)
                raise
            finally:
                with suppress(OSError, Refusal):
                    claim.require_held()
                    staging.tidy(keep_units=bool(share) or (keep and any(staging.new.parent.glob("done/*"))))
    finally:
        for folder in (work / "claims", work, *made):
            with suppress(OSError):  # each goes only if it is empty
                folder.rmdir()


def _put_back(output: Path) -> None:
    if not output.exists():
        with suppress(FileNotFoundError):
            (work_folder(output) / "old").rename(output)
            log.warning("%s: put back the old output, which a stopped job had moved aside", output)


def heal(output: Path) -> None:
    """Put back an old output that a killed job had moved aside, and leave all else for the next job."""
    work = work_folder(output)
    if (work / "old").exists() and not output.exists():
        with Claim(work / "claims", output):
            _put_back(output)
