import shutil

from tests.helpers import snapshot


def test_keep_deletes_its_surplus_outputs_and_never_converts_them_again(project):
    project.save(100, 200, 300, 400)
    project.write()
    project.ok("run")
    sources = snapshot(project.home / "runs")
    project.write(keep={"last": 1, "every": 200})
    assert f"would delete {project.output(100)}" in project.ok("submit", dry_run=True).out
    project.assert_converted(100, 300)

    project.ok("run")

    assert sorted(path.name for path in (project.home / "hf/dense").iterdir()) == ["0000200", "0000400"]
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
