"""Manifests whose inputs and outputs are in a real MinIO, or on a stand-in for the Hub."""

import json
import shlex
import sys

import pytest
import safetensors.torch

from tests.batch.project import RECORD_AFTER
from tests.helpers import assert_refused, assert_same_tensors, hf_weights, ok
from tests.storage.minio import BUCKET, SECRET, USER


def save_to_bucket(project, minio, prefix, iteration):
    project.save(iteration, tracker=False)
    minio.upload(project.source(iteration), f"{prefix}/runs/dense/iter_{iteration:07d}")


def assert_in_bucket(project, minio, key, iteration):
    assert_same_tensors(
        safetensors.torch.load(minio.get(f"{key}/model.safetensors")), project.saved["dense", iteration]
    )


def assert_no_secret_under(folder):
    assert not [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_runs_in_a_bucket_are_found_verified_linked_and_pruned(project, minio, tmp_path):
    home = f"s3://{BUCKET}/nights"
    origin = minio.upload(project.home / "base", "nights/base")
    places = {"input": f"{home}/runs/{{run}}", "output": f"{home}/hf/{{run}}/{{iteration}}"}
    places["link"] = f"{home}/hf/{{run}}/latest"
    project.write(
        runs=["*"], **places, options={"origin_hf_dir": origin}, keep={"last": 1}, verify=True, after=RECORD_AFTER
    )
    for iteration in (10, 20):
        save_to_bucket(project, minio, "nights", iteration)
        project.ok("run", dry_run=True)
        project.ok("run")

    assert project.states() == {10: "pruned", 20: "done"}
    assert {name.partition("/")[0] for name in minio.listing("nights/hf/dense")} == {"20", "latest"}
    assert project.after_calls() == [f"{home}/hf/dense/10", f"{home}/hf/dense/20"]
    assert_in_bucket(project, minio, "nights/hf/dense/20", 20)
    ok("convert", f"{home}/hf/dense/latest", tmp_path / "followed")
    assert_same_tensors(hf_weights(tmp_path / "followed"), project.saved["dense", 20])
    ok("verify", f"{home}/hf/dense/latest")
    project.ok("verify")

    save_to_bucket(project, minio, "nights", 20)
    assert project.states()[20] == "stale"
    project.ok("run")
    assert_in_bucket(project, minio, "nights/hf/dense/20", 20)

    minio.put("nights/hf/dense/20/scores.json", b"mine")
    save_to_bucket(project, minio, "nights", 30)
    project("run")
    assert {"scores.json", "model.safetensors"} <= minio.listing("nights/hf/dense/20").keys()
    assert minio.uploads("nights") == []
    assert_no_secret_under(project.home)


def test_an_item_that_failed_as_it_published_is_finished_and_a_dead_server_loses_nothing(project, minio, proxy):
    project.save(10)
    project.write(output=f"s3://{BUCKET}/failing/{{iteration}}")
    faults = ["503"]
    proxy.aim(lambda _, method, path: faults and method == "POST" and "/config.json?uploadId" in path and faults.pop())
    project.ok("run")
    assert not faults and project.conversions() == 2
    assert_in_bucket(project, minio, "failing/10", 10)

    proxy.aim(lambda *request: "503")
    assert project("run").status == project("status").status == 1
    proxy.aim(None)
    project.ok("run")
    assert project.states() == {10: "done"} and project.conversions() == 2


@pytest.mark.parametrize("source", ["environment", "file", "program"])
def test_a_container_gets_the_credentials_and_no_command_line_does(project, minio, monkeypatch, tmp_path, source):
    """The runtime is a script that passes on only the variables which it is told to, and notes its words."""
    runtime = f"""#!{sys.executable}
import os, sys
if sys.argv[1] == "run":
    print(*sys.argv, sep="\\n", file=open({str(project.home / "words")!r}, "w"))
    names = [word[6:] for word in sys.argv if word.startswith("--env=")] + ["PYTHONPATH", "NO_PROXY", "no_proxy"]
    passed = {{name: os.environ[name] for name in names if name in os.environ}}
    assert passed["AWS_ENDPOINT_URL"] and passed["AWS_EC2_METADATA_DISABLED"]
    os.execve(sys.executable, [sys.executable, *sys.argv[sys.argv.index("-u") :]], passed)
print("sha256:0")
"""
    (program := tmp_path / "podman").write_text(runtime)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    if source != "environment":
        (keys := tmp_path / "keys").write_text(
            json.dumps({"Version": 1, "AccessKeyId": USER, "SecretAccessKey": SECRET})
        )
        lines = f"aws_access_key_id={USER}\naws_secret_access_key={SECRET}"
        lines = lines if source == "file" else f"credential_process=cat {shlex.quote(str(keys))}"
        (tmp_path / "credentials").write_text(f"[team]\n{lines}\n")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.setenv("AWS_PROFILE", "team")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    project.save(10)
    project.write({"container": {"runtime": "podman", "image": "app"}}, output=f"s3://{BUCKET}/{source}/{{iteration}}")

    project.ok("run")

    assert_in_bucket(project, minio, f"{source}/10", 10)
    words = (project.home / "words").read_text().splitlines()
    assert ("--env=AWS_SECRET_ACCESS_KEY" in words) == (source != "file")
    assert (f"--volume={tmp_path}/credentials:{tmp_path}/credentials:ro" in words) == (source != "environment")
    assert_no_secret_under(project.home)


def test_each_iteration_gets_a_branch_and_none_is_pruned(project, hub):
    project.write(job="convert", output="hf://org/model@step{iteration}", keep={"last": 1}, slurm={"tasks": 4})
    project.save(10, 20)
    project.ok("run", dry_run=True)
    project.ok("run")
    project.ok("run")

    assert project.states() == {10: "done", 20: "done"}
    for iteration in (10, 20):
        files = hub.files(f"step{iteration}")
        assert len(hub.branches[f"step{iteration}"]) == 2
        assert_same_tensors(safetensors.torch.load(files["model.safetensors"]), project.saved["dense", iteration])
        assert b"/" not in files["ckptjobs.json"]

    project.save(20)
    project.ok("run")
    assert_same_tensors(safetensors.torch.load(hub.files("step20")["model.safetensors"]), project.saved["dense", 20])


@pytest.mark.parametrize(
    ("top", "keys", "mention"),
    [
        ({"state_dir": "s3://models/state"}, {}, "file system"),
        ({}, {"output": "s3://models-{iteration}/x"}, "placeholder"),
        ({}, {"output": "s3://models/{iteration}", "link": "latest"}, "different kinds"),
        ({}, {"output": "hf://org/model@{iteration}", "verify": True}, "does not apply"),
    ],
)
def test_what_a_store_cannot_do_is_refused(project, minio, hub, top, keys, mention):
    project.write(top, **keys)
    assert_refused(project("run"), mention)
