"""Publishing to a branch on the Hub: each file is written to a temporary one and uploaded, and one commit shows all."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ckptjobs import storage
from ckptjobs.core import VERSION
from ckptjobs.core.errors import Busy, Refusal, log, some
from ckptjobs.engine import receipt
from ckptjobs.engine.plan import File, Unit
from ckptjobs.engine.publisher import Check, Copy, Publisher, Share, Stage
from ckptjobs.engine.receipt import Receipt
from ckptjobs.engine.replace import Audit, Deletable, OutputExists, Replacement
from ckptjobs.engine.staging import require_space
from ckptjobs.storage import hub
from ckptjobs.storage.location import Url
from ckptjobs.storage.objects import caching

_ABOUT_THE_REPOSITORY = re.compile(r"\.gitattributes|README\.md|LICEN[CS]E[\w.-]*")
"""These may be on a branch beside our files. Where they are the user's, they stay as they are."""
_ANOTHER_BRANCH = "Choose another branch."

_PUBLIC_TEXTS = {"to", "format", "dtype", "lora", "quantize", "model_type", "origin_commit", "iteration"}
"""The keys of a receipt's options and details whose texts are our own words, and not the user's."""


def _without_texts(values: Mapping[str, Any]) -> dict[str, Any]:
    """Any other text may hold a path, a user's name or a host."""
    return {key: one for key, one in values.items() if isinstance(one, int | float) or key in _PUBLIC_TEXTS}


def _for_the_public(made: Receipt) -> Receipt:
    details = _without_texts(made.details)
    if made.details.get("origin_commit") and "origin" in made.details:  # then it is a Hub id
        details["origin"] = made.details["origin"]
    source = replace(made.source, path="")
    return replace(made, options=_without_texts(made.options), source=source, details=details)


class _TemporaryFile:
    """It has no name, so not even a kill leaves it behind."""

    def __init__(self, stack: ExitStack) -> None:
        self.file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def append(self, data: memoryview) -> None:
        self.file.write(data)

    def close(self) -> None:
        self.file.flush()


class HubPublisher(Publisher[Url]):
    def __init__(self, output: Url) -> None:
        super().__init__(output)
        self.repository, self.branch, inside = hub.Address.of(output)
        if inside:
            fix = "Write it as hf://org/name@branch, with no slash in the branch's name."
            raise Refusal(output, "an output on the Hub is a whole branch", fix)

    def heal(self) -> None:
        """A commit lands whole or not at all."""

    def holds_only_leftovers(self) -> bool:
        return all(map(_ABOUT_THE_REPOSITORY.fullmatch, storage.names(self.output)))

    def require_allowed(self, replacement: Replacement) -> None:
        with caching():
            self.look(replacement)

    def look(self, replacement: Replacement) -> tuple[hub.Snapshot | None, set[str]]:
        """The branch, and those of its files that must stay. Call it inside `caching()`, so that it sees one commit."""
        now = hub.snapshot(self.output)
        self.require_private(now or hub.snapshot(self.output, "main"), replacement)
        if now is None:
            return None, set()
        written, audit = receipt.read(self.output, checked=True), Audit()

        def changes(names: Sequence[str]) -> str:
            if written is None:
                return f"ckptjobs did not write these files: {some(names)}"
            return audit.changes(self.output, written, {name: now.files[name] for name in names})

        theirs = {name for name in now.files if _ABOUT_THE_REPOSITORY.fullmatch(name) and changes([name])}
        others = sorted(now.files.keys() - theirs)
        if others and written and not replacement.force:
            raise OutputExists(self.output, "this branch holds an output", f"Pass {replacement.flag} to replace it.")
        if others and (why := changes(others)):
            raise Refusal(self.output, f"this branch is not replaced, because {why}", _ANOTHER_BRANCH)
        return now, theirs

    def require_private(self, found: hub.Snapshot | None, replacement: Replacement) -> None:
        if found and not found.is_private and not replacement.public:
            fix = "Pass --public to publish the model to everyone, or name a private repository."
            raise Refusal(self.output, "this repository is public", fix)

    @contextmanager
    def staged(self, key: str, share: Share = None, *, checked: bool = False) -> Iterator[Stage]:
        """Nothing is claimed: the commit names its parent. The Hub itself skips what an earlier job has uploaded."""
        if share or checked:
            cause = "one task writes an output on the Hub, and it cannot be verified before its commit"
            raise Refusal(self.output, cause, "Leave out `slurm.tasks` and `verify`, or publish from a folder.")
        yield _HubStage(self)


class _HubStage(Stage):
    def __init__(self, publisher: HubPublisher) -> None:
        self._publisher, self._api = publisher, HfApi()
        self._output, self._repository, self._branch = publisher.output, publisher.repository, publisher.branch
        self._additions: list[CommitOperationAdd] = []
        self._checksums: dict[str, str] = {}
        self._open_files = ExitStack()

    def unfinished(self, units: Sequence[Unit]) -> list[Unit]:
        return list(units)

    def prepare(self, units: Sequence[Unit], replacement: Replacement) -> None:
        require_space(Path(tempfile.gettempdir()), max(file.size for unit in units for file in unit))
        if hub.snapshot(self._output) is None:
            self._make_branch(replacement)
        with caching():
            parent, self._theirs = self._publisher.look(replacement)
        if parent is None:
            raise Refusal(self._output, "the Hub does not show the branch that was just made", _ANOTHER_BRANCH)
        self._parent = parent

    def _make_branch(self, replacement: Replacement) -> None:
        """A branch would start at `main`, and show those weights as its own. Ours start at the first commit."""
        api, output, repository = self._api, self._output, self._repository
        if hub.snapshot(output, "main") is None:
            hub.asking(output, lambda: api.create_repo(repository, private=True, exist_ok=True))
        if self._branch == "main":
            return
        first = hub.asking(output, lambda: api.list_repo_commits(repository))[-1].commit_id
        start = hub.snapshot(output, first)
        self._publisher.require_private(start, replacement)
        inherited = [name for name in (start.files if start else ()) if not _ABOUT_THE_REPOSITORY.fullmatch(name)]
        if inherited:
            cause = f"a new branch would not start empty: the repository's first commit has {some(inherited)}"
            raise Refusal(output, cause, f"Push an empty branch first, made by `git switch --orphan {self._branch}`.")
        hub.asking(output, lambda: api.create_branch(repository, branch=self._branch, revision=first, exist_ok=True))

    def write(self, units: Sequence[Unit], copy: Copy) -> None:
        for file in (file for unit in units for file in unit):
            if file.name in self._theirs:
                log.info("%s: the branch keeps its own %s", self._output, file.name)
                continue
            with self._open_files:
                copy([(file,)])
                if file.name in self._checksums:
                    self._upload(file.name, self._temporary.file)

    def partial(self, file: File) -> _TemporaryFile:
        self._temporary = _TemporaryFile(self._open_files)
        return self._temporary

    def finish(self, unit: Unit, checksums: Sequence[str]) -> None:
        self._checksums[unit[0].name] = checksums[0]

    def _upload(self, name: str, file: Any) -> None:
        def upload() -> CommitOperationAdd:
            file.seek(0)
            addition = CommitOperationAdd(name, file)
            self._api.preupload_lfs_files(self._repository, [addition], revision=self._branch)
            return addition

        addition = hub.asking(self._output, upload)
        if addition.path_or_fileobj:  # it was not uploaded, as the Hub wants a small file inside the commit
            file.seek(0)
            addition.path_or_fileobj = file.read()
        self._additions.append(addition)

    def _entry(self, addition: CommitOperationAdd) -> dict[str, Any]:
        size = addition.upload_info.size
        times = receipt.times_of(hub.large_file_status(size, addition.upload_info.sha256.hex()))
        return {"size": size, "xxh128": self._checksums[addition.path_in_repo], **({"times": times} if times else {})}

    def publish(self, units: Sequence[Unit], draft: Receipt, replacement: Replacement, check: Check | None) -> Receipt:
        made = _for_the_public(replace(draft, files={one.path_in_repo: self._entry(one) for one in self._additions}))
        gone = sorted(self._parent.files.keys() - self._theirs - made.files.keys() - {receipt.NAME})
        last = CommitOperationAdd(receipt.NAME, made.encoded())
        operations: list[CommitOperationAdd | CommitOperationDelete] = [*self._additions, last]
        operations += map(CommitOperationDelete, gone)
        step = "" if made.source.iteration is None else f" of iteration {made.source.iteration}"

        def commit() -> None:
            """A try that got no answer may have landed."""
            if not self._has_landed(made, replacement):
                self._api.create_commit(
                    self._repository,
                    operations,
                    commit_message=f"ckptjobs {VERSION}: {made.job}{step}",
                    revision=self._branch,
                    parent_commit=self._parent.commit,
                )

        try:
            hub.asking(self._output, commit)
        except OSError:
            if not self._has_landed(made, replacement):
                raise
        return made

    def _has_landed(self, made: Receipt, replacement: Replacement) -> bool:
        with caching():
            now = hub.snapshot(self._output)
            if now and now.commit == self._parent.commit:
                self._publisher.require_private(now, replacement)
                return False
            has_all = now is not None and now.files.keys() >= {*made.files, receipt.NAME}
            if has_all and storage.read_bytes(self._output / receipt.NAME) == made.encoded():
                return True
        fix = "Run the same command again. What was uploaded is not sent twice."
        raise Busy(self._output, "someone else changed this branch while the job was running", fix)

    def delete_output(self, deletable: Deletable) -> None:
        raise Refusal(self._output, "nothing on the Hub is deleted", "Delete the branch yourself.")
