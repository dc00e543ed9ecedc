"""What submitit runs for an item. It stays outside the container, where Slurm's commands and `after` are.

It starts the worker as a child, has the job requeued if the machine fails, runs `after`, and leaves a note.
A requeued task starts from the top, and what is on disk tells it how far it had come.
"""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import submitit

from ckptjobs import jobs
from ckptjobs.batch import container, provenance, slurm, worker
from ckptjobs.batch.items import Item
from ckptjobs.batch.ledger import Ending, Note, Record, note_path
from ckptjobs.core import exits, staging
from ckptjobs.core.claim import Claim
from ckptjobs.core.errors import Stopped, log
from ckptjobs.formats.runs import Save


class _Ended(Exception):
    def __init__(self, ending: Ending, reason: str) -> None:
        self.ending, self.reason = ending, reason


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
        with suppress(ValueError, OSError):  # a checkpoint has a file for each rank, and the worker inherits this
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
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
            note = Note(ending, " ".join(reason.splitlines()), note.failures + (ending == "failed"), self._basis)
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
            status, ending, message = worker.judged(self._convert)
        except _Ended as ended:
            return ended.ending, ended.reason
        except submitit.core.utils.UncompletedJobError:
            return "failed", "it reached its time limit again and again; raise slurm.time or slurm.tasks"
        if status > 128:
            raise Stopped(status - 128)
        return ending, message

    def _convert(self) -> None:
        item, run = self.item, self.item.run
        staging.heal(item.output.resolve())
        published = provenance.read(item)
        if published and published.attempt == self.record.attempt:
            return
        save = item.locate()
        self._basis = item.basis(save)
        if not (save and save.finished):
            raise _Ended("interrupted", "the source was deleted, or is being saved again")
        if published and not published.stale(item, save):
            return
        provenance.require_free(item, published)
        log.info("%s: %s of %s, on %s", item, run.job, save.home, socket.gethostname())
        digest = container.image_digest(run.container) if run.container and self.share is None else None
        order = self._order(save, bool(published), provenance.stamp(item, save, self.record.attempt, digest))
        _supervise([*self._launcher(save), "-m", "ckptjobs.batch.worker", order.text()])

    def _order(self, save: Save, replacing: bool, batch: dict[str, object]) -> worker.Order:
        item, run = self.item, self.item.run
        kind = jobs.options_of(run.job)
        options = dict(item.variant.options)
        if run.container:  # a link in the user's path may have no counterpart inside
            options = {
                name: _real(value) if Path(str(value)) in item.variant.folders else value
                for name, value in options.items()
            }
        options |= {
            kind.input_field: str(self._home(save)),
            kind.output_field: _real(item.output),
            kind.force_field: replacing,
        }
        environment = {"HF_HOME": _real(_hub_home())} if run.container and item.variant.uses_hub else {}
        if self._ranks > 1:
            with socket.socket() as probe:  # this task runs on the job's first node, as rank 0 will
                probe.bind(("", 0))
                port = probe.getsockname()[1]
            environment |= {"MASTER_ADDR": submitit.JobEnvironment().hostnames[0], "MASTER_PORT": str(port)}
            environment |= {"WORLD_SIZE": str(self._ranks), "LOCAL_WORLD_SIZE": str(run.slurm.tasks_per_node)}
        os.umask(umask := os.umask(0o022))
        verify = run.verify.model_dump() if run.verify else None
        share = None if self.share is None else (self.share, run.slurm.tasks)
        return worker.Order(run.job, options, batch, share, verify, environment, umask)

    def _home(self, save: Save) -> Path:
        """The save's folder. Its last names stay as they are, link or not, because they tell the iteration."""
        if not self.item.run.container:
            return save.home
        if save.root and (home := Path(os.path.abspath(save.home))).is_relative_to(os.path.abspath(save.root)):
            return save.root.resolve() / home.relative_to(os.path.abspath(save.root))
        return save.home.resolve()

    @property
    def _ranks(self) -> int:
        return 1 if self.live else self.item.run.slurm.ranks

    def _launcher(self, save: Save) -> list[str]:
        """The words that start Python where the conversion runs."""
        item, box = self.item, self.item.run.container
        words = []
        if self._ranks > 1 or (box and box.runtime == "pyxis"):
            words = ["srun", "--export=ALL", "--kill-on-bad-exit=1", f"--cpus-per-task={item.run.slurm.cpus}"]
            words.append(f"--ntasks={self._ranks}")
        if not box:
            return [*words, sys.executable, "-P", "-u"]
        read = [self._home(save), *(folder.resolve() for folder in item.variant.folders)]
        written = [item.output.resolve().parent, *([_hub_home()] if item.variant.uses_hub else [])]
        for folder in written:
            folder.mkdir(parents=True, exist_ok=True)
        mounts = container.mounts([*([save.root.resolve()] if save.root else []), *read], read, written)
        return [*words, *container.command(box, mounts, self._gpus()), "python", "-I", "-u"]

    def _gpus(self) -> str | None:
        if not self.live:
            return os.environ.get("SLURM_JOB_GPUS")
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
        return chosen if chosen and os.path.exists("/dev/nvidiactl") else None

    def _owes_after(self) -> bool:
        published = provenance.read(self.item) if self.share is None and self.item.run.after else None
        return bool(published and published.attempt == self.record.attempt)

    def _run_after(self, done: Note) -> Note:
        """The note is written first, so a command that is cut short is reported and never run twice."""
        words = [word.fill(self.item.placeholders | {"output": self.item.output}) for word in self.item.run.after]
        Note("after-failed", f"the output is published, but `after` ({words[0]}) was cut short").write(self._note)
        try:
            with outside_any_job():
                status = subprocess.run(words, cwd=self.item.run.manifest.parent, stdin=subprocess.DEVNULL).returncode
        except OSError as error:
            return Note(
                "after-failed", f"the output is published, but `after` ({words[0]}) cannot start: {error.strerror}"
            )
        return (
            Note("after-failed", f"the output is published, but `after` ({words[0]}) {_how(status)}")
            if status
            else done
        )


def _real(path: object) -> str:
    return os.path.realpath(str(path))


def _hub_home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("HF_HOME") or f"{cache}/huggingface").expanduser()


def _how(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _supervise(words: list[str]) -> None:
    """Run the worker, or a worker for each rank, and raise `_Ended` unless all went well."""
    reports: list[tuple[Ending, str]] = []
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as child:
        try:
            for line in child.stdout or ():
                if line.startswith(worker.REPORT):
                    reports.append(json.loads(line.removeprefix(worker.REPORT)))
                elif line.strip():
                    print(line, end="", flush=True)
        except BaseException:
            child.terminate()
            child.communicate()
            raise
    for worst in ("refused", "different", "failed"):
        if reason := next((reason for ending, reason in reports if ending == worst), None):
            raise _Ended(worst, reason)
    if child.returncode or not reports:
        raise _Ended("failed", f"the conversion {_how(child.returncode)}; see its log")
