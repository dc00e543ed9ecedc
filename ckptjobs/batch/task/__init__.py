"""What submitit runs for an item. It stays outside the container, where Slurm's commands and `after` are.

It starts the worker as a child, has the job requeued if the machine fails, switches the link, runs
`after` or `on_failure`, and leaves a note.
A requeued task starts from the top, and what is on disk tells it how far it had come.
"""

import os
import signal
import socket
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import submitit
from submitit.core.utils import UncompletedJobError

from ckptjobs import storage
from ckptjobs.batch import clock, slurm, worker
from ckptjobs.batch.ledger import Ending, Note, Record, log_paths, note_path, provenance
from ckptjobs.batch.ledger.rollbacks import NO_ROLLBACK, Rollback
from ckptjobs.batch.manifest import contents, items
from ckptjobs.batch.manifest.contents import SaveDigest
from ckptjobs.batch.manifest.items import Item
from ckptjobs.batch.status import link
from ckptjobs.batch.status.item_status import brief
from ckptjobs.batch.task import hooks
from ckptjobs.batch.task.launch import PREEMPTED, Launch
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal, Stopped, log
from ckptjobs.engine.publishers import publisher_of
from ckptjobs.storage.claim import Claim
from ckptjobs.trainers.save import order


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
    rollback: Rollback = NO_ROLLBACK
    sbatch_defaults: tuple[tuple[str, str], ...] = ()
    """The user's `SBATCH_*` variables. The job's own `sbatch` did not get them all, and the hooks do."""
    _basis: str = ""
    _source: SaveDigest | None = None
    _proof: str = ""

    def __call__(self) -> None:
        os.environ.update(self.sbatch_defaults)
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
        note = Note.read(self._note) or Note("failed", failures=self.record.failures, began=clock.now())
        while note.ending == "failed":
            note = self._noted(note, *self._try())
            if note.ending == "done":
                note = self._follow_up(note)
            note = replace(note, ended=clock.now())
            note.write(self._note)
            log.info("%s: %s", self.item, f"{note.ending}: {note.reason}" if note.reason else note.ending)
            if note.ending != "failed" or note.failures > self.item.run.slurm.retries:
                return self._alerted(note)
            if not self.live:
                try:
                    slurm.requeue(submitit.JobEnvironment().job_id)
                except slurm.SlurmError as error:
                    log.warning("the next submit will try again, because %s", error)
                break
        return note

    def _noted(self, before: Note, ending: Ending, reason: str) -> Note:
        failures = before.failures + 1 if ending == "failed" and reason != PREEMPTED else before.failures
        reason = brief(" ".join(map(str.strip, reason.splitlines())))
        note = replace(
            before, ending=ending, reason=reason, failures=failures, basis=self._basis, setback=before.reason
        )
        if self._source is None:
            return note
        return replace(note, contents=self._source.contents, saved_at=self._source.saved_at, proof=self._proof)

    def _try(self) -> tuple[Ending, str]:
        try:
            status, ending, reason = worker.judged(self._convert)
        except UncompletedJobError:
            return "failed", "it reached its time limit again and again; raise slurm.time or slurm.tasks"
        if status > 128:
            raise Stopped(status - 128)
        if ending == "failed" and not self.live and self._is_preempted():
            return "failed", PREEMPTED
        return ending, reason

    def _is_preempted(self) -> bool:
        """Its ranks then end in all sorts of ways."""
        return self.item.run.slurm.ranks > 1 and slurm.is_being_preempted(submitit.JobEnvironment().job_id)

    def _convert(self) -> tuple[Ending, str]:
        item, attempt = self.item, self.record.attempt
        publisher_of(storage.real(item.output)).heal()
        published = provenance.read(item)
        if published and published.attempt == attempt:
            return "done", ""
        save = item.locate() if storage.exists(item.run_folder) else None
        self._basis = item.basis(save)
        if not (save and save.finished):
            return "interrupted", "the source was deleted, or is being saved again"
        standing = provenance.standing(item, save, published, self.record)
        if published and not standing.stale:
            return "done", ""
        provenance.require_free(item, published)
        if self._is_overtaken_by(standing.other_iteration):
            return "interrupted", f"iteration {standing.other_iteration} has taken its place"
        provenance.set_aside(item.output, standing.damage, attempt)
        log.info("%s: %s of %s, on %s", item, item.run.job, save.home, socket.gethostname())
        source = SaveDigest(save.fingerprint)
        if self.share is None:
            source = self._source = contents.sight(save, whole=True, known=standing.known)
            self._proof = source.proof(save)
        return Launch(item, save, attempt, self.share, bool(published), on_slurm=not self.live, source=source).run()

    def _is_overtaken_by(self, iteration: object) -> bool:
        """A fixed output goes back to an earlier iteration only after a rollback."""
        item = self.item
        is_later = isinstance(iteration, int) and iteration > order(item.iteration)
        return is_later and item.iteration not in items.selected(item.run, items.sources(item.run))

    def _follow_up(self, done: Note) -> Note:
        """Switch the link and run `after`, if this attempt has published the output."""
        run = self.item.run
        published = provenance.read(self.item) if self.share is None and (run.after or run.link) else None
        if not published or published.attempt != self.record.attempt:
            return done
        try:
            if run.link:
                link.advance(self.item, self.rollback, state=self.logs.parents[1])
        except (Refusal, OSError) as error:
            log.warning("the next submit will try to switch the link, because of this: %s", error)
        return self._run_after(done) if run.after else done

    def _run_after(self, done: Note) -> Note:
        """The note is written first, so a command that is cut short is reported and never run twice."""
        item = self.item
        words = hooks.filled(item.run.after, item.placeholders | {"output": item.output, "results": item.results})

        def failure(how: str) -> Note:
            return replace(
                done, ending="after-failed", reason=f"the output is published, but `after` ({words[0]}) {how}"
            )

        failure("was cut short").write(self._note)
        if isinstance(item.results, Path) and any(word.uses("results") for word in item.run.after):
            storage.make_folder(item.results)
        how = hooks.call(words, self.item.run.manifest.parent)
        return failure(how) if how else done

    def _alerted(self, note: Note) -> Note:
        """Tell `on_failure` of a bad end at once. If that is not noted, the next `run` or `submit` does it."""
        if note.ending in ("done", "interrupted") or self.share is not None or not self.item.run.on_failure:
            return note
        state = "refused" if note.ending == "refused" else "failed"
        (own_log,) = log_paths(self.logs, [submitit.JobEnvironment().job_id])
        values = {"output": self.item.output, "state": state, "reason": note.reason, "log": own_log}
        if hooks.alert(self.item.run, self.item.placeholders | values):
            note = replace(note, alerted=state)
            note.write(self._note)
        return note
