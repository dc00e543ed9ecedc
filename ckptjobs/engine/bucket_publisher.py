"""Publishing to a bucket, which cannot rename: every file is uploaded in parts, and none is completed before all are.

Beside the output, under the prefix .NAME.ckptjobs/:
    claims/        who is at work here
    begun/         for each key, written before our first upload to it: the open uploads there that are not ours
    done/KEY/      a note for each finished unit, with its checksums, uploads and figures
    new/KEY/       a whole copy of the output, only if it must be checked before it is published
    journal.json   while the output is being changed: the objects that are going, and those that are coming
"""

import json
import re
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from ckptjobs import storage
from ckptjobs.core.errors import Difference, Refusal, log
from ckptjobs.engine import receipt, staging
from ckptjobs.engine.parts import PartSender, PartStream
from ckptjobs.engine.plan import Figures, File, Unit
from ckptjobs.engine.publisher import Check, Publisher, Share, Stage
from ckptjobs.engine.receipt import Receipt
from ckptjobs.engine.replace import ELSEWHERE, Deletable, Entries, Replacement
from ckptjobs.storage.bucket import Upload
from ckptjobs.storage.claim import Claim
from ckptjobs.storage.location import Url, relative
from ckptjobs.storage.streams import at_once, together

_JOURNAL = "journal.json"

_OPENED_FIRST = (
    r"(.*/)?([^/]*\.index\.json|\.metadata)",
    r".*/((adapter_)?config|metadata)\.json",
    r"((adapter_)?config|metadata)\.json|latest(_checkpointed_iteration\.txt)?",
    re.escape(receipt.NAME),
)
"""What tells a loader that a checkpoint is there. These appear in this order, after all other files."""


def _waves(names: Collection[str]) -> list[list[str]]:
    """The names in the order in which they appear. Those of one list may do so together."""
    waves: list[list[str]] = [[] for _ in range(len(_OPENED_FIRST) + 1)]
    for name in names:
        matching = (number for number, pattern in enumerate(_OPENED_FIRST, 1) if re.fullmatch(pattern, name))
        waves[next(matching, 0)].append(name)
    return waves


def _objects(entries: Entries) -> Entries:
    return {name: entry for name, entry in entries.items() if stat.S_ISREG(entry.st_mode)}


def _digest(name: str) -> str:
    return xxh3_64_hexdigest(name.encode())


def _read(note: Url) -> Any:
    return json.loads(storage.read_bytes(note))


class _Finished(NamedTuple):
    checksum: str
    upload: Upload
    figures: Figures


class BucketPublisher(Publisher[Url]):
    def __init__(self, output: Url) -> None:
        super().__init__(output)
        self.bucket = storage.bucket_of(output)
        self.work = output.with_name(staging.work_name(output))

    def heal(self) -> None:
        """Deleted objects cannot be put back. The next job finishes what the journal describes."""

    def has_work_left(self) -> bool:
        return storage.exists(self.work)

    def holds_only_leftovers(self) -> bool:
        return self.are_leftovers(storage.entries_under(self.output))

    def are_leftovers(self, entries: Entries) -> bool:
        """Whether each object is one that a stopped job was deleting, or had put there."""
        found = _objects(entries)
        if not found or receipt.NAME in found:
            return not found
        try:
            journal = _read(self.work / _JOURNAL)
        except FileNotFoundError:
            return False

        def is_ours(name: str) -> bool:
            if journal["going"].get(name) == [found[name].st_mtime_ns, found[name].st_ctime_ns]:
                return True
            return name in journal["coming"] and self.bucket.tag_of(self.output / name) == journal["coming"][name]

        return all(at_once(is_ours, found))

    def deletable(self, deletable: Deletable) -> Entries:
        entries = storage.entries_under(self.output)
        return _objects(entries if self.are_leftovers(entries) else deletable(self.output))

    def require_allowed(self, replacement: Replacement) -> None:
        if not self.output.key:
            raise Refusal(self.output, "this output is a whole bucket", "Name a prefix inside it.")
        is_object, _ = together(lambda: storage.is_file(self.output), lambda: self.deletable(replacement.deletable))
        if is_object:
            raise Refusal(self.output, "this output is an object, not a prefix", ELSEWHERE)

    @contextmanager
    def staged(self, key: str, share: Share = None, *, checked: bool = False) -> Iterator[Stage]:
        """Finished units outlive a signal, a kill and a server's failure, but not a refusal or a failed check."""
        key = f"{key}c" if checked else key
        with ExitStack() as stack:
            claim = stack.enter_context(staging.claim_on(self.work, self.output, key, share))
            stage = _BucketStage(self, key, claim, checked)
            may_resume = True
            try:
                yield stage
                may_resume = False
            except (Refusal, Difference):
                may_resume = False
                raise
            finally:
                stage.sender.close()
                try:
                    if not share:  # the run that publishes tidies up after the tasks
                        stage.tidy(may_resume)
                    stack.close()
                except (OSError, Refusal) as error:
                    log.warning("%s: not cleared away, and left for the next job: %s", self.work, error)
                    with suppress(OSError, Refusal):
                        stack.close()


class _BucketStage(Stage):
    def __init__(self, publisher: BucketPublisher, key: str, claim: Claim, checked: bool) -> None:
        self._publisher, self._claim, self._key = publisher, claim, key
        self._bucket, self._output, self._work = publisher.bucket, publisher.output, publisher.work
        self._copy = self._work / "new" / key if checked else None
        self._found = _objects(storage.entries_under(self._work))
        self._streams: dict[str, PartStream] = {}
        self._finished: dict[str, _Finished] = {}
        self._placed: set[str] = set()
        """The finished files that a stopped job has completed already."""
        self._has_looked = self._is_settled = False
        self.sender = PartSender(self._bucket)

    def _path(self, name: str) -> Url:
        return (self._copy or self._output) / name

    def _note(self, unit: Unit) -> str:
        return f"done/{self._key}/{_digest(unit[0].name)}"

    def unfinished(self, units: Sequence[Unit]) -> list[Unit]:
        at_once(self._take_over, [unit for unit in units if self._note(unit) in self._found])
        self._has_looked = True
        return [unit for unit in units if unit[0].name not in self._finished]

    def _take_over(self, unit: Unit) -> None:
        """The bucket's lifecycle rule may have aborted an upload since it was noted."""
        notes = _read(self._work / self._note(unit))
        noted = {name: _Finished(checksum, Upload(**upload), figures) for name, checksum, upload, figures in notes}
        placed = {name for name in noted if self._bucket.tag_of(self._path(name)) == noted[name].upload.tag}
        if all(noted[name].upload.id in self._bucket.open_uploads(self._path(name)) for name in noted.keys() - placed):
            self._finished |= noted
            self._placed |= placed

    def prepare(self, units: Sequence[Unit], replacement: Replacement) -> None:
        at_once(self._note_begun, [self._path(file.name) for unit in units for file in unit])

    def _note_begun(self, path: Url) -> None:
        """A kill can come before we hear an upload's id. So any upload that this note does not list is ours."""
        note = f"begun/{_digest(path.key)}"
        if note not in self._found:
            begun = {"path": relative(path, self._output), "others": self._bucket.open_uploads(path)}
            self._bucket.put(self._work / note, json.dumps(begun).encode())

    def partial(self, file: File) -> PartStream:
        self._streams[file.name] = PartStream(self.sender, self._path(file.name), file.size)
        return self._streams[file.name]

    def finish(self, unit: Unit, checksums: Sequence[str]) -> None:
        uploads = {file.name: self._streams.pop(file.name).upload for file in unit}
        finished = {
            file.name: _Finished(checksum, uploads[file.name], file.figures())
            for file, checksum in zip(unit, checksums, strict=True)
        }
        for name in uploads if self._copy else ():
            self._bucket.delete(self._path(name))
            self._bucket.complete(self._path(name), uploads[name])
        note = [(name, one.checksum, asdict(one.upload), one.figures) for name, one in finished.items()]
        self._bucket.put(self._work / self._note(unit), json.dumps(note).encode())
        self._finished |= finished

    def figures(self, units: Sequence[Unit]) -> Figures:
        return {name: numbers for one in self._finished.values() for name, numbers in one.figures.items()}

    def publish(self, units: Sequence[Unit], draft: Receipt, replacement: Replacement, check: Check | None) -> Receipt:
        files = [file for unit in units for file in unit]
        uploads, placed = {name: one.upload for name, one in self._finished.items()}, self._placed
        if self._copy:
            assert check
            self._write_receipt(self._copy, draft, files)
            check(self._copy)
            uploads, placed = dict(at_once(self._upload_copy, files)), set()
        old = self._publisher.deletable(replacement.deletable)
        self._begin_change(old, uploads, staying=placed)
        for wave in _waves(uploads.keys() - placed):
            at_once(lambda name: self._bucket.complete(self._output / name, uploads[name]), wave)
        made = self._write_receipt(self._output, draft, files)
        self._is_settled = True
        return made

    def _upload_copy(self, file: File) -> tuple[str, Upload]:
        self._note_begun(self._output / file.name)
        return file.name, self._bucket.upload_copy(self._path(file.name), file.size, self._output / file.name)

    def _write_receipt(self, folder: Url, draft: Receipt, files: Sequence[File]) -> Receipt:
        def entry(file: File) -> tuple[str, dict[str, Any]]:
            return file.name, receipt.file_entry(folder / file.name, file.size, self._finished[file.name].checksum)

        _, entries = together(self._claim.require_held, lambda: at_once(entry, files))
        made = replace(draft, files=dict(entries))
        self._bucket.put(folder / receipt.NAME, made.encoded())
        return made

    def _begin_change(self, old: Entries, coming: Mapping[str, Upload], staying: Collection[str] = ()) -> None:
        """Write the journal, and delete the old objects."""
        self._claim.require_held()
        self._is_settled = False
        journal = {
            "going": {name: [entry.st_mtime_ns, entry.st_ctime_ns] for name, entry in old.items()},
            "coming": {name: upload.tag for name, upload in coming.items()},
        }
        self._bucket.put(self._work / _JOURNAL, json.dumps(journal).encode())
        self._delete([name for name in old if name not in staying])

    def _delete(self, names: Collection[str]) -> None:
        """First those that a loader opens first."""
        for wave in reversed(_waves(names)):
            at_once(self._bucket.delete, [self._output / name for name in wave])

    def delete_output(self, deletable: Deletable) -> None:
        self._begin_change(self._publisher.deletable(deletable), {})
        self._is_settled = True

    def discard_leftovers(self) -> None:
        if _JOURNAL not in self._found:
            return
        entries = _objects(storage.entries_under(self._output))
        if self._publisher.are_leftovers(entries):
            self._delete(entries)
            entries = {}
        self._is_settled = not entries or receipt.NAME in entries

    def tidy(self, may_resume: bool) -> None:
        """Abort our uploads and delete our notes, but for those that the same command can take over."""
        if may_resume and not self._has_looked:
            return
        _, entries = together(self._claim.require_held, lambda: storage.entries_under(self._work))
        kept = {one.upload.id for one in self._finished.values()} if may_resume else set()
        staying = ["claims/", "begun/"]
        if kept:
            staying += [f"done/{self._key}/", f"new/{self._key}/"]
        if not self._is_settled:
            staying.append(_JOURNAL)

        def clear(name: str) -> None:
            if name.startswith("begun/"):
                self._abort_uploads(self._work / name, kept)
            elif not name.startswith(tuple(staying)):
                self._bucket.delete(self._work / name)

        at_once(clear, _objects(entries))

    def _abort_uploads(self, note: Url, kept: Collection[str]) -> None:
        begun = _read(note)
        path = self._output / begun["path"]
        ours = set(self._bucket.open_uploads(path)).difference(begun["others"])
        for upload_id in ours.difference(kept):
            self._bucket.abort(path, upload_id)
        if ours.isdisjoint(kept):
            self._bucket.delete(note)
