"""These tests use only a cluster that `slurm/test-cluster` started, never one that the machine belongs to."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.batch.project import until


def setting(name, what):
    return os.environ.get(name) or pytest.skip(f"needs {what}: set {name}, or run .ci/cluster")


def box(runtime):
    image = setting("CKPTJOBS_TEST_SIF" if runtime == "apptainer" else "CKPTJOBS_TEST_IMAGE", "the built image")
    args = shlex.split(os.environ.get(f"CKPTJOBS_TEST_{runtime.upper()}_ARGS", ""))
    if runtime == "apptainer":
        args += ["--contain"]  # or the test's folder would be there without our mounts
    return {"runtime": runtime, "image": image, "args": args}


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
