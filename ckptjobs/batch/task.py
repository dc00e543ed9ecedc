"""What submitit runs for an item. It stays outside the container, where Slurm's commands and `after` are.

It starts the worker as a child, has the job requeued if the machine fails, runs `after`, and leaves a note.
A requeued task starts from the top, and what is on disk tells it how far it had come.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import submitit
from submitit.core.utils import UncompletedJobError

from ckptjobs.batch import provenance, slurm, worker
from ckptjobs.batch.items import Item
from ckptjobs.batch.launch import Launch, how_it_ended
from ckptjobs.batch.ledger import Ending, Note, Record, note_path
from ckptjobs.core import exits, staging, storage
from ckptjobs.core.claim import Claim
from ckptjobs.core.errors import Stopped, log


@contextmanager
def outside_any_job() -> Iterator[None]:
    """Hide this job's variables, which would confuse one that is started from here, but not the way to the cluster."""
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
    values = {name: os.environ[name] for name in kept if name in os.environ}
    with submitit.helpers.clean_env():
        os.environ.update(values)
        yield


def sharing_claim(live: Path, attempt: str) -> Claim:
    return Claim(live, live, role=attempt, shares_with=lambda role: True)


@dataclass
class Task(submitit.helpers.Checkpointable):
    item: Item
    record: Record
    logs: Path
    share: int | None = None
    """Which of `slurm.tasks` this is. The task without a share publishes."""
    live: Path | None = None
    """Under `ckptjobs run`, the folder of claims that show a task to be alive."""
    _basis: str = ""

    def __call__(self) -> None:
        storage.raise_open_file_limit()
        with exits.as_a_program():
            try:
                with sharing_claim(self.live, self.record.attempt) if self.live else nullcontext():
                    note = self._carry_out()
            except (Stopped, KeyboardInterrupt):
                log.info("%s: stopped by a signal; the files that were finished are kept", self.item)
                sys.exit(128 + signal.SIGTERM)
        if note.ending != "done":
            sys.exit(exits.REFUSED if note.ending == "refused" else exits.FAILED)  # so that Slurm shows a failure

    @property
    def _note(self) -> Path:
        return note_path(self.logs, self.record.attempt, self.share)

    def _carry_out(self) -> Note:
        note = Note.read(self._note) or Note("failed", failures=self.record.failures)
        while note.ending == "failed":
            ending, reason = self._try()
            failures = note.failures + 1 if ending == "failed" else note.failures
            note = Note(ending, " ".join(map(str.strip, reason.splitlines())), failures, self._basis)
            if ending == "done" and self._owes_after():
                note = self._run_after(note)
            note.write(self._note)
            log.info("%s: %s", self.item, f"{note.ending}: {note.reason}" if note.reason else note.ending)
            if note.ending != "failed" or note.failures > self.item.run.slurm.retries:
                break
            if not self.live:
                try:
                    slurm.requeue(submitit.JobEnvironment().job_id)
                except slurm.SlurmError as error:
                    log.warning("the next submit will try again, because %s", error)
                break
        return note

    def _try(self) -> tuple[Ending, str]:
        try:
            status, ending, reason = worker.judged(self._convert)
        except UncompletedJobError:
            return "failed", "it reached its time limit again and again; raise slurm.time or slurm.tasks"
        if status > 128:
            raise Stopped(status - 128)
        return ending, reason

    def _convert(self) -> tuple[Ending, str]:
        item, attempt = self.item, self.record.attempt
        staging.heal(storage.real(item.output))
        published = provenance.read(item)
        if published and published.attempt == attempt:
            return "done", ""
        save = item.locate()
        self._basis = item.basis(save)
        if not (save and save.finished):
            return "interrupted", "the source was deleted, or is being saved again"
        if published and not published.stale(item, save):
            return "done", ""
        provenance.require_free(item, published)
        log.info("%s: %s of %s, on %s", item, item.run.job, save.home, socket.gethostname())
        return Launch(item, save, attempt, self.share, replacing=bool(published), on_slurm=not self.live).run()

    def _owes_after(self) -> bool:
        published = provenance.read(self.item) if self.share is None and self.item.run.after else None
        return bool(published and published.attempt == self.record.attempt)

    def _run_after(self, done: Note) -> Note:
        """The note is written first, so a command that is cut short is reported and never run twice."""
        words = [word.fill(self.item.placeholders | {"output": self.item.output}) for word in self.item.run.after]

        def failure(how: str) -> Note:
            return Note("after-failed", f"the output is published, but `after` ({words[0]}) {how}")

        failure("was cut short").write(self._note)
        try:
            with outside_any_job():
                status = subprocess.run(words, cwd=self.item.run.manifest.parent, stdin=subprocess.DEVNULL).returncode
        except OSError as error:
            return failure(f"cannot start: {error.strerror}")
        return failure(how_it_ended(status)) if status else done
