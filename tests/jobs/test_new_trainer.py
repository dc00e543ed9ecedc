"""A trainer that another package adds, the guide's own example, works with every command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

import ckptjobs
from ckptjobs.trainers import entry_points
from ckptjobs.trainers.registry import TRAINERS
from tests.helpers import assert_refused, assert_same_bits, assert_same_tensors, cli, hf_weights, ok
from tests.trainers.fsdp.trainers import saved_pair

GUIDE = Path(__file__).parents[2] / "docs" / "adding-a-trainer.md"


@pytest.fixture
def snap(tmp_path, monkeypatch):
    """The guide's package, as pip installs it: for this process, and for those that a manifest starts."""
    site, guide = tmp_path / "site", GUIDE.read_text()
    info = site / "ckptjobs_snap-1.0.dist-info"
    info.mkdir(parents=True)
    (site / "ckptjobs_snap.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    group, name, value = re.search(r'entry-points\."(.+)"\]\n(\w+) = "(.+)"', guide).groups()
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {value}\n")
    (info / "METADATA").write_text("Name: ckptjobs-snap\nVersion: 1.0\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(GUIDE.parents[1])]))
    monkeypatch.syspath_prepend(site)
    [trainer] = entry_points.installed()
    TRAINERS.insert(0, trainer)
    yield site
    TRAINERS.remove(trainer)


def save_snap(weights, folder, finished=True):
    folder.mkdir(parents=True)
    names = sorted(weights)
    for part in range(2):
        save_file({name.replace(".", "/"): weights[name] for name in names[part::2]}, folder / f"part-{part}.snap")
    if finished:
        (folder / "DONE").write_text("2")


def test_every_command_handles_a_trainer_that_is_defined_in_one_place(snap, tmp_path):
    _, want = saved_pair(tmp_path)
    run, origin = tmp_path / "run", tmp_path / "origin"
    save_snap(hf_weights(origin), run / "snap-9")
    save_snap(want, run / "snap-10")
    save_snap(hf_weights(origin), run / "snap-11", finished=False)

    assert "Snap" in ok("convert", run, tmp_path / "out", origin_hf_dir=origin).err
    assert_same_tensors(hf_weights(tmp_path / "out"), want)
    for target in ("megatron", "dcp"):
        ok("convert", run, tmp_path / target, origin_hf_dir=origin, to=target)
        ok("diff", tmp_path / target, tmp_path / "trained")

    facts = json.loads(ok("inspect", run, json=True).out)
    assert (facts["trainer"], facts["iteration"]) == ("Snap", 10)
    assert [save["finished"] for save in facts["iterations"]] == [True, True, False]
    ok("diff", run, tmp_path / "trained")
    assert cli("diff", run / "snap-9", tmp_path / "trained").status == 1
    assert_same_bits(ckptjobs.open_checkpoint(run)["lm_head.weight"][...], want["lm_head.weight"])
    assert_refused(cli("sat-reshard", input_dir=run, output_dir=tmp_path / "no"), "Snap", "ckptjobs convert")

    ok("init", run, tmp_path / "m.yaml", origin_hf_dir=origin)
    ok("run", tmp_path / "m.yaml")
    assert_same_tensors(hf_weights(tmp_path / "hf" / "run" / "0000010"), want)
    states = {item["iteration"]: item["state"] for item in json.loads(ok("status", tmp_path / "m.yaml", json=True).out)}
    assert states == {10: "done", 11: "waiting"}


def test_a_package_that_does_not_load_is_named(snap, tmp_path):
    (snap / "ckptjobs_snap.py").write_text("import a_missing_library")
    done = subprocess.run([sys.executable, "-m", "ckptjobs", "inspect", tmp_path], capture_output=True, text=True)
    assert done.returncode == 2 and "ckptjobs-snap" in done.stderr and "a_missing_library" in done.stderr
    assert "Traceback" not in done.stderr


def test_without_its_entry_the_save_is_refused_with_what_was_seen_and_what_is_known(tmp_path):
    save_snap(saved_pair(tmp_path)[1], tmp_path / "snap-10")
    for command in (["inspect"], ["init"], ["convert", "--output-dir", tmp_path / "out"]):
        assert_refused(cli(*command, tmp_path / "snap-10"), "no checkpoint", "part-0.snap", "Megatron", "FSDP")
