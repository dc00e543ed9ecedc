"""After any fault the input is unchanged, the output is absent or whole, and the next run gives the right bytes.

`CKPTJOBS_FAULTS=50` injects at least 50 of each fault over all jobs, and ten times as many kills.
"""

import os
import random
import shutil
import signal
import subprocess

import pytest

from tests.engine.faults.injection import READS, WRITES, Fault, Run
from tests.engine.faults.scenes import JOBS, Scene
from tests.helpers import process_context

FAULTS = int(os.environ.get("CKPTJOBS_FAULTS", "0"))


@pytest.fixture(scope="module", params=JOBS)
def scene(request, tmp_path_factory):
    return Scene(request.param, tmp_path_factory.mktemp("faults"))


@pytest.fixture
def rounds(request):
    """A seeded generator for each round."""

    def each(times=1):
        count = -(-FAULTS * times // len(JOBS)) or min(times, 2)
        return [random.Random(f"{request.node.name} {number}") for number in range(count)]

    return each


def some_event(scene, rng, names=None):
    return rng.randint(1, sum(not names or name in names for name, _ in scene.clean.events))


def test_a_kill_at_a_random_moment_loses_nothing(scene, rounds):
    for number, rng in enumerate(rounds(10)):
        with_old = rng.random() < 0.7
        for _ in range(20):  # until one lands before the job's end
            scene.reset(with_old)
            if number % 2:
                run = scene.run(kill_after=rng.random() * scene.clean.seconds)
            else:
                run = scene.run(fault=Fault("SIGKILL", some_event(scene, rng)))
            if run.result is None:
                break
        assert run.result is None
        assert scene.state() in ("absent", "old", "new")
        scene.assert_the_next_run_finishes()


def test_a_kill_at_each_step_of_replacing_keeps_one_whole_output(scene, rounds):
    events = scene.clean.events
    aside = events.index(("os.rename", str(scene.out))) + 1
    steps = [number for number, (name, _) in enumerate(events[aside - 1 :], 1) if FAULTS or name == "os.rename"]
    seen = set()
    for step in steps:
        scene.reset()
        assert scene.suffer(Fault("SIGKILL", step, after=("os.rename", str(scene.out)))) is None
        seen.add(state := scene.state())
        if state == "absent":  # between the renames: even a run that may not replace it puts the old one back
            assert scene.run(force=False).result.status == 2
            assert scene.state() == "old"
        scene.assert_the_next_run_finishes()
    assert seen == {"old", "absent", "new"}


@pytest.mark.parametrize(
    ("kind", "names", "message"), [("full", WRITES, "No space"), ("unreadable", READS, "Input/output")]
)
def test_a_failing_disk_is_reported_and_loses_nothing(scene, rounds, kind, names, message):
    for rng in rounds():
        scene.reset()
        result = scene.suffer(Fault(kind, some_event(scene, rng, names)))
        if result.status:
            assert result.status == 1 and message in result.err, result
        state = scene.state()
        assert state == "new" or result.status
        if state == "absent":  # the disk failed between the renames, and the old output waits to be put back
            assert scene.run(force=False).result.status == 2
            assert scene.state() == "old"
        scene.assert_the_next_run_finishes()


def test_a_read_that_fails_once_is_tried_again(scene, rounds):
    for rng in rounds():
        scene.reset()
        result = scene.suffer(Fault("hiccup", some_event(scene, rng, {"preadv"})))
        assert (result.status, scene.state()) == (0, "new"), result


@pytest.mark.parametrize("kind", ["delete", "truncate", "rewrite"])
def test_a_source_that_changes_during_the_copy_is_refused(scene, rounds, kind):
    events = scene.clean.events
    reads = [number for number, (name, _) in enumerate(events, 1) if name == "preadv"]
    victims = [
        path for path in sorted(scene.inputs["new"].rglob("*")) if path.suffix in (".pt", ".distcp", ".safetensors")
    ]
    last_open = max(
        number
        for number, (name, path) in enumerate(events[: reads[-1]], 1)
        if path.endswith(victims[0].suffix) and str(scene.inputs["new"]) in path and name == "open"
    )
    for rng in rounds():
        scene.reset()
        victim = rng.choice(victims)
        at = rng.randint(min(last_open, reads[-1] - 5), reads[-1] - 5)
        result = scene.suffer(Fault(kind, at, victim))
        scene.restore_input()
        assert result.status == 2 and victim.name in result.err, result
        assert scene.state() == "old"
        scene.assert_the_next_run_finishes()


def test_a_second_job_aimed_at_one_output_is_refused(scene):
    scene.reset()
    first_write = [name for name, _ in scene.clean.events].index("pwrite") + 1
    first = Run(scene.words("new"), scene.root, Fault("SIGSTOP", first_write)).wait_until_stopped()
    try:
        second = scene.run("old").result
    finally:
        first.resume()
    assert second.status == 2 and "another job" in second.err, second
    assert (first.result.status, scene.state()) == (0, "new")


def test_two_jobs_that_start_together_do_not_mix(scene, rounds):
    for rng in rounds():
        scene.reset(with_old=rng.random() < 0.5)
        start = process_context().Barrier(2)
        runs = {which: Run(scene.words(which), scene.root, start=start) for which in ("old", "new")}
        results = {which: run.wait().result for which, run in runs.items()}
        assert all(result.status == 0 or "another job" in result.err for result in results.values()), results
        assert results[scene.state()].status == 0
        scene.assert_the_next_run_finishes()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_stops_the_job_and_says_how_to_go_on(scene, name):
    scene.reset()
    first_read = [kind for kind, _ in scene.clean.events].index("preadv") + 1
    result = scene.suffer(Fault(name, first_read))
    assert result.status == 128 + getattr(signal, name) and "same command again" in result.err, result
    assert scene.state() == "old"
    scene.assert_the_next_run_finishes()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return Scene("fsdp-to-hf", tmp_path_factory.mktemp("resume"))


def killed_halfway(scene):
    """With one worker, files are finished one after another."""
    scene.reset()
    run = Run(
        [*scene.words("new", True), "--workers", "1"], scene.root, Fault("SIGKILL", 4, only=("os.rename",))
    ).wait()
    assert run.fired and run.result is None
    return {path.name: path.stat().st_ino for path in scene.out.parent.glob(".out.ckptjobs/*/new/*")}


def test_a_killed_job_keeps_its_finished_files(sharded):
    finished = killed_halfway(sharded)
    assert "resuming" in sharded.assert_the_next_run_finishes().err
    assert sum((sharded.out / name).stat().st_ino == inode for name, inode in finished.items()) >= 2


def test_finished_files_of_a_source_that_has_changed_are_not_kept(sharded):
    killed_halfway(sharded)
    shutil.copytree(sharded.inputs["old"], sharded.inputs["new"], dirs_exist_ok=True, copy_function=shutil.copyfile)
    result = sharded.run().result
    sharded.restore_input()
    assert (result.status, sharded.state()) == (0, "old")


def test_a_disk_that_is_too_small_is_reported_before_anything_is_written(sharded):
    sharded.reset(with_old=False)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", sharded.out.parent], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        result = sharded.run().result
        assert result.status == 1 and "needs" in result.err and "16.4 kB is free" in result.err, result
        assert not list(sharded.out.parent.iterdir())
    finally:
        subprocess.run(["umount", sharded.out.parent], check=True)
