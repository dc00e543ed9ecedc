import errno
import os
import shutil
import time

from ckptjobs import storage
from tests.batch.project import RECORD_AFTER
from tests.helpers import assert_refused, snapshot


def outputs(project):
    return [int(name) for name in sorted(os.listdir(project.home / "hf/dense"))]


def an_hour_passes(project):
    """For the outputs alone: a source's times are its fingerprint."""
    for receipt in project.home.glob("hf/*/*/ckptjobs.json"):
        os.utime(receipt, (time.time() - 3600,) * 2)


def date(project, iteration, seconds_ago):
    os.utime(project.source(iteration) / ".metadata", (time.time() - seconds_ago,) * 2)


def test_keep_deletes_its_surplus_outputs_and_never_converts_them_again(project):
    project.save(100, 200, 300, 400)
    project.write()
    project.ok("run")
    sources = snapshot(project.home / "runs")
    project.write(keep={"last": 1, "every": 200})
    assert f"would delete {project.output(100)}" in project.ok("submit", dry_run=True).out
    project.assert_converted(100, 300)

    project.ok("run")

    assert outputs(project) == [200, 400]
    assert snapshot(project.home / "runs") == sources
    project.write()
    project.ok("run", retry=True)
    assert project.states() == {100: "pruned", 200: "done", 300: "pruned", 400: "done"}
    assert project.conversions() == 4


def test_keep_spares_what_is_not_its_own_alone_and_what_another_run_reads(project):
    project.save(100, 200, 300, 400, 500)
    project.write(iterations=[100])
    shutil.copy(project.manifest, project.home / "other.yaml")
    mine, project.manifest = project.manifest, project.home / "other.yaml"
    project.ok("run")
    project.manifest = mine
    project.write()
    project.ok("run")
    (project.output(200) / "scores.json").write_text("{}")
    project.output(300).rename(project.home / "archive")
    project.output(300).symlink_to(project.home / "archive")
    (project.home / "runs/student").mkdir()
    project.write(keep={"last": 1}, runs={"dense": {}, "student": {"options": {"origin_hf_dir": "hf/dense/0000400"}}})

    result = project.ok("run")

    project.assert_converted(100, 200, 300, 400, 500)
    assert "scores.json" in result.err


def test_an_edited_output_is_neither_pruned_nor_converted_again(project):
    project.save(100, 200)
    project.write()
    project.ok("run")
    for iteration in (100, 200):
        config = project.output(iteration) / "config.json"
        config.write_text(config.read_text().replace("silu", "gelu"))
    before = snapshot(project.home / "hf")
    project.save(200)
    project.write(keep={"last": 1})

    assert_refused(project("run"), f"{project.output(200)}: this output is not replaced", "config.json")
    project.save(300)
    assert f"{project.output(100)}: `keep` does not delete this" in project("run").err

    shutil.rmtree(project.output(300))
    assert snapshot(project.home / "hf") == before


def test_a_backlog_is_converted_only_where_it_is_kept_and_after_gets_the_newest_last(project):
    project.save(10, 20, 30, 40, 50)
    project.write(keep={"last": 2, "every": 20}, after=RECORD_AFTER)
    assert project.states() == {10: "waiting", 20: "pending", 30: "waiting", 40: "pending", 50: "pending"}

    project.ok("run")

    assert project.states() == {10: "pruned", 20: "done", 30: "pruned", 40: "done", 50: "done"}
    assert project.after_calls() == [str(project.output(iteration)) for iteration in (20, 40, 50)]
    assert project.conversions() == 3


def test_an_earlier_iteration_takes_the_place_of_one_that_is_refused(project):
    project.save(10, 20, 30)
    next(project.source(30).glob("*.distcp")).unlink()
    project.write(keep={"last": 1})
    assert project("run").status == 2
    assert project.states() == {10: "pruned", 20: "done", 30: "refused"}


def test_after_a_rollback_keep_holds_the_new_models_and_lets_the_abandoned_go(project):
    project.save(100, 200, 300, 400)
    for iteration in (100, 200, 300, 400):
        date(project, iteration, 3600 - iteration)
    project.write(keep={"last": 2})
    project.ok("run")
    an_hour_passes(project)
    shutil.rmtree(project.source(300))  # 400 stays, ahead of the tracker

    project.save(200, 250)
    project.ok("run")

    assert outputs(project) == [200, 250]
    project.assert_converted(200, 250)


def test_a_run_copied_in_another_order_or_with_its_newest_sources_deleted_keeps_its_newest(project):
    project.save(100, 200, 300)
    date(project, 100, 10)
    date(project, 200, 20)
    date(project, 300, 30)
    project.write(keep={"last": 1})
    project.ok("run")
    project.assert_converted(300)

    shutil.rmtree(project.source(300))
    project.ok("run")
    assert outputs(project) == [300]


def test_keep_makes_room_where_not_one_byte_can_be_written(project, monkeypatch):
    project.save(100, 200)
    project.write()
    project.ok("run")
    project.write(keep={"last": 1})
    write = storage.write_flushed

    def over_quota(path, data):
        if project.output(100).exists():
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        write(path, data)

    monkeypatch.setattr(storage, "write_flushed", over_quota)
    project.ok("run")
    project.write()
    assert project.states() == {100: "pruned", 200: "done"}
