"""The work folder beside an output, where units are written, remembered, and finally renamed into place.

.NAME.ckptjobs/
    claims/      who is at work here
    KEY/new/     finished files; KEY names the source, the options and the plan
    KEY/done/    a note for each finished unit, with its checksums and figures
    KEY/partial/ files being written, under names that no other process uses
    old/         the output, moved aside for a last check; never deleted under this name
    replaced/    the same once it has passed, until the new output is in place
    trash-ID/    the same while it is being deleted
"""

import errno
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from ckptjobs import storage
from ckptjobs.core.errors import Difference, Refusal, in_units, log
from ckptjobs.engine import receipt
from ckptjobs.engine.plan import Figures, File, Unit, figures_of, unit_size
from ckptjobs.engine.publisher import Check, Publisher, Share, Stage
from ckptjobs.engine.receipt import Receipt
from ckptjobs.engine.replace import ELSEWHERE, Deletable, Entries, Replacement
from ckptjobs.storage.claim import Claim
from ckptjobs.storage.location import Location
from ckptjobs.storage.streams import overlapped

_CLAIMS, _OLD, _REPLACED = "claims", "old", "replaced"
_SOLE = "sole"


def work_name(output: Location) -> str:
    return f".{output.name}.ckptjobs"


def work_folder(output: Path) -> Path:
    return output.with_name(work_name(output))


def require_space(folder: Path, needed: int) -> None:
    usage = storage.retried(lambda: shutil.disk_usage(folder))
    if usage.total and needed > usage.free:  # some network file systems report no size at all
        cause = f"the output needs {in_units(needed)} more, and {in_units(usage.free)} is free"
        raise OSError(errno.ENOSPC, cause, str(folder))


def _token() -> str:
    return uuid.uuid4().hex[:8]


class _Note(NamedTuple):
    checksums: Sequence[str]
    figures: Figures


class Staging(Stage):
    def __init__(self, output: Path, key: str, claim: Claim) -> None:
        self._output, self._work, self._claim, self._role = output, work_folder(output), claim, claim.role
        self._home = self._work / key
        self.new = self._home / "new"
        self._partial = self._home / "partial" / claim.role / _token()

    def tidy(self, keep_units: bool) -> None:
        """Undo what a kill in the middle of publishing left, and clear away the work of other plans and dead jobs."""
        _put_back(self._output)
        left = storage.names(self._work)
        with suppress(FileNotFoundError):  # another task of the same array was quicker
            if _OLD in left:
                self._rescue(self._work / _OLD)
            if _REPLACED in left:
                self._to_trash(_REPLACED)
        for name in storage.names(self._work):
            if name not in (_CLAIMS, _OLD, _REPLACED) and not (keep_units and name == self._home.name):
                with suppress(OSError):  # it may be another user's, and is in nobody's way
                    storage.remove_tree(self._work / name)
        partials = self._home / "partial"
        with suppress(OSError):
            storage.remove_tree(partials if self._role == _SOLE else partials / self._role)

    def has_finished_units(self) -> bool:
        return bool(storage.names(self._home / "done"))

    def _note(self, unit: Unit) -> Path:
        return self._home / "done" / xxh3_64_hexdigest(os.fsencode(unit[0].name))

    def _noted(self, unit: Unit) -> _Note | None:
        """None unless the unit is finished, by this process or an earlier one."""
        try:
            noted = _Note(**json.loads(storage.read_bytes(self._note(unit))))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        for file in unit:
            found = storage.status(self.new / file.name)
            if found is None or found.st_size != file.size:
                return None
        return noted

    def _finished(self, unit: Unit) -> _Note:
        noted = self._noted(unit)
        if noted is None:
            raise OSError(errno.EIO, "this file vanished after it was written", str(self.new / unit[0].name))
        return noted

    def unfinished(self, units: Sequence[Unit]) -> list[Unit]:
        if not self.has_finished_units():
            return list(units)
        return [unit for unit, found in zip(units, overlapped(self._noted, units), strict=True) if found is None]

    def figures(self, units: Sequence[Unit]) -> Figures:
        return {name: numbers for noted in overlapped(self._finished, units) for name, numbers in noted.figures.items()}

    def prepare(self, units: Sequence[Unit], replacement: Replacement) -> None:
        require_space(self._output.parent, sum(map(unit_size, units)))

    def partial(self, file: File) -> Path:
        self._claim.require_held()
        path = self._partial / file.name
        storage.make_folder(path.parent)
        return path

    def finish(self, unit: Unit, checksums: Sequence[str]) -> None:
        self._claim.require_held()
        overlapped(self._move_to_new, unit)
        storage.make_folder(self._note(unit).parent)
        note = _Note(checksums, figures_of(unit))
        self._note(unit).write_text(json.dumps(note._asdict()))  # a note that is cut short counts as none

    def _move_to_new(self, file: File) -> None:
        storage.make_folder((self.new / file.name).parent)
        storage.rename(self._partial / file.name, self.new / file.name)

    def _file_entries(self, unit: Unit) -> list[tuple[str, dict[str, Any]]]:
        return [
            (file.name, receipt.file_entry(self.new / file.name, file.size, checksum))
            for file, checksum in zip(unit, self._finished(unit).checksums, strict=True)
        ]

    def publish(self, units: Sequence[Unit], draft: Receipt, replacement: Replacement, check: Check | None) -> Receipt:
        made = replace(draft, files=dict(chain.from_iterable(overlapped(self._file_entries, units))))
        made.write(self.new)
        if check:
            check(self.new)
        FolderPublisher(self._output).require_allowed(replacement)  # so that it is seldom moved aside and put back
        self._swap(replacement.deletable)
        return made

    def _swap(self, deletable: Deletable) -> None:
        """Put the new output in the old one's place. If this raises midway, `tidy` puts the old one back."""
        inner = [name for name, entry in storage.entries_under(self.new).items() if stat.S_ISDIR(entry.st_mode)]
        overlapped(storage.flush_folder, [self.new / name for name in ("", *inner)])
        replacing = storage.fresh_status(self._output) is not None
        if replacing:
            entries = self._move_aside(deletable)
            storage.rename(self._work / _OLD, self._work / _REPLACED)
        self._claim.require_held()
        storage.rename(self.new, self._output)
        storage.flush_folder(self._output.parent)
        if replacing:
            self._delete(_REPLACED, entries)

    def delete_output(self, deletable: Deletable) -> None:
        self._delete(_OLD, self._move_aside(deletable))

    def _move_aside(self, deletable: Deletable) -> Entries:
        """Check the output once its name no longer leads to it, so that no file can slip in after the check."""
        self._claim.require_held()
        storage.rename(self._output, self._work / _OLD)
        return deletable(self._work / _OLD)

    def _to_trash(self, name: str) -> Path:
        """A folder that may be put back must be whole, so it is renamed before its first file goes."""
        trash = self._work / f"trash-{_token()}"
        storage.rename(self._work / name, trash)
        return trash

    def _delete(self, name: str, entries: Entries) -> None:
        """Delete these entries and no others: a process whose working folder is in there can still make files."""
        trash = self._to_trash(name)
        for inner, entry in reversed(list(entries.items())):
            if stat.S_ISDIR(entry.st_mode):
                storage.remove_if_empty(trash / inner)
            else:
                storage.remove_file(trash / inner)
        # NFS keeps a deleted file under such a name for as long as it is open.
        if any(not Path(file).name.startswith(".nfs") for file in storage.files_under(trash)):
            self._rescue(trash)

    def _rescue(self, folder: Path) -> None:
        place = self._output.with_name(f"{self._output.name}.kept-{_token()}")
        storage.rename(folder, place)
        log.warning("%s: what may be yours of the old output is now in %s", self._output, place)


def claim_on(work: Location, output: Location, key: str, share: Share) -> Claim:
    team = f"{key}-{share[1]}-" if share else ""
    role = f"{team}{share[0]}" if share else _SOLE

    def is_teammate(other: str) -> bool:
        return bool(team) and other.startswith(team) and other != role

    return Claim(work / _CLAIMS, output, role=role, shares_with=is_teammate)


@contextmanager
def staged(output: Path, key: str, share: Share = None) -> Iterator[Staging]:
    """Claim the output's work folder, alone or as task `share[0]` of `share[1]` that write one plan together.

    Finished units outlive a signal, a kill and a machine's failure, but not a refusal or a failed check.
    """
    work = work_folder(output)
    made = [parent for parent in work.parents if not storage.exists(parent)]
    try:
        with claim_on(work, output, key, share) as claim:
            staging = Staging(output, key, claim)
            staging.tidy(keep_units=True)
            may_resume = True
            try:
                yield staging
                may_resume = False
            except (Refusal, Difference):
                may_resume = False
                raise
            finally:
                with suppress(OSError, Refusal):
                    claim.require_held()
                    staging.tidy(keep_units=bool(share) or (may_resume and staging.has_finished_units()))
    finally:
        for folder in (work / _CLAIMS, work, *made):
            with suppress(OSError):
                storage.remove_if_empty(folder)


def _stranded(output: Path) -> Path | None:
    """The old output, if it was moved aside and nothing but an empty folder has taken its place."""
    work = work_folder(output)
    aside = [name for name in storage.names(work) if name in (_OLD, _REPLACED)]
    if aside and not storage.names(output):
        return work / aside[0]
    return None


def _put_back(output: Path) -> bool:
    stranded = _stranded(output)
    if stranded:
        storage.rename(stranded, output)
    return stranded is not None


def heal(output: Path) -> None:
    """Put back an old output that a killed job had moved aside, and leave all else for the next job."""
    if _stranded(output):
        with Claim(work_folder(output) / _CLAIMS, output):
            if _put_back(output):
                log.warning("%s: put back the old output, which a stopped job had moved aside", output)


class FolderPublisher(Publisher[Path]):
    def heal(self) -> None:
        heal(self.output)

    def has_work_left(self) -> bool:
        return storage.exists(work_folder(self.output))

    def require_allowed(self, replacement: Replacement) -> None:
        output = self.output
        if not storage.exists(output):
            parent = next(filter(storage.exists, output.parents))
            if not storage.is_dir(parent):
                raise Refusal(output, f"{parent} is a file, so this folder cannot be made", ELSEWHERE)
        elif os.path.ismount(output):
            raise Refusal(output, "this output is a mount point, which cannot be renamed", "Name a folder inside it.")
        else:
            replacement.deletable(output)

    def staged(self, key: str, share: Share = None, *, checked: bool = False) -> AbstractContextManager[Stage]:
        return staged(self.output, key, share)
