"""What every job promises about its output folder, tried through `fsdp-to-hf`."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import zlib

import pytest
import xxhash

import ckptjobs
from ckptjobs.engine import output_files, receipt
from tests.helpers import assert_refused, assert_same_tensors, bits, cli, hf_weights, save_dcp, snapshot, words
from tests.trainers.fsdp.trainers import saved_pair


@pytest.fixture
def job(tmp_path):
    model, want = saved_pair(tmp_path)
    for iteration in (10, 20):
        save_dcp(model.state_dict(), tmp_path / "run" / f"iter_{iteration:07d}")
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("20")

    def run(output="out", **flags):
        return cli("fsdp-to-hf", **run.paths | {"output_dir": tmp_path / output}, **flags)

    run.paths = {"input_dir": tmp_path / "run", "origin_hf_dir": tmp_path / "origin", "output_dir": tmp_path / "out"}
    run.want = want
    return run


def test_the_receipt_says_what_was_made_from_what(job, tmp_path):
    assert job(max_shard_size="20kB").status == 0
    written = json.loads((tmp_path / "out" / "ckptjobs.json").read_text())

    assert (written["version"], written["job"], written["tool_version"]) == (1, "fsdp-to-hf", ckptjobs.__version__)
    assert (written["source"]["iteration"], written["options"]["max_shard_size"]) == (20, 20_000)
    files = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir() if path.name != "ckptjobs.json"}
    assert written["files"] == {n: {"size": len(d), "xxh128": xxhash.xxh3_128_hexdigest(d)} for n, d in files.items()}


def test_a_receipt_of_version_1_opens(tmp_path):
    (tmp_path / "ckptjobs.json").write_text(
        '{"version": 1, "job": "sat-reshard", "options": {"target_tp": 2}, "details": {}, "batch": null,'
        '"source": {"path": "/runs/glm/release", "iteration": "release", "fingerprint": "0123456789abcdef"},'
        '"files": {"latest": {"size": 7, "xxh128": "00"}}, "tool_version": "0.1.0", "xxh128": "00"}'
    )
    found = receipt.read(tmp_path)
    assert (found.job, found.source.iteration, found.files["latest"]["size"]) == ("sat-reshard", "release", 7)


def test_the_files_do_not_depend_on_the_number_of_workers(job, tmp_path):
    assert job("one", workers=1).status == job("many", workers=9).status == 0
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "many")


def test_a_dry_run_gives_the_true_size_and_writes_nothing(job, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    said = job("new/out", dry_run=True).out
    assert sorted(tmp_path.rglob("*")) == before
    job()
    size = sum(path.stat().st_size for path in (tmp_path / "out").iterdir() if path.name != "ckptjobs.json")
    assert "model.safetensors" in said and f"({size} bytes)" in said


def test_an_empty_folder_is_filled_and_a_model_is_replaced_only_by_force(job, tmp_path):
    (tmp_path / "out").mkdir()
    assert job(max_shard_size="20kB").status == 0
    assert_refused(job(), "--force")
    assert job(force=True).status == 0
    assert [path.name for path in (tmp_path / "out").glob("*.safetensors*")] == ["model.safetensors"]

    shutil.copytree(tmp_path / "origin", tmp_path / "theirs")
    (tmp_path / "link").symlink_to("theirs")
    assert job("link", force=True).status == 0
    assert_same_tensors(hf_weights(tmp_path / "theirs"), job.want)


@pytest.mark.parametrize(
    ("output", "mention"),
    [
        (".", "input"),
        ("origin", "input"),
        ("run", "input"),
        ("run/iter_0000020", "input"),
        ("run/iter_0000010", "input"),
        ("to origin", "input"),
        ("models", "a/config.json"),
        ("other run", "iter_0000010"),
        ("ours", "notes.txt"),
        ("ours/notes.txt", "a file"),
        ("ours/notes.txt/below", "a file"),
    ],
)
def test_force_deletes_nothing_but_one_checkpoint(job, tmp_path, output, mention):
    (tmp_path / "to origin").symlink_to("origin")
    shutil.copytree(tmp_path / "origin", tmp_path / "models" / "a")
    shutil.copytree(tmp_path / "run", tmp_path / "other run")
    job("ours")
    (tmp_path / "ours" / "notes.txt").write_text("three days of evaluation")
    before = snapshot(tmp_path)

    assert_refused(job(output, force=True), mention)
    assert snapshot(tmp_path) == before


def test_files_follow_the_umask_and_a_setgid_folder(job, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team").chmod(0o2775)
    before = os.umask(0o002)
    try:
        job("team/out")
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "team" / "out").stat().st_mode) == 0o2775
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "team" / "out").iterdir()} == {0o664}


@pytest.mark.parametrize("stored_crc", [True, False])
def test_a_record_that_fails_its_crc_is_refused_unless_none_was_stored(job, tmp_path, stored_crc):
    path = tmp_path / "run" / "iter_0000020" / "__0_0.distcp"
    data, raw = path.read_bytes(), bits(job.want["model.norm.weight"]).numpy().tobytes()
    data = data.replace(raw, bytes([raw[0] ^ 1]) + raw[1:])
    path.write_bytes(data if stored_crc else data.replace(zlib.crc32(raw).to_bytes(4, "little"), bytes(4)))

    result = job()

    if stored_crc:
        assert_refused(result, "__0_0.distcp", "model.norm.weight", "CRC")
    assert (tmp_path / "out").exists() != stored_crc
    assert not list(tmp_path.glob(".out*"))


def test_a_write_back_error_that_the_kernel_reports_once_fails_the_job(job, tmp_path, monkeypatch):
    failures, fsync = [OSError(errno.EIO, "Input/output error")], os.fsync

    def failing_once(descriptor):
        if failures and os.readlink(f"/proc/self/fd/{descriptor}").endswith("model.safetensors"):
            raise failures.pop()
        fsync(descriptor)

    monkeypatch.setattr(output_files, "_RELEASE_EVERY", 1000)
    monkeypatch.setattr(output_files, "_FLUSH_EVERY", 1000)
    monkeypatch.setattr(os, "fsync", failing_once)
    result = job()
    assert result.status == 1 and "model.safetensors: Input/output error" in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("extra", "mention"),
    [
        (["--dtpe", "float16"], "--dtype"),
        (["--dtype", "int3"], "int3"),
        (["--workers", "0"], "--workers"),
        (["--iteration"], "expected one"),
        (["--max-shard-size", "big"], "5GB"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(job, extra, mention):
    assert_refused(cli(*words("fsdp-to-hf", **job.paths), *extra), mention)


def test_a_plain_copy_imports_neither_torch_nor_transformers(job, tmp_path):
    code = "import sys, ckptjobs.cli as c; print(c.main(sys.argv[1:]), {'torch', 'transformers'} & sys.modules.keys())"
    for line in (
        words("fsdp-to-hf", **job.paths),
        words("hf-to-dcp", input_dir=tmp_path / "out", output_dir=tmp_path / "dcp"),
        ["inspect", tmp_path / "run"],
    ):
        assert subprocess.run([sys.executable, "-c", code, *line], capture_output=True, text=True).stdout.endswith(
            "0 set()\n"
        )
