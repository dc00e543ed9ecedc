"""A site's limits, holds and preemption, and chains of jobs, on the real Slurm."""

import getpass
import os
from contextlib import contextmanager

import pytest

from tests.batch.cluster.conftest import drain, queue, slurm
from tests.batch.project import RECORD_AFTER, RECORD_ALERT, until
from tests.helpers import assert_refused, assert_same_tensors, hf_weights

SECOND = {"job": "convert", "input": "hf/dense/{iteration:07d}", "after": None}


@contextmanager
def users_limit(name, value):
    def set_to(value):
        slurm("sacctmgr", "--immediate", "modify", "user", getpass.getuser(), "set", f"{name}={value}")

    set_to(value)
    try:
        yield
    finally:
        set_to(-1)


@contextmanager
def partition(name, *settings):
    slurm("scontrol", "create", f"PartitionName={name}", "Nodes=ALL", *settings)
    try:
        yield
    finally:
        slurm("scancel", f"--partition={name}")
        drain()
        slurm("scontrol", "delete", f"PartitionName={name}")


def test_a_backlog_past_the_submit_limit_is_worked_off_newest_first(project, gate):
    project.save(10, 20, 30, 40, 50)
    project.write(options={"max_shard_size": "10kB"})
    with users_limit("MaxSubmitJobs", 3):
        assert "2 more must wait" in project.ok("submit").out
        assert [at for at, state in project.states().items() if state == "pending"] == [10, 20]
        assert len(queue()) == 3 and project("status").status == 0
        gate.open()
        project.ok("submit", wait=True)
    project.assert_converted(10, 20, 30, 40, 50)
    assert project.conversions() == 5


def test_other_jobs_that_fill_the_submit_limit_fail_submit_and_status(project):
    project.save(10)
    project.write()
    with users_limit("MaxSubmitJobs", 1):
        slurm("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
        result = project("submit")
    assert result.status == project("status").status == 1 and "next submit" in result.err


def test_a_job_that_is_held_or_can_never_start_fails_status_and_ends_the_wait(project):
    project.save(100)
    with partition("short", "MaxTime=5"):
        project.write(slurm={"partition": "short"}, on_failure=RECORD_ALERT)
        assert project("submit", wait=True).status == 1
        assert "PartitionTimeLimit" in project.item(100)["reason"] and project.item(100)["alarm"]
        assert [alert[:3] for alert in project.alerts()] == [("dense", "100", "queued")]
        project.ok("cancel")

    project.write(slurm={"extra": {"begin": "now+1hour"}})
    project.ok("submit")
    project.ok("status")
    slurm("scontrol", "hold", *queue())
    assert "JobHeldAdmin" in project("status").out and project("status").status == 1


def test_a_time_limit_that_sbatch_never_takes_is_a_wrong_setting(project):
    project.save(100)
    project.write(slurm={"time": "2:00:00", "extra": {"time-min": "3:00:00"}})
    assert_refused(project("submit"), "time", "Fix the manifest")


def test_one_submit_sends_a_chain_and_a_refusal_upstream_is_reported_once(project, gate):
    project.save(100, 200)
    next(project.source(200).glob("*.distcp")).write_bytes(b"")
    project.write(runs={"dense": {"options": {"origin_hf_dir": "base", "max_shard_size": "10kB"}}, "second": SECOND})
    assert project.ok("submit").out.count("submitted as job") == 4
    gate.wait_for(1)
    until(lambda: "Dependency" in (project.item(100, "second")["reason"] or ""))
    gate.open()
    drain()

    assert_same_tensors(hf_weights(project.output(100, "second")), project.saved["dense", 100])
    assert [(item["run"], item["iteration"], item["state"]) for item in project.items()] == [
        *[("dense", 100, "done"), ("dense", 200, "refused"), ("second", 100, "done")]
    ]
    project.save(200)
    project.ok("submit", wait=True)
    assert_same_tensors(hf_weights(project.output(200, "second")), project.saved["dense", 200])


def test_the_users_sbatch_variables_reach_the_job_and_its_hook_but_overrule_no_manifest(project, monkeypatch):
    for name, value in {"MEM_PER_NODE": "900", "PARTITION": "gpu", "JOB_NAME": "other", "TIMELIMIT": "7"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    project.save(100)
    hook = ["sh", "-c", 'echo "$SBATCH_PARTITION $SBATCH_MEM_PER_NODE" > after.log']
    project.write(slurm={"partition": "cpu", "extra": {"hold": True}}, after=hook)
    project.ok("submit")
    assert queue("%P,%m,%l") == ["cpu,900M,1:00:00"]
    slurm("scontrol", "release", *queue())
    project.ok("submit", wait=True)
    assert project.after_calls() == ["gpu 900"]


def test_a_newline_in_the_manifests_folder_stays_text(project, tmp_path):
    project.save(100)
    project.write(top={"state_dir": str(tmp_path / "state")}, after=RECORD_AFTER)
    project.home = project.home.rename(tmp_path / "evals\ntouch pwned #")
    project.manifest = project.home / project.manifest.name
    project.ok("submit", wait=True)
    project.assert_converted(100)
    assert not list(tmp_path.rglob("pwned"))


def test_a_job_that_slurm_hides_from_a_colleague_is_not_taken_for_dead(project, tmp_path, monkeypatch):
    """The cluster has `PrivateData=jobs`. Its root sees every job, so `squeue` is run as nobody."""
    project.save(100)
    project.write(slurm={"extra": {"hold": True}})
    project.ok("submit")
    real = slurm("sh", "-c", "command -v squeue")
    (tmp_path / "squeue").write_text(
        f'#!/bin/sh\nexec setpriv --reuid=65534 --regid=65534 --clear-groups {real} "$@"\n'
    )
    (tmp_path / "squeue").chmod(0o755)
    with monkeypatch.context() as colleague:
        colleague.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        colleague.setattr(os, "getuid", lambda: 65534)
        assert not queue()
        assert "only to the user" in project.item(100)["reason"]
        assert "nothing to submit" in project.ok("submit").out
    assert len(queue()) == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_preemption_with_a_grace_time_uses_up_no_retry(project):
    project.save(100)
    with partition("low", "PriorityTier=0", "PreemptMode=REQUEUE", "GraceTime=120"):
        project.write(job="broadcast-load", slurm={"partition": "low", "tasks_per_node": 2, "retries": 0})
        project.ok("submit")
        (job,) = queue()
        until(lambda: f"{job}.0" in slurm("squeue", "--steps", "--noheader", "--format=%i"))
        slurm("sbatch", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        project.ok("submit", wait=True)
    assert "as it does when it preempts" in project.logs()
    assert project.states() == {100: "done"}
