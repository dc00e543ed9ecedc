"""What is a rollback and what is none, and that `keep`, `link` and a fixed output lose no only copy to a guess."""

import os
import shutil

import pytest

from tests.batch.inline import DAY
from tests.batch.project import RECORD_AFTER
from tests.helpers import assert_refused, assert_same_tensors, hf_weights

KEYS = {"keep": {"last": 1}, "link": "newest", "after": RECORD_AFTER}
FIXED = {"iterations": "latest", "output": "newest", "after": RECORD_AFTER}


def train(nightly, *iterations, tracker=False):
    for iteration in iterations:
        nightly.save(iteration, tracker=tracker)
        nightly.ok("run")


def purge(nightly, *iterations):
    for iteration in iterations:
        shutil.rmtree(nightly.source(iteration))


def assert_serves(nightly, iteration):
    assert_same_tensors(hf_weights(nightly.home / "newest"), nightly.saved["dense", iteration])


@pytest.mark.parametrize("keys", [KEYS, KEYS | {"iterations": "latest"}, FIXED], ids=["all", "latest", "fixed"])
@pytest.mark.parametrize("how", ["copied back", "touched", "without its optimizer", "left alone"])
def test_an_old_save_is_no_rollback_when_the_newer_ones_are_gone(nightly, keys, how):
    nightly.write(**keys)
    nightly.save(100, tracker=False)
    (nightly.source(100) / "optimizer.pt").write_bytes(b"moments")
    train(nightly, 200, 300)
    if how == "copied back":
        nightly.source(100).rename(nightly.home / "archive")
    purge(nightly, 200)
    nightly.ok("run")
    purge(nightly, 300)
    calls = nightly.after_calls()
    nightly.wait(DAY)
    if how == "copied back":
        shutil.copytree(nightly.home / "archive", nightly.source(100))
    if how == "without its optimizer":
        (nightly.source(100) / "optimizer.pt").unlink()
    if how != "left alone":
        nightly.touch(nightly.source(100))

    for _ in range(2):
        nightly.ok("run")
        assert_serves(nightly, 300)
    assert nightly.after_calls() == calls and nightly.is_well()


def test_a_fixed_output_that_is_lost_is_missed_before_an_older_save_fills_it(nightly):
    nightly.write(**FIXED)
    train(nightly, 100, 200)
    purge(nightly, 200)
    shutil.rmtree(nightly.home / "newest")
    nightly.ok("run")
    assert (nightly.states(), nightly.is_well()) == ({200: "missed"}, False)
    nightly.ok("skip", "dense", 200)
    nightly.ok("run")
    assert_serves(nightly, 100)


def test_a_backup_that_is_restored_with_its_tracker_deletes_nothing(nightly):
    nightly.write(**KEYS)
    train(nightly, 100, tracker=True)
    shutil.copytree(nightly.home / "runs", nightly.home / "backup")
    train(nightly, 200, 300, tracker=True)
    shutil.rmtree(nightly.home / "runs")
    shutil.copytree(nightly.home / "backup", nightly.home / "runs", copy_function=shutil.copy)
    for _ in range(2):
        nightly.ok("run")
        nightly.assert_converted(300)


@pytest.mark.parametrize(("tracker", "resumed"), [(False, 200), (True, 200), (True, 250)])
@pytest.mark.parametrize("keys", [KEYS, FIXED], ids=["keep", "fixed"])
def test_other_weights_or_the_tracker_show_a_rollback_whatever_the_file_times(nightly, keys, tracker, resumed):
    nightly.write(**keys)
    train(nightly, 100, 200, 300, tracker=tracker)
    purge(nightly, 200, 300)
    nightly.save(resumed, tracker=tracker)
    for path in nightly.source(resumed).iterdir():
        os.utime(path, (nightly.now - DAY,) * 2)

    nightly.ok("run")

    assert_serves(nightly, resumed)
    assert nightly.outputs() == ([resumed] if keys is KEYS else [])
    assert nightly.is_well()


def test_in_doubt_the_outputs_of_both_futures_stay(nightly):
    nightly.write(**KEYS)
    train(nightly, 100, 200, 300)
    purge(nightly, 300)
    train(nightly, 250, 270)
    assert nightly.outputs() == [270, 300]
    assert_serves(nightly, 300)
    train(nightly, 310)
    assert nightly.outputs() == [310]


def test_in_doubt_a_fixed_output_is_replaced_only_by_redo(nightly):
    nightly.write(**FIXED)
    train(nightly, 100, 300)
    purge(nightly, 300)
    nightly.save(250, tracker=False)
    assert_refused(nightly("run"), "holds iteration 300", "redo")
    assert_serves(nightly, 300)
    nightly.ok("redo", "dense", 250, local=True)
    assert_serves(nightly, 250)
    assert nightly.is_well()


@pytest.mark.parametrize("iteration", [300, 150], ids=["later", "after a rollback"])
@pytest.mark.parametrize("iterations", ["all", "latest"])
def test_a_diverged_save_moves_no_link_takes_no_place_and_leaves_no_copy(nightly, iteration, iterations):
    nightly.write(**KEYS | {"keep": {"last": 1, "every": 100}, "iterations": iterations})
    train(nightly, 100, 250, tracker=True)
    purge(nightly, 100, 250)
    nightly.save(iteration)
    nightly.diverge(iteration)

    assert_refused(nightly("run"), "NaN")

    assert sorted(os.listdir(nightly.home / "hf/dense")) == ["0000100", "0000250"]
    assert_serves(nightly, 250)
    assert not nightly.is_well()


def test_an_evaluation_that_writes_into_an_output_fails_status_and_its_own_folder_does_not(nightly):
    write = ["sh", "-c", 'echo 0.9 > "$0/score"']
    nightly.write(keep={"last": 1}, after=[*write, "{output}"])
    train(nightly, 100)
    assert nightly.is_well()
    nightly.write(keep={"last": 1}, after=[*write, "{results}"])
    train(nightly, 200, 300)

    assert nightly.outputs() == [100, 300]
    assert not nightly.is_well() and "score" in nightly.item(100)["reason"]
    assert (nightly.home / "hf/dense/0000200.results/score").read_text() == "0.9\n"
    nightly.ok("skip", "dense", 100)
    assert nightly.is_well()
    (nightly.output(100) / "score").unlink()
    nightly.ok("run")
    assert (nightly.outputs(), nightly.is_well()) == ([300], True)
