"""Whatever goes wrong overnight, `status` says so; and what is no change is not taken for one."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import save_file

from ckptjobs.batch.manifest import contents
from ckptjobs.engine import receipt
from ckptjobs.trainers import runs
from tests.batch.inline import DAY, HOUR
from tests.batch.project import RECORD_AFTER
from tests.helpers import assert_refused, assert_same_tensors, hf_weights, save_dcp, snapshot, tiny_model


@pytest.mark.parametrize("how", ["moved", "emptied", "mistyped"])
def test_a_run_whose_saves_are_gone_is_reported_until_it_is_skipped_or_finished(nightly, how):
    nightly.save(100)
    nightly.write()
    nightly.ok("run")
    keys = {"input": "runs/dnese"} if how == "mistyped" else {}
    nightly.write(**keys)
    if how != "mistyped":
        (nightly.home / "runs/dense").rename(nightly.home / "archive")
    if how == "emptied":
        (nightly.home / "runs/dense").mkdir()

    assert (nightly.states(), nightly.is_well()) == ({100: "done", None: "refused"}, False)
    nightly.write(finished=True, **keys)
    assert (nightly.states(), nightly.is_well()) == ({100: "done"}, True)
    nightly.write(**keys)
    assert_refused(nightly("skip", "dense", 100), "Leave out the iteration")
    nightly.ok("skip", "dense")
    assert nightly.is_well()

    nightly.write()
    nightly.save(200)
    nightly.ok("run")
    shutil.rmtree(nightly.home / "runs")
    assert not nightly.is_well()


def test_a_fixed_outputs_refusal_shows_until_a_later_save_is_converted_and_its_log_stays(nightly):
    nightly.write(iterations="latest", output="serve")
    nightly.save(10)
    nightly.ok("run")
    nightly.save(20)
    assert (nightly.states(), nightly.is_well()) == ({20: "stale"}, True)
    nightly.damage(20)
    assert nightly("run").status == 2
    nightly.save(30)
    shutil.rmtree(nightly.source(20))
    assert (nightly.states(), nightly.is_well()) == ({20: "refused", 30: "stale"}, False)

    nightly.ok("run", retry=True)

    assert nightly.states() == {30: "done"}
    assert_same_tensors(hf_weights(nightly.home / "serve"), nightly.saved["dense", 30])
    assert "cut short" in nightly.ok("logs", "dense", 20).out
    assert [(event["iteration"], event["what"]) for event in nightly.history()] == [
        (10, "done"),
        (20, "refused"),
        (30, "done"),
    ]
    nightly.save(40)
    shutil.rmtree(nightly.home / "serve")
    assert not nightly.is_well()


@pytest.mark.parametrize(
    "harm", [os.remove, lambda path: os.truncate(path, 999), lambda path: shutil.rmtree(path.parent)]
)
def test_an_output_that_lost_its_weights_is_converted_again_or_else_missed(nightly, harm):
    nightly.save(100, 200, 300)
    nightly.write(keep={"last": 2, "every": 100})
    nightly.ok("run")
    shutil.rmtree(nightly.source(100))
    for iteration in (100, 200):
        harm(nightly.output(iteration) / "model.safetensors")
    assert [item["alarm"] for item in nightly.items()] == [True, True, False]
    assert nightly("verify").status == 1

    nightly.ok("run")

    nightly.assert_converted(200, 300)
    assert (nightly.states(), nightly.is_well()) == ({100: "missed", 200: "done", 300: "done"}, False)
    nightly.ok("skip", "dense", 100)
    assert nightly.is_well()
    assert "2 of 2" in nightly.ok("verify").out


def test_what_a_user_wrote_into_an_output_is_reported_and_never_lost(nightly):
    nightly.save(100, 200)
    nightly.write()
    nightly.ok("run")
    (nightly.output(100) / "config.json").write_text('{"mine": true}')
    (nightly.output(200) / "model.safetensors").write_text("mine too")

    assert_refused(nightly("run", retry=True), "edited: config.json")
    assert_refused(nightly("redo", "dense", 100, local=True), "config.json")

    assert (nightly.output(100) / "config.json").read_text() == '{"mine": true}'
    assert [path.read_text() for path in nightly.home.glob("hf/dense/0000200.kept-*/*")] == ["mine too"]
    nightly.assert_converted(200)
    nightly.ok("skip", "dense", 100)
    assert nightly.is_well()


def test_a_loss_is_noticed_after_the_ledger_was_lost_and_one_that_keep_would_cause_is_none(nightly):
    nightly.save(100, 200, 300)
    nightly.write()
    nightly.ok("run")
    shutil.rmtree(nightly.home / "state")
    nightly.ok("run")
    shutil.rmtree(nightly.output(100))
    shutil.rmtree(nightly.source(100))
    assert nightly.states()[100] == "missed"
    nightly.write(keep={"last": 2})
    assert (nightly.states()[100], nightly.is_well()) == ("pruned", True)


def by_tar(nightly):
    """It rounds times to seconds, and makes every file anew."""
    for path in nightly.home.glob("runs/*/*/.metadata"):
        os.utime(path, (path.stat().st_mtime + 0.5,) * 2)
    subprocess.run("tar cf all.tar runs && rm -r runs && tar xf all.tar", shell=True, cwd=nightly.home, check=True)


@pytest.mark.parametrize("change", [lambda nightly: nightly.touch(nightly.home), by_tar], ids=["touch", "tar"])
def test_new_times_convert_nothing_prune_nothing_and_undo_no_skip(nightly, change):
    nightly.save(100)
    nightly.write(keep={"last": 2}, after=RECORD_AFTER, link="newest")
    nightly.ok("run")
    nightly.save(200, 300, 400, 500, 600)
    nightly.damage(300)
    nightly.damage(600)
    nightly("run")
    nightly.ok("skip", "dense", 600)
    shutil.rmtree(nightly.source(500))
    before = nightly.items(), nightly.after_calls()
    assert nightly.outputs() == [400, 500]

    for _ in range(2):
        nightly.wait(DAY)
        change(nightly)
        assert nightly.items() == before[0]
        assert "nothing to convert" in nightly.ok("run").out
        assert (nightly.items(), nightly.after_calls()) == before


def test_a_rollback_that_saves_a_pruned_iteration_with_the_same_bytes_is_converted(nightly):
    nightly.save(100, 200, 300, 400)
    nightly.write(keep={"last": 2}, link="newest")
    nightly.ok("run")
    for iteration in (300, 400):
        shutil.rmtree(nightly.source(iteration))
    nightly.touch(nightly.source(200))
    (nightly.home / "runs/dense/latest_checkpointed_iteration.txt").write_text("200")

    nightly.ok("run")

    nightly.assert_converted(200)
    assert (nightly.states()[100], (nightly.home / "newest").resolve()) == ("pruned", nightly.output(200))


def test_a_refusal_is_not_silenced_by_new_times(nightly):
    nightly.save(100)
    nightly.damage(100)
    nightly.write()
    nightly("run")
    nightly.touch(nightly.home)
    assert (nightly.states(), nightly.is_well()) == ({100: "pending"}, False)
    assert "cut short" in nightly.item(100)["reason"]


def test_a_new_save_is_new_even_with_the_old_ones_sizes_and_times(nightly):
    nightly.save(100)
    nightly.write()
    nightly.ok("run")
    times = {path: path.stat().st_mtime_ns for path in nightly.source(100).iterdir()}
    index = (nightly.source(100) / ".metadata").read_bytes()
    nightly.save(100)
    (nightly.source(100) / ".metadata").write_bytes(index)
    for path, time in times.items():
        os.utime(path, ns=(time, time))

    assert (nightly.states(), nightly.is_well()) == ({100: "stale"}, False)
    nightly.ok("run")
    nightly.assert_converted(100)


def write_torch(weights, folder, crc=True):
    torch.serialization.set_crc32_options(crc)
    try:
        torch.save(weights, folder / "pytorch_model.bin")
    finally:
        torch.serialization.set_crc32_options(True)


def write_dcp(weights, folder):
    """With the same index each time, as older releases of torch write it."""
    index = folder / ".metadata"
    before = index.exists() and index.read_bytes()
    save_dcp(weights, folder)
    index.write_bytes(before or index.read_bytes())


@pytest.mark.parametrize(
    ("write", "has_sums"),
    [
        (write_dcp, True),
        (write_torch, True),
        (lambda weights, folder: write_torch(weights, folder, crc=False), False),
        (lambda weights, folder: save_file(weights, folder / "model.safetensors"), False),
    ],
    ids=["dcp", "torch", "torch without CRCs", "safetensors"],
)
def test_one_value_tells_large_saves_apart_and_stored_sums_spare_the_reading(tmp_path, monkeypatch, write, has_sums):
    weights = {name: torch.arange(200_000.0) + number for number, name in enumerate("abc")}
    write(weights, tmp_path)
    read_whole, checksum = [], receipt.file_checksum
    monkeypatch.setattr(receipt, "file_checksum", lambda path: read_whole.append(path) or checksum(path))
    first = contents.sight(runs.at(tmp_path), whole=True)
    assert bool(read_whole) != has_sums

    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    assert first.is_of(runs.at(tmp_path), proof="")
    for name in weights:
        write(weights | {name: weights[name].index_fill(0, torch.tensor(30_000), -1)}, tmp_path)
        assert not first.is_of(runs.at(tmp_path), proof="")


def test_a_moved_origin_is_no_change_and_another_origin_is(nightly):
    nightly.save(100)
    nightly.write()
    nightly.ok("run")
    shutil.copytree(nightly.home / "base", nightly.home / "other")
    shutil.move(nightly.home / "base", nightly.home / "moved")
    nightly.touch(nightly.home / "moved")
    config = nightly.home / "other/config.json"
    config.write_text(config.read_text().replace("silu", "gelu"))

    for options in ({"origin_hf_dir": "other"}, {"origin_hf_dir": "moved", "dtype": "float32"}):
        nightly.write(options=options)
        assert (nightly.states(), nightly.is_well()) == ({100: "stale"}, False)
    nightly.write(options={"origin_hf_dir": "moved"})
    assert "nothing to convert" in nightly.ok("run").out
    assert nightly.states() == {100: "done"}


def test_a_damaged_output_that_keep_has_no_place_for_is_left_to_the_user(nightly):
    nightly.write(keep={"last": 1})
    nightly.save(100)
    nightly.ok("run")
    os.truncate(nightly.output(100) / "model.safetensors", 999)
    nightly.save(200)
    nightly.ok("run")
    assert nightly.outputs() == [100, 200] and "for you to delete" in nightly.item(100)["reason"]
    shutil.rmtree(nightly.output(100))
    assert (nightly.states(), nightly.is_well()) == ({100: "pruned", 200: "done"}, True)


def test_an_output_whose_hook_failed_says_that_it_escapes_keep_until_it_is_skipped(nightly):
    nightly.write(keep={"last": 1}, after=["test", "{iteration}", "!=", "100"])
    for iteration in (100, 200, 300):
        nightly.save(iteration)
        assert nightly("run").status == 1
    assert nightly.outputs() == [100, 300]
    assert "`keep` has no place for it" in nightly.item(100)["reason"]
    nightly.ok("skip", "dense", 100)
    nightly.ok("run")
    assert nightly.outputs() == [300]


@pytest.mark.parametrize(
    "keys",
    [{"runs": {"new": {"input": "runs/dense"}}}, {"output": "elsewhere/{iteration}"}, {"iterations": {"from": 300}}],
    ids=["renamed", "another output", "other iterations"],
)
def test_outputs_that_the_manifest_no_longer_names_are_listed_until_they_are_removed(nightly, keys):
    nightly.save(100, 200)
    nightly.write()
    nightly.ok("run")
    shutil.rmtree(nightly.source(100))
    nightly.save(300)
    nightly.write(keep={"last": 1}, **keys)
    for _ in range(2):
        orphans = [item["output"] for item in nightly.items(state="orphaned")]
        assert sorted(orphans) == [str(nightly.output(100)), str(nightly.output(200))]
        nightly.ok("run")
    assert nightly.is_well()
    shutil.rmtree(nightly.output(200))
    assert [item["iteration"] for item in nightly.items(state="orphaned")] == [100]


def test_max_age_fails_status_for_a_stuck_item_and_for_a_run_that_has_stopped(nightly):
    (nightly.home / "runs/dense").mkdir(parents=True)
    nightly.write(max_age="1d")
    assert nightly.is_well()
    nightly.wait(2 * DAY)
    assert nightly.states() == {None: "overdue"}
    nightly.save(100)
    nightly.ok("run")
    nightly.save(200)
    nightly.save(900, tracker=False)
    assert nightly.is_well()

    nightly.wait(25 * HOUR)
    assert [(item["state"], item["alarm"]) for item in nightly.items()] == [
        *[("done", False), ("pending", True), ("waiting", True), ("overdue", True)]
    ]
    nightly.ok("run")
    nightly.ok("skip", "dense", 900)
    assert nightly.is_well()

    nightly.wait(2 * DAY)
    nightly.ok("redo", "dense", 100, local=True)
    assert "no new output for 2d" in nightly("status").out
    nightly.write(max_age="1d", finished=True)
    assert nightly.is_well()
    (nightly.home / "runs/dense/latest_checkpointed_iteration.txt").write_text("900")
    nightly.ok("run")
    nightly.assert_converted(900)


def test_an_item_that_could_not_be_submitted_fails_status(nightly, monkeypatch):
    nightly.save(100)
    nightly.write()
    monkeypatch.setenv("PATH", str(nightly.home))
    assert nightly("submit").status == 2
    assert "sbatch" in nightly.item(100)["reason"] and not nightly.is_well()


@pytest.mark.parametrize(
    ("keys", "mention"),
    [
        ({"options": {"origin_hf_dir": "./nowhere"}}, "nowhere"),
        ({"options": {"origin_hf_dir": "wider"}}, "shape"),
        ({"job": "megatron-to-hf"}, "FSDP"),
        (
            {"job": "convert", "target_tp": [1, 3], "output": "{iteration}-{target_tp}", "options": {"to": "megatron"}},
            "3",
        ),
        ({"after": ["evalaute", "{output}"]}, "evalaute"),
        ({"after": ["sh", "eval.sh", "{output}"]}, "eval.sh"),
        ({"on_failure": ["./alert"]}, "./alert"),
        ({"input": "runs/dnese"}, "dnese"),
        ({"output": "base", "iterations": "latest"}, "no receipt"),
    ],
)
def test_a_dry_run_fails_as_the_job_would_and_writes_nothing(nightly, keys, mention):
    tiny_model(hidden_size=32).save_pretrained(nightly.home / "wider")
    nightly.save(100)
    nightly.write(**keys)
    before = sorted(nightly.home.rglob("*"))
    assert_refused(nightly("submit", dry_run=True), mention)
    assert sorted(nightly.home.rglob("*")) == before


@pytest.mark.parametrize(
    ("keys", "mention"),
    [({"options": {"origin_hf_dir": "./nowhere"}}, "nowhere"), ({"after": ["evalaute"]}, "evalaute")],
)
def test_a_dry_run_checks_what_it_can_of_a_run_that_has_not_saved_yet(nightly, keys, mention):
    (nightly.home / "runs/dense").mkdir(parents=True)
    nightly.write(after=["{output}/evaluate"])
    nightly.ok("submit", dry_run=True)
    nightly.write(**keys)
    assert_refused(nightly("submit", dry_run=True), mention)


def test_a_dry_run_plans_a_finished_item_too_and_its_results_are_not_in_the_way(nightly):
    nightly.save(100)
    nightly.write()
    nightly.ok("run")
    (nightly.output(100) / "scores.json").write_text(json.dumps({}))
    before = snapshot(nightly.home)
    nightly.ok("submit", dry_run=True)
    assert snapshot(nightly.home) == before
    shutil.rmtree(nightly.home / "base")
    (nightly.home / "base").mkdir()
    assert_refused(nightly("submit", dry_run=True), "base")
