"""`run`, `status`, `skip` and `logs`: the life of an item, with no cluster."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from ckptjobs.core import signals
from tests.batch.project import FAULTS, RECORD_AFTER, Project, until
from tests.helpers import assert_refused, assert_same_tensors, hf_weights, save_dcp, snapshot


def test_run_converts_each_item_once_and_a_second_run_does_nothing(project):
    project.save(100, 200)
    project.write(after=RECORD_AFTER)
    assert project.states() == {100: "pending", 200: "pending"}
    assert not (project.home / "hf").exists()

    project.ok("run")

    project.assert_converted(100, 200)
    item = project.item(100)
    assert list(item)[:8] == ["run", "iteration", "target_tp", "state", "output", "job_id", "log", "reason"]
    assert (item["state"], item["output"]) == ("done", str(project.output(100)))
    assert str(project.output(200)) in project.ok("logs", "dense").out
    assert project.ok("status").out.splitlines()[-1] == "2 done"
    assert "nothing to convert" in project.ok("run").out
    assert project.after_calls() == [str(project.output(100)), str(project.output(200))]


def test_a_refusal_stops_no_other_item_and_is_tried_again_only_when_something_changes(project):
    project.save(100, 200)
    (shard,) = project.source(200).glob("*.distcp")
    aside = shard.rename(project.home / "aside")
    project.write()

    assert_refused(project("run"), shard.name)
    assert project.states() == {100: "done", 200: "refused"}
    assert project("status").status == 1
    assert (project("run").status, project.conversions()) == (2, 2)
    assert (project("run", retry=True).status, project.conversions()) == (2, 3)

    assert_refused(project("skip", "dense", 100), "done")
    project.ok("skip", "dense", 200)
    assert "skipped: " in project.ok("status").out

    aside.rename(shard)
    project.ok("run")
    project.assert_converted(100, 200)


def test_a_save_in_progress_waits(project):
    project.save(100)
    project.save(200, 300, tracker=False)
    (project.source(300) / ".metadata").unlink()
    project.write(iterations=[100, 200, 300, 400])
    project.ok("run")
    assert project.states() == {100: "done", 200: "waiting", 300: "waiting", 400: "waiting"}
    project.ok("status")


def test_a_source_deleted_before_its_conversion_is_missed_and_one_deleted_after_is_done(project):
    project.save(100, 200)
    project.write(iterations=[100, 200])
    shutil.rmtree(project.source(100))
    project.ok("run")
    assert project.states() == {100: "missed", 200: "done"}
    assert project("status").status == 1
    project.ok("skip", "dense", 100)
    project.ok("status")

    project.write(finished=True)
    shutil.rmtree(project.home / "runs")
    shutil.rmtree(project.home / "state")
    assert project.states() == {200: "done"}


def test_a_new_save_or_new_options_make_an_item_stale(project):
    project.save(100)
    project.write(after=RECORD_AFTER)
    project.ok("run")
    project.write(after=RECORD_AFTER, options={"workers": 2, "trust-remote-code": False})
    assert project.states() == {100: "done"}

    project.save(100)
    assert project.item(100)["reason"] == "the source was saved again"
    project.ok("run")
    project.assert_converted(100)

    project.write(after=RECORD_AFTER, options={"dtype": "float32"})
    assert project.states() == {100: "stale"}
    project.ok("run")
    wide = {name: tensor.to(torch.float32) for name, tensor in project.saved["dense", 100].items()}
    assert_same_tensors(hf_weights(project.output(100)), wide)
    assert len(project.after_calls()) == 3


def test_latest_follows_the_run_and_remembers_what_it_converted(project):
    project.save(100, 200)
    project.write(iterations="latest")
    project.ok("run")
    project.save(300)
    assert project.states() == {200: "done", 300: "pending"}
    shutil.rmtree(project.output(200))
    assert project.states() == {300: "pending"}


def test_latest_may_take_the_place_of_the_iteration_before(project):
    project.write(iterations="latest", output="hf/newest")
    for iteration in (100, 200):
        project.save(iteration)
        project.ok("run")
        assert_same_tensors(hf_weights(project.home / "hf/newest"), project.saved["dense", iteration])
    assert project.states() == {200: "done"}


def test_an_input_may_be_a_pattern_or_a_lone_checkpoint(project):
    project.save(100, 200)
    (project.home / "rl/step=7").mkdir(parents=True)
    (project.home / "rl/step=8").mkdir()
    project.source(100).rename(project.home / "rl/step=7/policy")
    project.source(200).rename(project.home / "final")
    project.write(runs={"rl": {"input": "rl/step={iteration}/policy"}, "lone": {"input": "final"}})

    project.ok("run")

    assert project.states() == {7: "done", 8: "waiting", "release": "done"}
    assert_same_tensors(hf_weights(project.output(7, "rl")), project.saved["dense", 100])
    assert_same_tensors(hf_weights(project.home / "hf/lone/release"), project.saved["dense", 200])


def test_a_run_that_cannot_be_read_is_reported_and_stops_no_other(project):
    project.save(100)
    project.save(100, run="spoilt")
    (project.home / "runs/spoilt/latest_checkpointed_iteration.txt").write_text("soon")
    (project.home / "runs/young").mkdir()
    project.write(runs=["dense", "misspelt", "spoilt", "young"])

    assert_refused(project("run"), "runs/misspelt", "'soon'")

    states = {item["run"]: item["state"] for item in project.items()}
    assert states == {"dense": "done", "misspelt": "refused", "spoilt": "refused", "young": "waiting"}
    project.ok("run", only="dense")
    assert_refused(project("run", only="dens"), "Did you mean dense?")


def test_an_output_without_this_manifests_receipt_is_never_replaced(project):
    project.save(100, 200)
    project.write(iterations=[100])
    project.ok("run")
    shutil.copytree(project.home / "base", project.output(200))
    before = snapshot(project.home / "hf")

    project.write(options={"dtype": "float32"})
    project.manifest = project.manifest.rename(project.home / "other.yaml")

    assert_refused(project("run", retry=True), "was made by", "nightly.yaml", "no receipt")
    assert snapshot(project.home / "hf") == before


def test_a_project_that_is_moved_keeps_its_outputs(project, tmp_path):
    project.save(100)
    project.write()
    project.ok("run")
    project.home = project.home.rename(tmp_path / "moved")
    project.manifest = project.home / project.manifest.name
    assert (project.item(100)["state"], project.item(100)["reason"]) == ("done", None)
    project.save(100)
    project.ok("run")
    project.assert_converted(100)


def test_a_machines_failure_is_retried_up_to_the_limit(project, fill_disk):
    project.save(100)
    project.write(slurm={"retries": 1})
    fill_disk(3)

    result = project("run")
    assert (result.status, project.conversions(), project.states()) == (1, 2, {100: "failed"})
    assert "No space left" in result.err
    assert (project("run").status, project.conversions()) == (1, 2)

    project.ok("run", retry=True)
    project.assert_converted(100)
    assert project.conversions() == 4


def test_a_failed_after_shows_and_runs_again_only_on_retry(project):
    project.save(100)
    project.write(after=["sh", "-c", "echo >> after.log; test -e fixed"])
    assert project("run").status == project("run").status == 1
    assert "exited with status 1" in project.item(100)["reason"]
    project.assert_converted(100)
    assert len(project.after_calls()) == 1

    (project.home / "fixed").touch()
    project.ok("run", retry=True)
    assert (project.states(), len(project.after_calls()), project.conversions()) == ({100: "done"}, 2, 1)


def test_after_still_runs_once_if_the_task_is_killed_just_before_it(project):
    project.save(100)
    project.write(after=RECORD_AFTER)
    project.start("run", env={"PYTHONPATH": FAULTS, "KILL_TASK": "1"}).communicate()
    project.assert_converted(100)
    assert (project.states(), project.after_calls()) == ({100: "failed"}, [])

    project.ok("run")
    assert (project.states(), len(project.after_calls()), project.conversions()) == ({100: "done"}, 1, 1)


def test_verify_keeps_a_bad_output_from_being_published(project):
    project.save(100, 200)
    project.saved["dense", 200]["model.norm.weight"][3] = float("nan")
    save_dcp(project.saved["dense", 200], project.source(200))
    project.write(verify={"values": True}, options={"allow_non_finite": True})

    assert project("run").status == 1

    assert project.states() == {100: "done", 200: "failed"}
    assert "model.norm.weight" in project.item(200)["reason"]
    assert os.listdir(project.output(200).parent) == ["0000100"]
    assert project.conversions() == 2


@pytest.mark.parametrize("on_sigint", [signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background"])
def test_a_stopped_run_leaves_its_item_pending_and_the_next_resumes(project, gate, on_sigint):
    project.save(100)
    project.write(options={"max_shard_size": "10kB"})
    with signals.handled(signal.SIGINT, on_sigint):
        first = project.start("run")
    (worker,) = gate.wait_for(1)
    assert project.states() == {100: "running"}
    assert "nothing to convert" in project.ok("run").out

    first.send_signal(signal.SIGTERM)
    first.wait(60)
    gate.open()

    assert first.returncode == 128 + signal.SIGTERM
    until(lambda: not os.path.exists(f"/proc/{worker}"))
    assert project.states() == {100: "pending"}
    project.ok("run")
    project.assert_converted(100)
    assert "resuming" in project.ok("logs", "dense", 100).out


def test_names_and_paths_stay_text(tmp_path):
    name = 'it\'s "a" $(touch pwned); 100% {é}'
    project = Project(tmp_path / name)
    project.save(100, run=name)
    project.write(runs=[name], after=RECORD_AFTER)
    project.ok("run")
    project.assert_converted(100, run=name)
    assert project.after_calls() == [str(project.output(100, name))]
    assert not list(tmp_path.rglob("pwned"))


@pytest.mark.parametrize(("text", "mention"), [('{"version": 2}', "version 2"), ('{"version": 1, "it', "damaged")])
def test_a_ledger_that_we_cannot_read_is_refused_and_left_alone(project, text, mention):
    project.save(100)
    project.write()
    ledger = project.home / "state/nightly/ledger.json"
    ledger.parent.mkdir(parents=True)
    ledger.write_text(text)
    assert_refused(project("run"), ledger, mention)
    assert ledger.read_text() == text


@pytest.mark.parametrize("command", ["run", "submit", "status"])
def test_a_state_dir_that_is_a_dangling_link_is_refused(project, command):
    project.save(100)
    project.write()
    (project.home / "state").symlink_to("unmounted/state")
    assert_refused(project(command), "unmounted/state", "does not exist")


def test_submit_never_falls_back_to_this_machine(project, monkeypatch):
    project.save(100)
    project.write(top={"slurm": {"partition": "gpu", "gpus": 2, "time": "4:00:00", "extra": {"qos": "low; x"}}})
    monkeypatch.setenv("PATH", str(project.home))

    script = project.ok("submit", dry_run=True).out
    assert not (project.home / "state").exists()
    for text in ("dense 100", " kB", "--partition=gpu", "--gpus-per-node=2", "--time=240", "--qos='low; x'"):
        assert text in script

    assert_refused(project("submit"), "sbatch", "PATH")
    assert project.states() == {100: "pending"}


def test_status_and_an_idle_submit_import_nothing_heavy(project):
    project.save(100)
    project.write()
    project.ok("run")
    probe = "import sys; from ckptjobs.cli import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    for command in ("status", "submit"):
        out = subprocess.check_output([sys.executable, "-c", probe, command, project.manifest], text=True)
        assert not {"torch", "transformers", "submitit"} & set(out.split())
