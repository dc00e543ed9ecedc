"""`job: average` in a manifest."""

import os
import shutil

from tests.batch.project import Project
from tests.helpers import assert_same_tensors, hf_weights
from tests.jobs.test_average import mean_of


def test_each_iteration_gets_its_window_and_only_a_new_save_makes_it_stale(tmp_path):
    def assert_means(*windows):
        for window in windows:
            want = mean_of([project.saved["dense", at] for at in window])
            assert_same_tensors(hf_weights(project.output(window[-1])), want)

    project = Project(tmp_path)
    project.write(job="average", options={"last": 2})
    project.save(10)
    project.ok("run")
    assert 10 not in project.states() and project("status").status == 0

    project.save(20, 30)
    project.ok("run")
    assert_means((10, 20), (20, 30))
    for path in project.source(10).iterdir():
        os.utime(path)
    assert project.states() == {20: "done", 30: "done"}

    shutil.rmtree(project.source(10))
    project.save(10, tracker=False)
    assert project.states() == {20: "stale", 30: "done"}
    project.ok("run")
    assert_means((10, 20), (20, 30))

    shutil.rmtree(project.source(10))
    assert project.states() == {20: "done", 30: "done"} and project("status").status == 0
