"""The Hub's real client, publishing to a stand-in."""

import getpass
import json
import socket
import subprocess
import sys
import tempfile
import time

import pytest
import safetensors.torch

from ckptjobs.engine import receipt
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, tiny_model

OUT = "hf://org/model@step1"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(folders):
        tiny_model(seed=seed, num_hidden_layers=1).save_pretrained(folder)
        (folder / "README.md").write_text("the origin's card")
    return folders


def assert_holds(files, model):
    shards = [safetensors.torch.load(data) for name, data in files.items() if name.endswith(".safetensors")]
    assert_same_tensors({name: tensor for shard in shards for name, tensor in shard.items()}, hf_weights(model))


def test_a_step_is_one_commit_on_an_empty_branch_of_a_private_repository(hub, models, monkeypatch):
    made, temporary_file = [], tempfile.TemporaryFile

    def one_at_a_time():
        assert all(file.closed for file in made)
        made.append(temporary_file())
        return made[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", one_at_a_time)
    ok("convert", models[0], "hf://org/model")
    ok("convert", models[1], OUT, max_shard_size="12kB", origin_hf_dir=models[0])

    assert hub.private is True and len(made) > 4
    assert [set(hub.commits[sha]) for sha in hub.branches["step1"][:-1]] == [{".gitattributes"}]
    assert_holds(hub.files("main"), models[0])
    assert_holds(hub.files("step1"), models[1])
    text = hub.files("step1")["ckptjobs.json"].decode()
    assert "/" not in text and getpass.getuser() not in text and f'"{socket.gethostname()}"' not in text
    assert json.loads(text)["files"].keys() == hub.files("step1").keys() - {".gitattributes", "ckptjobs.json"}
    ok("verify", OUT)
    ok("diff", OUT, models[1])


def test_a_dry_run_makes_nothing_and_a_public_repository_needs_the_flag(hub, models):
    ok("convert", models[0], OUT, dry_run=True)
    assert hub.private is None
    hub.create(private=False)
    assert_refused(cli("convert", models[0], OUT), "--public")
    assert not hub.large and list(hub.branches) == ["main"]
    ok("convert", models[0], OUT, public=True)
    assert_holds(hub.files("step1"), models[0])


def test_only_what_our_receipt_lists_is_replaced(hub, models, monkeypatch):
    monkeypatch.setattr(receipt, "LARGE", 5000)
    ok("convert", models[0], OUT, max_shard_size="12kB")
    assert_refused(cli("convert", models[1], OUT), "--force")
    ours = hub.files("step1")
    for name in ("scores.json", "config.json", next(name for name in ours if name.endswith(".safetensors"))):
        head = hub.commit("step1", ours | {name: bytes(len(ours.get(name, "mine")))})
        assert_refused(cli("convert", models[1], OUT, force=True), name)
        assert hub.branches["step1"][-1] == head

    hub.commit("step1", ours | {"README.md": b"my card"})
    hub.requests.clear()
    ok("convert", models[1], OUT, force=True)
    assert_holds(hub.files("step1"), models[1])
    assert hub.files("step1")["README.md"] == b"my card"
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_weights_that_are_not_ours_are_neither_replaced_nor_inherited(hub, models):
    hub.create(private=True, files={"model.safetensors": b"theirs"})
    assert_refused(cli("convert", models[0], "hf://org/model@main", force=True), "model.safetensors")
    assert_refused(cli("convert", models[0], OUT), "would not start empty")
    assert len(hub.commits) == len(hub.branches) == 1


@pytest.mark.parametrize("fault", ["lost", (504, {}), (429, {"RateLimit": '"api";r=0;t=77'})])
def test_a_commit_that_fails_is_looked_for_and_lands_once(hub, models, monkeypatch, fault):
    faults, pauses = [fault], []
    monkeypatch.setattr(time, "sleep", pauses.append)
    hub.fault = lambda path: faults.pop() if "/commit/" in path and faults else None
    ok("convert", models[0], OUT)
    assert not faults and len(hub.branches["step1"]) == 2
    assert (max(pauses) >= 77) == (fault[0] == 429)
    assert_holds(hub.files("step1"), models[0])


def test_a_branch_that_someone_else_changes_meanwhile_is_left_to_them(hub, models):
    def fault(path):
        if "/commit/" in path:
            hub.commit("step1", {"config.json": b"theirs"})

    hub.fault = fault
    assert_refused(cli("convert", models[0], OUT), "someone else")
    assert hub.files("step1") == {"config.json": b"theirs"}


def test_a_hub_that_is_down_is_a_failure_and_a_wrong_token_a_refusal(hub, models, monkeypatch):
    hub.fault = lambda path: (503, {})
    assert cli("convert", models[0], OUT).status == cli("verify", OUT).status == 1
    hub.fault = lambda path: None
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert_refused(result := cli("convert", models[0], OUT), OUT, "HF_TOKEN")
    assert "hf_wrong" not in result.err and hub.private is None


def test_a_local_job_imports_no_client_and_a_bucket_without_boto3_gives_the_install_line(models, tmp_path):
    program = """if 1:
        import sys
        from ckptjobs.cli import main
        assert main(["convert", *sys.argv[1:]]) == 0
        assert not {"boto3", "botocore", "huggingface_hub"} & set(sys.modules)
        sys.modules["boto3"] = None
        sys.exit(main(["inspect", "s3://bucket/run"]))
    """
    done = subprocess.run([sys.executable, "-c", program, models[0], tmp_path / "out"], capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'ckptjobs[s3]'" in done.stderr, done.stderr
