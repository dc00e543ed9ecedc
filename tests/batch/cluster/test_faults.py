"""CKPTJOBS_FAULTS=50 raises the number of times that `submit` is killed."""

import os
import random
import signal

import pytest

from tests.batch.cluster.conftest import drain, queue, slurm
from tests.batch.project import FAULTS, RECORD_AFTER, until
from tests.helpers import ok, snapshot


def test_a_submit_that_is_killed_after_sbatch_loses_no_item_and_doubles_none(project, tmp_path):
    project.write(after=RECORD_AFTER)
    choices, listing = random.Random(0), tmp_path / "steps"

    def submit_new_items(killed_at):
        project.save(*range(len(project.saved), len(project.saved) + 2))
        fault = {"PYTHONPATH": FAULTS, "KILL_SUBMIT": str(killed_at), "STEPS": str(listing)}
        submit = project.start("submit", env=fault)
        submit.communicate()
        return submit.returncode, listing.read_text().splitlines()

    status, steps = submit_new_items(killed_at=-1)
    assert status == 0
    recorded, *_, settled = (n for n, step in enumerate(steps) if step.endswith("/ledger.json"))
    before_the_ledger = [choices.randint(1, recorded) for _ in range(int(os.environ.get("CKPTJOBS_FAULTS", 3)))]
    for step in [*before_the_ledger, steps.index("subprocess.Popen scontrol"), settled]:
        assert submit_new_items(step)[0] == -signal.SIGKILL
        project.ok("submit")
    drain()

    iterations = range(len(project.saved))
    assert project.states() == dict.fromkeys(iterations, "done")
    project.assert_converted(*iterations)
    assert project.conversions() == len(list(project.home.glob("state/*/logs/*/*.out"))) == len(iterations)
    assert sorted(project.after_calls()) == [str(project.output(at)) for at in iterations]


@pytest.mark.parametrize("victim", ["worker", "job"])
def test_a_conversion_over_four_tasks_survives_one_being_killed(project, gate, victim):
    project.save(100)
    project.write(slurm={"tasks": 4}, options={"max_shard_size": "5kB"}, after=RECORD_AFTER)
    project.ok("submit")
    pid, task = min(gate.wait_for(4).items())
    array = min(queue("%F"), key=int)

    if victim == "worker":
        os.kill(pid, signal.SIGKILL)
    else:
        slurm("scancel", "--signal=KILL", f"{array}_{task}")
    until(lambda: queue("%T").count("RUNNING") == 3)
    assert not project.output(100).exists()
    gate.open()
    project.ok("submit", wait=True)

    project.assert_converted(100)
    alone = project.home / "alone"
    ok(
        "fsdp-to-hf",
        input_dir=project.source(100),
        origin_hf_dir=project.home / "base",
        output_dir=alone,
        max_shard_size="5kB",
    )
    assert snapshot(project.output(100), skip=["ckptjobs.json"]) == snapshot(alone, skip=["ckptjobs.json"])
    assert os.listdir(project.output(100).parent) == ["0000100"]
    assert len(project.after_calls()) == 1
    starts = [
        next(project.home.glob(f"state/*/logs/*/{array}_{n}_0_log.out")).read_text().count(" of /") for n in range(4)
    ]
    assert starts == [1 + (victim == "worker" and str(n) == task) for n in range(4)]
