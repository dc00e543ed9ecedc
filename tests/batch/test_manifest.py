"""Manifests as people write them, and as they get them wrong."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptjobs import jobs
from ckptjobs.batch import manifest
from ckptjobs.batch.manifest import items
from ckptjobs.core import yaml_tree
from ckptjobs.core.errors import Refusal
from tests.batch.project import REPOSITORY
from tests.helpers import assert_refused, cli, ok

CLEAN = """\
version: 1
slurm: {time: "240", mem: 8G}
runs:
  modèle:  # l'entraînement
    job: fsdp-to-hf
    input: runs/dense
    output: hf/{run}/{iteration:07d}
    iterations: {every: 2000, from: 3000}
    options: {origin_hf_dir: base}
"""


@pytest.fixture
def trained(project):
    project.save(2000, 4000, 5000, 6000)
    return project


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}\n\n---\n".encode(),
        CLEAN.replace("2000", "0002000").encode(),
        CLEAN.replace("{every: 2000, from: 3000}", "[0004000, 6000]").encode(),
        CLEAN.replace('"240"', "4:00:00").replace("8G", "8 GB").encode(),
        CLEAN.replace('"240"', "0-04").encode(),
        CLEAN.replace("runs/dense", "~/runs/dense/").replace("hf/{", "~/hf/{").replace(": base", ": ~/base").encode(),
        CLEAN.replace("origin_hf_dir", "origin-hf-dir").encode(),
    ],
    ids=range(11),
)
def test_a_manifest_as_people_save_and_type_it_gives_the_same_items(trained, monkeypatch, data):
    monkeypatch.setenv("HOME", str(trained.home))
    trained.manifest.write_bytes(data)
    expected = [("modèle", at, "pending", str(trained.output(at, "modèle"))) for at in (4000, 6000)]
    assert [(item["run"], item["iteration"], item["state"], item["output"]) for item in trained.items()] == expected
    script = trained.ok("submit", dry_run=True).out
    assert "--time=240\n" in script and "--mem=8G\n" in script


@pytest.mark.parametrize(
    ("old", "new", "mentions"),
    [
        ("iterations:", "iteratoins:", ["line 8", "`iterations`"]),
        ("mem:", "memory:", ["line 2", "`mem`"]),
        ("origin_hf_dir", "origin", ["line 9", "origin_hf_dir"]),
        ("    job:", "    input: a\n    job:", ["line 7", "line 5", "'input'"]),
        ("fsdp-to-hf", "fsdp2hf", ["line 5", "nearest is fsdp-to-hf"]),
        ("fsdp-to-hf", "xyz", ["line 5", "Choose one of convert, "]),
        ("version: 1", "version: 2", ["line 1", "version '2'"]),
        ("version: 1", "", ["lacks the key `version`"]),
        ("    input: runs/dense\n", "", ["line 4", "`input`"]),
        ("{origin_hf_dir: base}", "{}", ["line 9", "origin_hf_dir", "required"]),
        ("base}", "base, dtype: float7}", ["line 9", "float7"]),
        ("base}", "base, force: true}", ["line 9", "decides"]),
        ("/{iteration:07d}", "", ["line 7", "one output"]),
        ("{run}", "{name}", ["line 7", "{name}"]),
        ("{run}", "{run.__class__}", ["line 7", "placeholder"]),
        ("07d", "999999999d", ["line 7", "format"]),
        ("hf/{run}", "{run}", ["line 7", "quotes"]),
        ("every: 2000", "every: 0", ["line 8", "every"]),
        ("{every: 2000, from: 3000}", "[10,000]", ["line 8", "comma"]),
        ("{every: 2000, from: 3000}", "newest", ["line 8", "latest"]),
        ('"240"', "4h", ["line 2", "4:00:00"]),
        ("mem: 8G", 'partition: "a\\nb"', ["line 2", "one line"]),
        ("mem: 8G", "extra: {array: 0-9}", ["line 2", "slurm.tasks"]),
        ("    job:", "    slurm: {nodes: 2}\n    job:", ["line 5", "nodes"]),
        ("    job:", "    target_tp: 2\n    job:", ["line 5", "no target_tp"]),
        ("    job:", "    after: sbatch eval.sbatch\n    job:", ["line 5", "list"]),
        ("    job:", "\tjob:", ["line 5", "tabs"]),
        ("job: ", "job:\xa0", ["line 6", "no-break spaces"]),
        ("modèle", "../up", ["line 4", "slash"]),
        ("runs/dense", "!!python/object/apply:os.getcwd []", ["line 6", "tags"]),
        (CLEAN, "# nothing\n", ["empty"]),
    ],
)
def test_a_wrong_manifest_is_refused_with_its_line(tmp_path, old, new, mentions):
    path = tmp_path / "wrong.yaml"
    path.write_text(CLEAN.replace(old, new))
    assert_refused(cli("run", path), path, *mentions)
    assert list(tmp_path.iterdir()) == [path]


def test_a_manifest_in_a_legacy_encoding_is_refused_by_its_cause(tmp_path):
    (tmp_path / "m.yaml").write_bytes(CLEAN.encode("cp1252"))
    assert_refused(cli("status", tmp_path / "m.yaml"), "line 4", "UTF-8")


@pytest.mark.parametrize(
    ("output", "cause"), [("hf/./a/{iteration:07d}", "one output"), ("hf/a/0002000/{iteration}", "inside")]
)
def test_two_runs_cannot_share_an_output(trained, output, cause):
    trained.write(input="runs/dense", runs={"a": {}, "b": {"output": output}})
    assert_refused(trained("run"), cause, "line")
    assert not (trained.home / "hf").exists()


def test_each_target_degree_is_an_item_with_its_own_output(trained):
    text = "version: 1\nruns:\n  glm: {job: sat-reshard, input: runs/dense, target_tp: %s, output: '%s'}\n"
    trained.manifest.write_text(text % ("[4, 2]", "tp{target_tp}"))
    assert [(item["target_tp"], item["output"][-3:]) for item in trained.items()] == [(4, "tp4"), (2, "tp2")]
    trained.manifest.write_text(text % ("[4, 2]", "one"))
    assert_refused(trained("status"), "{target_tp}")
    trained.manifest.write_text(text % ("[4, 04]", "tp{target_tp}"))
    assert_refused(trained("status"), "twice")


def test_a_runs_slurm_settings_are_merged_and_its_other_keys_replace_the_defaults(trained):
    top = {"slurm": {"partition": "gpu", "time": 10, "extra": {"qos": "low", "exclusive": True}}}
    own = {"slurm": {"time": 20, "extra": {"nice": 5, "exclusive": False}}, "iterations": [4000]}
    trained.write(top, runs={"dense": own})
    script = trained.ok("submit", dry_run=True).out
    assert all(f"#SBATCH --{flag}\n" in script for flag in ("partition=gpu", "time=20", "qos=low", "nice=5"))
    assert "exclusive" not in script
    assert trained.states() == {4000: "pending"}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
LADDER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))


@pytest.mark.parametrize(
    "text",
    [
        "#" * (yaml_tree.MOST_BYTES + 1),
        "[" * 100_000,
        LAUGHS,
        LADDER,
        CLEAN.replace("{every: 2000, from: 3000}", str(list(range(1, items.MOST_ITEMS + 2)))),
    ],
    ids=["size", "nesting", "aliases", "nesting by aliases", "items"],
)
def test_a_manifest_past_a_limit_is_refused(tmp_path, text):
    (tmp_path / "m.yaml").write_text(text)
    assert_refused(cli("status", tmp_path / "m.yaml"), "limit")


PIECES = [
    *"{}[]:,&*!#'\"\\\n\t-~%?|>",
    ": ",
    "null",
    "0",
    "-1",
    "9" * 5000,
    "&a ",
    "*a",
    "{iteration}",
    '"\\ud800"',
    "²",
]


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 12), st.sampled_from(PIECES)), min_size=1, max_size=3))
def test_a_mangled_manifest_loads_or_is_refused_by_its_name(edits):
    path = REPOSITORY / "jobs/nightly.yaml"
    text = "".join(line.partition("#")[0].rstrip() + "\n" for line in path.read_text().splitlines())
    for at, cut, piece in edits:
        text = text[: at % len(text)] + piece + text[at % len(text) + cut :]
    try:
        assert manifest.parse(text.encode(), path).runs
    except Refusal as refusal:
        assert refusal.where.startswith(str(path))


def test_each_job_has_a_ready_manifest_and_all_of_them_load():
    loaded = {path.stem: manifest.load(path) for path in (REPOSITORY / "jobs").glob("*.yaml")}
    assert loaded.keys() >= {*jobs.JOBS, "nightly"}
    for job in jobs.JOBS:
        assert {run.job for run in loaded[job].runs.values()} == {job}


def test_init_writes_a_manifest_that_converts_the_folder_it_was_shown(project):
    name = "v2: {best} #1"
    project.save(100, 200, run=name)
    ok("init", project.home / "runs" / name, project.manifest, origin_hf_dir=project.home / "base")
    project.ok("run")
    project.assert_converted(200, run=name)

    written = project.manifest.read_text()
    assert_refused(cli("init", project.home / "runs" / name, project.manifest), "exists")
    assert project.manifest.read_text() == written
    assert_refused(cli("init", project.home / "state", project.home / "new.yaml"), "no checkpoint")
