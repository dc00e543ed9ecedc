"""These tests use only a cluster that `slurm/test-cluster` started, never one that the machine belongs to."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.batch.project import until


def setting(name, what):
    return os.environ.get(name) or pytest.skip(f"needs {what}: set {name}, or run .ci/cluster")


def slurm(*words):
    return subprocess.check_output(list(map(str, words)), text=True).strip()


def queue(form="%i"):
    return slurm("squeue", "--noheader", "--array", f"--format={form}").split()


def drain():
    until(lambda: not queue(), 300)


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    conf = str(Path(setting("CKPTJOBS_TEST_CLUSTER", "a test cluster from slurm/test-cluster"), "slurm.conf"))
    monkeypatch.setenv("SLURM_CONF", conf)
    yield
    monkeypatch.setenv("SLURM_CONF", conf)
    if left := queue("%F"):
        slurm("scancel", *set(left))
        drain()
