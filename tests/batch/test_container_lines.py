"""What can be checked without a runtime: the image's lock, and the lines for the runtimes that CI lacks."""

import os
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ckptjobs import Refusal
from ckptjobs.batch.manifest.settings import Container
from ckptjobs.batch.task import container
from tests.batch.project import REPOSITORY


def pins(name):
    lines = (line.partition("==") for line in (REPOSITORY / name).read_text().splitlines() if "==" in line)
    return {canonicalize_name(package): version for package, _, version in lines}


def test_the_image_has_the_tested_version_of_every_dependency():
    image, tested = pins("containers/requirements.lock"), pins("requirements.lock")
    assert {name: tested.get(name, version) for name, version in image.items()} == image
    for wanted in map(Requirement, requires("ckptjobs")):
        assert wanted.marker or image[canonicalize_name(wanted.name)] in wanted.specifier


def test_docker_runs_as_the_user_with_the_jobs_gpus_alone(tmp_path):
    mounts = container.mounts([], [], [tmp_path])
    line = container.command(Container(runtime="docker", image="app", args=("--init",)), mounts, gpus="2,3")
    assert (line[:2], line[-2:]) == (["docker", "run"], ["--init", "app"])
    wanted = {f"--user={os.getuid()}:{os.getgid()}", '--gpus="device=2,3"', f"--volume={tmp_path}:{tmp_path}:rw"}
    assert wanted <= set(line)
    assert "--env=CUDA_VISIBLE_DEVICES" not in line
    without = container.command(Container(runtime="docker", image="app"), mounts, gpus=None)
    assert set(without) - set(line) == {"--env=NVIDIA_VISIBLE_DEVICES=void"}


@pytest.mark.parametrize("name", ["$(date)", "`date`", "$HOME", "two words"])
def test_pyxis_gets_no_path_that_its_shell_script_would_read(tmp_path, name):
    (tmp_path / name).mkdir()
    mounts = container.mounts([tmp_path / name], [], [])
    with pytest.raises(Refusal, match="pyxis cannot mount a path with"):
        container.command(Container(runtime="pyxis", image="/app.sqsh"), mounts, gpus=None)
    assert f"--bind={mounts[0]}" in container.command(Container(runtime="apptainer", image="/app.sif"), mounts, None)


def test_pyxis_gets_its_mounts_in_one_flag_of_srun(tmp_path):
    (source := tmp_path / "source").mkdir()
    mounts = container.mounts([source], [source], [tmp_path])
    line = container.command(Container(runtime="pyxis", image="/app.sqsh"), mounts, gpus="0")
    assert line[:2] == [
        "--container-image=/app.sqsh",
        f"--container-mounts={tmp_path}:{tmp_path}:rw,{source}:{source}:ro",
    ]
