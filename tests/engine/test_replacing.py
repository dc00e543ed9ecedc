"""Replacing an output deletes what its receipt lists, unchanged, and nothing else."""

import json
import os
import shutil

import pytest

from ckptjobs import storage
from ckptjobs.engine import receipt
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, save_dcp, snapshot
from tests.trainers.fsdp.trainers import saved_pair


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    model, want = saved_pair(root)
    save_dcp(model.state_dict(), root / "in")
    return root, want


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def force(saved, out):
    root, _ = saved
    return lambda: cli("fsdp-to-hf", input_dir=root / "in", origin_hf_dir=root / "origin", output_dir=out, force=True)


def edit_in_secret(path):
    """The size and the modification time stay."""
    before = path.stat()
    with open(path, "r+b") as file:
        last = path.read_bytes()[-1]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def link_in_place(path):
    path.symlink_to(path.rename(path.parent.parent / path.name))


def annotate(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"note": "the best so far"}))


CHANGES = {
    "README.md": lambda path: path.write_text("mine"),
    "model-00001-of-00002.safetensors": lambda path: path.write_text("mine"),
    "empty": lambda path: path.mkdir(),
    "dangling": lambda path: path.symlink_to("nowhere"),
    "config.json": edit_in_secret,
    "model.safetensors": edit_in_secret,
    "generation_config.json": link_in_place,
    "ckptjobs.json": annotate,
}


@pytest.mark.parametrize("large", [receipt.LARGE, 100], ids=["small files", "large files"])
@pytest.mark.parametrize("name", CHANGES)
def test_what_a_user_added_or_edited_is_never_deleted(force, out, monkeypatch, name, large):
    monkeypatch.setattr(receipt, "LARGE", large)
    force()
    CHANGES[name](out / name)
    before = snapshot(out), sorted(os.listdir(out))

    assert_refused(force(), name)

    assert (snapshot(out), sorted(os.listdir(out))) == before


def test_a_large_file_is_read_again_only_if_its_times_changed_and_then_once(force, out, monkeypatch, saved):
    read, checksum = [], receipt.file_checksum
    monkeypatch.setattr(receipt, "LARGE", 10_000)
    monkeypatch.setattr(receipt, "file_checksum", lambda path: read.append(path.name) or checksum(path))
    force()
    assert (force().status, read.count("model.safetensors")) == (0, 0)

    os.utime(out / "model.safetensors", (1, 1))
    (out / "config.json").unlink()
    assert (force().status, read.count("model.safetensors")) == (0, 1)
    assert_same_tensors(hf_weights(out), saved[1])


def before_renaming(monkeypatch, name, action):
    rename = storage.rename

    def hooked(source, target):
        if source.name == name:
            action(source)
        rename(source, target)

    monkeypatch.setattr(storage, "rename", hooked)


def test_a_file_that_appears_just_before_the_rename_stays_where_it_is(force, out, monkeypatch):
    force()
    before = snapshot(out)
    before_renaming(monkeypatch, "out", lambda folder: (folder / "scores.json").write_text("mine"))

    assert_refused(force(), "scores.json")

    assert (out / "scores.json").read_text() == "mine"
    assert snapshot(out, skip=["scores.json"]) == before
    assert os.listdir(out.parent) == ["out"]


def test_a_file_that_appears_after_the_last_check_is_set_beside_the_output(force, out, monkeypatch):
    force()
    before_renaming(monkeypatch, "replaced", lambda folder: (folder / "scores.json").write_text("mine"))

    result = force()

    (kept,) = out.parent.glob("out.kept-*")
    assert result.status == 0 and str(kept) in result.err
    assert os.listdir(kept) == ["scores.json"]


@pytest.mark.parametrize("taken", [False, True], ids=["an empty folder in its place", "another model in its place"])
def test_an_output_that_a_killed_job_had_moved_aside_unchecked_is_not_lost(force, out, saved, taken):
    force()
    (out / "scores.json").write_text("mine")
    (out.parent / ".out.ckptjobs").mkdir()
    out.rename(out.parent / ".out.ckptjobs/old")
    if taken:
        shutil.copytree(saved[0] / "origin", out)
    else:
        out.mkdir()

    force()

    assert [path.read_text() for path in out.parent.glob("out*/scores.json")] == ["mine"]


def test_a_folder_without_a_receipt_or_weights_is_no_checkpoint(force, out):
    out.mkdir()
    for name in ("README.md", "config.json", "modeling_mine.py"):
        (out / name).write_text("mine")
    assert_refused(force(), "no weights", "modeling_mine.py")
    assert len(os.listdir(out)) == 3
