import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ckptjobs.batch.manifest import load
from ckptjobs.batch.slurm import history
from tests.batch.cluster.conftest import drain, queue, slurm
from tests.batch.project import RECORD_AFTER, REPOSITORY, Project, until
from tests.helpers import assert_refused, words

HELD = {"extra": {"hold": True}}
SHARDS = {"max_shard_size": "10kB"}


def test_two_submits_at_once_send_each_item_once_and_a_new_iteration_follows(project):
    project.save(100, 200, 300)
    project.write(after=RECORD_AFTER, keep={"last": 3})

    both = [project.start("submit"), project.start("submit")]
    said = "".join(submit.communicate()[0] for submit in both)
    drain()

    assert [submit.returncode for submit in both] == [0, 0]
    assert said.count("submitted as job") == project.conversions() == 3
    assert project.after_calls()[-1] == str(project.output(300))
    project.assert_converted(100, 200, 300)
    assert "nothing to submit" in project.ok("submit").out
    assert not queue()

    project.save(400)
    project.ok("submit", wait=True)
    assert project.states() == {100: "pruned", 200: "done", 300: "done", 400: "done"}
    assert sorted(project.after_calls()) == [str(project.output(at)) for at in (100, 200, 300, 400)]


def test_an_array_past_the_sites_limit_is_split_and_max_parallel_holds_across_the_parts(project, gate):
    project.save(*range(1, 8))
    project.write(slurm={"max_parallel": 2}, options=SHARDS)
    project.ok("submit")
    gate.wait_for(2)

    assert len(set(queue("%F"))) == 2
    assert project.states() == dict.fromkeys(range(1, 6), "queued") | {6: "running", 7: "running"}
    assert "Dependency" in until(lambda: project.item(1)["reason"])
    gate.open()
    project.ok("submit", wait=True)
    project.assert_converted(*range(1, 8))


def test_the_newest_iteration_waits_for_earlier_ones_so_that_after_gets_it_last(project, gate):
    project.save(100)
    project.write(after=RECORD_AFTER, options=SHARDS)
    project.ok("submit")
    gate.wait_for(1)
    project.save(200)
    project.ok("submit")

    until(lambda: "Dependency" in (project.item(200)["reason"] or ""))
    gate.open()
    project.ok("submit", wait=True)
    assert project.after_calls() == [str(project.output(100)), str(project.output(200))]


def test_each_state_that_a_queued_item_can_reach(project):
    project.save(1, 2, 3, 4, 5)
    project.save(6, tracker=False)
    project.write(slurm=HELD, after=["sh", "-c", 'test "$0" != 4', "{iteration}"])
    assert project.states()[1] == "pending"
    project.ok("submit")
    assert project.states()[1] == "queued"
    shutil.rmtree(project.source(2))
    next(project.source(3).glob("*.distcp")).write_bytes(b"")

    slurm("scontrol", "release", *set(queue("%F")))
    assert project("submit", wait=True).status == 1
    project.save(5)

    assert project.states() == {1: "done", 2: "missed", 3: "refused", 4: "failed", 5: "stale", 6: "waiting"}
    assert ".distcp" in project.ok("logs", "dense", 3).out
    project.write()
    assert project("submit", wait=True).out.count("submitted as job") == 2  # the stale one, and the refused one anew
    project.assert_converted(1, 4, 5)
    assert "nothing to submit" in project.ok("submit").out
    project.ok("skip", "dense", 2)
    project.ok("skip", "dense", 3)
    project.ok("status")


def test_cancel_stops_running_and_queued_items_and_the_next_submit_resumes(project, gate):
    project.save(100, 200)
    project.write(slurm={"max_parallel": 1}, options=SHARDS)
    project.ok("submit")
    gate.wait_for(1)

    assert "cancelled 2 jobs" in project.ok("cancel").out

    assert not queue()
    assert project.states() == {100: "pending", 200: "pending"}
    gate.open()
    project.ok("submit", wait=True)
    project.assert_converted(100, 200)
    assert "resuming" in project.ok("logs", "dense", 200).out


def warn_another_thread(worker):
    """Slurm's warning may go to any thread of the task, which is the worker's parent. `kill` can name the thread."""
    task = Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1]
    os.kill(int(max(set(os.listdir(f"/proc/{task}/task")) - {task})), signal.SIGUSR2)


@pytest.mark.parametrize("cause", ["time limit", "warning to another thread", "preemption"])
def test_a_job_that_is_stopped_is_requeued_and_resumes(project, gate, cause):
    project.save(100)
    project.write(slurm={"time": 1 if cause == "time limit" else 60, "retries": 0}, options=SHARDS, after=RECORD_AFTER)
    project.ok("submit")
    (worker,) = gate.wait_for(1)
    job = project.item(100)["job_id"]
    if cause == "preemption":
        slurm("scontrol", "requeue", job)
    elif cause != "time limit":
        warn_another_thread(worker)

    until(lambda: queue("%T") == ["PENDING"])
    assert project.states() == {100: "queued"}
    gate.open()
    project.ok("submit", wait=True)

    project.assert_converted(100)
    assert (project.item(100)["job_id"], len(project.after_calls())) == (job, 1)
    log = project.ok("logs", "dense").out
    assert "resuming" in log and "Traceback" not in log


def test_a_machines_failure_is_requeued_up_to_the_limit(project, fill_disk):
    project.save(100)
    project.write(slurm={"retries": 1})
    fill_disk(2)
    assert project("submit", wait=True).status == 1
    assert (project.states(), project.conversions()) == ({100: "failed"}, 2)
    assert "nothing to submit" in project.ok("submit").out
    project.ok("submit", retry=True, wait=True)
    project.assert_converted(100)


def test_without_accounting_a_job_that_slurm_has_forgotten_is_still_judged(project, gate, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.chmod(scratch, 0o755)
        script, folder = REPOSITORY / "slurm/test-cluster", f"{scratch}/slurm"
        slurm(script, "start", folder, "--port", 16900, "--no-accounting", "MinJobAge=2")
        try:
            monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
            assert subprocess.run(["sacct"], capture_output=True).returncode
            project.save(100, 200)
            project.write(options=SHARDS)
            project.ok("submit")
            gate.wait_for(2)
            assert project.states() == {100: "running", 200: "running"}

            slurm("scancel", "--signal=KILL", project.item(100)["job_id"])
            until(lambda: len(queue()) == 1)
            gate.open()
            until(lambda: not slurm("squeue", "--noheader", "--states=all"))

            assert project.states() == {100: "failed", 200: "done"}
            project.ok("submit", wait=True)
            project.assert_converted(100, 200)
        finally:
            slurm(script, "stop", folder)


def cron_lines(name, project):
    text = (REPOSITORY / "slurm" / name).read_text().replace("/path/to/venv/bin", str(Path(sys.executable).parent))
    text = text.replace(" /path/to/nightly.yaml", f" {shlex.quote(str(project.manifest))}")
    return text.splitlines(), [line.split(maxsplit=5)[5] for line in text.splitlines() if line[:1].isdigit()]


def test_the_crontab_works_in_a_bare_environment_and_prints_only_trouble(project):
    project.save(100)
    project.write()
    lines, (submit, status) = cron_lines("crontab", project)
    path = next(line for line in lines if line.startswith("PATH="))
    bare = ["env", "-i", path, f"SLURM_CONF={os.environ['SLURM_CONF']}", f"MANIFEST={project.manifest}", "sh", "-c"]

    assert slurm(*bare, f"cd /; exec 2>&1; {submit}") == ""
    drain()
    project.assert_converted(100)
    assert slurm(*bare, status) == ""
    project.write(iterations=[50, 100])
    assert "missed" in slurm(*bare, status)


def test_the_scrontab_line_submits_from_inside_an_array_task(project):
    project.save(100)
    project.write(slurm={"mem": "1G"}, after=["sbatch", "--mem-per-cpu=100", "--wrap=srun touch evaluated"])
    _, (line,) = cron_lines("scrontab", project)
    slurm("sbatch", "--wait", "--array=3", "--mem-per-cpu=300", f"--output={project.home}/cron.log", f"--wrap={line}")
    drain()
    project.assert_converted(100)
    assert (project.home / "evaluated").exists()


def test_the_sbatch_template_converts_and_gives_the_jobs_status(project, monkeypatch):
    project.save(100)
    monkeypatch.chdir(project.home)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    job = words("fsdp-to-hf", input_dir=project.source(100), origin_hf_dir="base", output_dir=project.output(100))
    line = ["sbatch", "--wait", "--cpus-per-task=1", REPOSITORY / "slurm/convert.sbatch", *job]
    assert subprocess.run(line).returncode == 0
    project.assert_converted(100)
    assert subprocess.run(line).returncode == 2


def test_a_run_that_slurm_rejects_is_reported_and_stops_no_other(project):
    project.save(100, run="lost")
    project.save(100)
    project.write(runs={"lost": {"slurm": {"partition": "none; $(touch pwned)"}}, "dense": {}})
    assert_refused(project("submit", wait=True), "invalid partition", "line")
    assert [item["state"] for item in project.items()] == ["pending", "done"]


def test_names_and_paths_stay_text_or_are_refused_by_name(tmp_path):
    name = 'it\'s "a" $(touch pwned); #é'
    project = Project(tmp_path / name)
    project.manifest = project.home / f"{name}.yaml"
    project.save(100, run=f"{name} 100%j")
    project.write(runs=[f"{name} 100%j"], after=RECORD_AFTER)
    project.ok("submit", wait=True)
    project.assert_converted(100, run=f"{name} 100%j")
    assert project.after_calls() == [str(project.output(100, f"{name} 100%j"))]
    assert not list(tmp_path.rglob("pwned"))

    project.save(100)
    project.write(top={"state_dir": "50%x"})
    assert_refused(project("submit"), "50%x", "'%'", "state_dir")


def test_a_profiles_partition_is_the_default_and_its_choice_of_cluster_hides_no_job(project, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    project.save(100)
    project.write(slurm=HELD)
    with monkeypatch.context() as profile:
        profile.setenv("SLURM_CLUSTERS", "another")
        project.ok("submit")
        assert project.item(100)["reason"] == "Slurm: JobHeldUser"
    project.save(200)
    project.write(slurm=HELD | {"partition": "cpu"})
    project.ok("submit")
    assert sorted(queue("%P")) == ["cpu", "gpu"]


def test_accounting_tells_of_each_task_of_an_array_that_was_cancelled_before_it_began(project):
    project.save(100, 200, 300)
    project.write(slurm=HELD | {"max_parallel": 2})
    project.ok("submit")
    tasks = queue()
    slurm("scancel", *set(queue("%F")))

    def accounted():
        return {job: view.state for job, view in history(load(project.manifest), tasks).items()}

    until(lambda: accounted() == dict.fromkeys(tasks, "CANCELLED"), 30)
