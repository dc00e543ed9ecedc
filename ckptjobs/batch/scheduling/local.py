"""Converting one item on this machine, through submitit's local executor."""

import os
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from submitit import LocalExecutor

from ckptjobs.batch.ledger import Ledger, Note, note_path
from ckptjobs.batch.scheduling import attempts
from ckptjobs.batch.status.item_status import ItemStatus
from ckptjobs.batch.task import Task, container, sharing_claim
from ckptjobs.batch.task.hooks import outside_any_job
from ckptjobs.core import interpreter, signals

_NO_TIME_LIMIT = 100 * 365 * 24 * 60  # minutes; the executor must have some limit


def _interruptible_children() -> AbstractContextManager[None]:
    """The executor cancels with SIGINT, which a shell's background job ignores, and so would its children."""
    ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    return signals.handled(signal.SIGINT, signals.do_nothing) if ignored else nullcontext()


@contextmanager
def converting(ledger: Ledger, row: ItemStatus) -> Iterator[None]:
    """Start the item and write that into the locked ledger. The block may drop the lock; its end awaits the item."""
    attempts.require_plain_state(ledger.manifest, ("%j", "%t", "%a", "%A"))
    if box := row.item.run.container:
        if box.runtime == "pyxis":
            raise row.item.run.refuse("pyxis runs containers only in Slurm jobs", "Use `ckptjobs submit`.")
        container.require_image(box)
    record = attempts.begin(row, attempts.new_batch(), lane="")
    logs = ledger.logs(record.batch)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # the executor would hide every GPU
    gpus = ["-u", "CUDA_VISIBLE_DEVICES"] if visible is None else [f"CUDA_VISIBLE_DEVICES={visible}"]
    executor = LocalExecutor(logs, python=shlex.join(["env", *gpus, *interpreter.PYTHON]))
    executor.update_parameters(timeout_min=_NO_TIME_LIMIT, stderr_to_stdout=True)
    with sharing_claim(ledger.live, record.attempt):
        ledger.put(record)
        ledger.save()
        with outside_any_job(), _interruptible_children():
            job = executor.submit(Task(row.item, record, logs, live=ledger.live, rollback=row.rollback))
        try:
            ledger.put(replace(record, jobs=(job.job_id,)))
            yield
            while not job.done():
                time.sleep(0.02)
        except BaseException:
            job.cancel()
            while not job.done():
                time.sleep(0.02)
            if not Note.read(note := note_path(logs, record.attempt)):
                Note("interrupted", "`ckptjobs run` was stopped", record.failures).write(note)
            raise
