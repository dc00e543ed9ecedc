"""`on_failure`, `link` and `redo` in real Slurm jobs."""

import shutil
from pathlib import Path

from tests.batch.cluster.conftest import drain, queue, slurm
from tests.batch.project import RECORD_ALERT, metrics, until
from tests.helpers import assert_same_tensors, hf_weights

HELD = {"extra": {"hold": True}}


def test_a_job_tells_on_failure_itself_and_a_name_with_quotes_and_a_newline_stays_text(project):
    name = 'it\'s "a"\n$(touch pwned) `touch pwned` \\n %j {run}'
    project.save(100, 200, run=name)
    next(project.source(200, name).glob("*.distcp")).write_bytes(b"")
    project.write(runs=["*"], on_failure=RECORD_ALERT, link="serve/{run}")

    project.ok("submit")
    drain()

    item = project.item(200, name)
    assert project.alerts() == [(name, "200", "refused", item["reason"], item["log"])]
    assert "$(touch pwned)" in item["reason"] and "cut short" in Path(item["log"]).read_text()
    assert_same_tensors(hf_weights(project.home / "serve" / name), project.saved[name, 100])
    samples = metrics(project("status", prometheus=True).out)
    troubles = [(labels["run"], labels["reason"]) for metric, labels, _ in samples if metric == "trouble"]
    assert troubles == [(name, item["reason"][:300])]
    assert "nothing to submit" in project.ok("submit").out
    assert len(project.alerts()) == 1
    assert not list(project.home.rglob("pwned"))


def test_the_next_submit_tells_on_failure_of_what_no_job_could(project):
    project.save(100, 200)
    project.write(slurm=HELD, iterations=[100], on_failure=RECORD_ALERT)
    project.ok("submit")
    shutil.rmtree(project.source(100))
    slurm("scontrol", "release", *queue())
    drain()
    assert not project.alerts()

    for _ in range(2):
        project.ok("submit")
        assert [alert[:3] for alert in project.alerts()] == [("dense", "100", "missed")]


def test_an_older_iteration_that_ends_last_leaves_the_link_and_so_does_a_redo(project):
    link = project.home / "serve/dense"
    project.save(100, 200)
    project.write(slurm=HELD, link="serve/{run}")
    project.ok("submit")
    jobs = {iteration: project.item(iteration)["job_id"] for iteration in (100, 200)}

    slurm("scontrol", "release", jobs[200])
    until(lambda: project.states() == {100: "queued", 200: "done"})
    assert link.resolve() == project.output(200)
    slurm("scontrol", "release", jobs[100])
    drain()
    project.assert_converted(100)
    assert link.resolve() == project.output(200)

    project.write(link="serve/{run}", keep={"last": 1})
    project.ok("submit")
    assert not project.output(100).exists()
    project.ok("redo", "dense", 100, wait=True)
    project.assert_converted(100)
    assert_same_tensors(hf_weights(link), project.saved["dense", 200])
    events = [event for event in project.history() if event["iteration"] == 100]
    assert [event["what"] for event in events] == ["done", "pruned", "done"]
    assert events[0]["job_id"] == jobs[100] and events[0]["seconds"] > 0
