"""Jobs in the test's own process, and a clock that the test sets, so that a night costs milliseconds.

Only the starting of processes is left out: the survey, the task, the conversion and the hooks are the real ones.
"""

import contextlib
import itertools
import os
import time
from unittest import mock

from ckptjobs.batch import clock
from ckptjobs.batch.scheduling import local
from ckptjobs.batch.task import launch
from tests.batch.project import Project
from tests.engine.faults.every_call import InlineExecutor, inline_worker
from tests.helpers import save_dcp

HOUR, DAY = 3600, 86400
_job_ids = itertools.count(1)


class _Executor(InlineExecutor):
    def submit(self, task):
        self.job_id = str(next(_job_ids))
        self._logs.mkdir(parents=True, exist_ok=True)
        job = {"SUBMITIT_EXECUTOR": "local", "SUBMITIT_LOCAL_JOB_ID": self.job_id}
        log = self._logs / f"{self.job_id}_0_log.out"
        with mock.patch.dict(os.environ, job), open(log, "w") as file, contextlib.redirect_stderr(file):
            return super().submit(task)


class Nightly(Project):
    """Its time begins years ago, and passes only when it saves or `wait`s."""

    def __init__(self, home, monkeypatch):
        super().__init__(home)
        self.now = round(time.time()) - 4000 * DAY
        ticks = itertools.count()
        monkeypatch.setattr(clock, "now", lambda: round(self.now + next(ticks) / 1000, 3))
        monkeypatch.setattr(local, "LocalExecutor", _Executor)
        monkeypatch.setattr(launch.Launch, "run", inline_worker)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        symlink = os.symlink

        def dated_symlink(target, link):
            symlink(target, link)
            os.utime(link, (self.now, self.now), follow_symlinks=False)

        monkeypatch.setattr(os, "symlink", dated_symlink)

    def wait(self, seconds):
        self.now += seconds

    def save(self, *iterations, run="dense", tracker=True):
        for iteration in iterations:
            self.wait(HOUR)
            super().save(iteration, run=run, tracker=tracker)
            self.touch(self.source(iteration, run))
            self.wait(60)

    def write(self, *args, **keys):
        super().write(*args, **keys)
        os.utime(self.manifest, (self.now, self.now))

    def touch(self, folder):
        """Each file a few seconds after the one before. The highest iteration comes first, as in a rollback."""
        for path in sorted([folder, *folder.rglob("*")], reverse=True):
            self.wait(2)
            os.utime(path, (self.now, self.now), follow_symlinks=False)

    def damage(self, iteration, run="dense"):
        next(self.source(iteration, run).glob("*.distcp")).write_bytes(b"")

    def diverge(self, iteration, run="dense"):
        weights = {name: tensor * float("nan") for name, tensor in self.saved[run, iteration].items()}
        save_dcp(weights, self.source(iteration, run))
        self.touch(self.source(iteration, run))

    def is_well(self, **flags):
        result = self("status", **flags)
        assert result.status in (0, 1), result.err
        return result.status == 0

    def outputs(self, run="dense"):
        return [int(path.name) for path in sorted((self.home / "hf" / run).glob("*")) if path.name.isdigit()]
