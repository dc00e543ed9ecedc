import hashlib
import subprocess
from pathlib import Path

import pytest

from ckptjobs.batch.manifest.settings import Container
from ckptjobs.batch.task import container
from tests.batch.cluster.conftest import box, slurm
from tests.batch.project import RECORD_AFTER, Project
from tests.helpers import assert_refused, ok, snapshot


def scatter(project):
    """The run lies behind a link, and the origin's files are links into a store, as in the Hub's cache."""
    elsewhere = project.home.with_name("elsewhere")
    (elsewhere / "blobs").mkdir(parents=True)
    (project.home / "runs").rename(elsewhere / "runs")
    (project.home / "runs").symlink_to(elsewhere / "runs")
    project.home.with_name("shortcut").symlink_to("elsewhere")
    for number, path in enumerate(sorted((project.home / "base").iterdir())):
        path.rename(elsewhere / "blobs" / path.name)
        path.symlink_to(f"../../{'shortcut' if number % 2 else 'elsewhere'}/blobs/{path.name}")


@pytest.mark.parametrize(
    ("runtime", "command"), [("apptainer", "submit"), ("podman", "submit"), ("podman", "run"), ("apptainer", "run")]
)
def test_an_item_gives_the_same_files_inside_a_container(tmp_path, runtime, command):
    project = Project(tmp_path / "it's $(touch pwned); `id` é")
    project.save(100)
    scatter(project)
    gpus = {"partition": "gpu", "gpus": 1} if runtime == "apptainer" else {}
    project.write({"container": box(runtime)}, slurm=gpus, after=RECORD_AFTER)

    project.ok(command, wait=command == "submit")

    project.assert_converted(100)
    outside = tmp_path / "outside"
    ok("fsdp-to-hf", input_dir=project.source(100), origin_hf_dir=project.home / "base", output_dir=outside)
    assert snapshot(project.output(100), skip=["ckptjobs.json"]) == snapshot(outside, skip=["ckptjobs.json"])
    if runtime == "apptainer":
        digest = hashlib.sha256(Path(box(runtime)["image"]).read_bytes()).hexdigest()
    else:
        digest = slurm("podman", "images", "--quiet", "--no-trunc", box(runtime)["image"]).removeprefix("sha256:")
    assert project.receipt(100)["batch"]["image_digest"] == f"sha256:{digest}"
    assert project.after_calls() == [str(project.output(100))]
    assert not list(tmp_path.rglob("pwned"))


@pytest.mark.parametrize("runtime", ["apptainer", "podman"])
def test_an_input_is_read_only_even_inside_the_outputs_folder(tmp_path, runtime):
    (source := tmp_path / "source").mkdir()
    line = container.command(Container(**box(runtime)), container.mounts([source], [source], [tmp_path]), gpus=None)
    done = subprocess.run([*line, "touch", tmp_path / "new", source / "new"], capture_output=True, text=True)
    assert "Read-only" in done.stderr
    assert list(tmp_path.rglob("new")) == [tmp_path / "new"]


def test_the_image_runs_as_a_user_that_it_does_not_know():
    podman = box("podman")
    line = ["podman", "run", "--rm", "--network=host", "--user=4321:4321", "--passwd=false", *podman["args"]]
    assert slurm(*line, podman["image"], "--version").startswith("ckptjobs ")
    slurm(*line, "--entrypoint=python", podman["image"], "-c", "import torch._dynamo, transformers.modeling_utils")


def test_the_image_has_the_compiled_loops_and_no_compiler():
    check = "import shutil, ckptjobs.tensors._loops; print(shutil.which('cc'))"
    assert (
        slurm("apptainer", "exec", *box("apptainer")["args"], box("apptainer")["image"], "python", "-Ic", check)
        == "None"
    )


def test_a_path_that_cannot_be_mounted_and_a_missing_image_are_refused_by_name(project):
    project.save(100, run="a:b")
    project.write({"container": box("apptainer")}, runs=["a:b"])
    assert_refused(project("run"), "a:b", "cannot mount")
    project.write({"container": box("apptainer") | {"image": "absent.sif"}}, runs=["a:b"])
    assert_refused(project("submit"), project.home / "absent.sif")
