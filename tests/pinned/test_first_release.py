"""What the first release wrote keeps opening, and what it took keeps working. `make.py` made the files beside this."""

import fcntl
import inspect
import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import pytest

import ckptjobs
from tests.helpers import assert_refused, cli, ok

PINNED = Path(__file__).parent
SURFACE = json.loads((PINNED / "surface.json").read_text())
COMMANDS = SURFACE["commands"]
JOBS = [command for command in COMMANDS if "keywords" in COMMANDS[command]]
DONE = {item["run"]: Path(item["output"]) for item in SURFACE["status"] if item["state"] == "done"}

HOME = Path("/tmp/ckptjobs-first-release")  # ledgers and queued jobs hold absolute paths
MANIFEST = HOME / "nightly.yaml"
FILE_TIME = 1_700_000_000  # git keeps no file times, and fingerprints are made of them


def restore(home):
    shutil.copytree(PINNED / "project", home)
    with tarfile.open(PINNED / "checkpoints.tar.xz") as archive:
        archive.extractall(home, filter="data")
    for path in filter(Path.is_file, home.rglob("*")):
        path.chmod(0o644)
        os.utime(path, (FILE_TIME, FILE_TIME))


@pytest.fixture
def project(monkeypatch):
    """The project where the first release left it. The lock keeps other test runs out of that folder."""
    turn = os.open(HOME.with_suffix(".lock"), os.O_RDONLY | os.O_CREAT)
    fcntl.flock(turn, fcntl.LOCK_EX)
    shutil.rmtree(HOME, ignore_errors=True)
    restore(HOME)
    monkeypatch.chdir(HOME)
    yield
    shutil.rmtree(HOME)
    os.close(turn)


def states(items):
    return [(item["run"], item["iteration"], item["target_tp"], item["state"]) for item in items]


def receipt_of(output):
    return json.loads((output / "ckptjobs.json").read_text())


def key_paths(value, above=""):
    """Every key of a JSON value, as a path. The items of a list share one."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, above)}
    if isinstance(value, dict):
        return {above} | {path for key, item in value.items() for path in key_paths(item, f"{above}/{key}")}
    return {above}


def test_every_item_stays_done_pruned_or_skipped(project):
    items = json.loads(ok("status", MANIFEST, json=True).out)

    assert {receipt_of(output)["job"] for output in DONE.values()} == set(JOBS)
    assert {item["state"] for item in items} == {"done", "pruned", "refused", "missed"}
    for item, pinned in zip(items, SURFACE["status"], strict=True):
        assert {key: item[key] for key in pinned} == pinned
    assert "nothing to convert" in ok("run", MANIFEST).out
    assert states(json.loads(ok("status", MANIFEST, json=True).out)) == states(items)


def test_items_stay_done_in_a_moved_project_without_its_ledger(tmp_path):
    restore(tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved/state")
    items = json.loads(cli("status", tmp_path / "moved/nightly.yaml", json=True).out)
    done = [item for item in SURFACE["status"] if item["state"] == "done"]
    assert set(states(done)) <= set(states(items))


def test_every_output_passes_verify(project):
    for item in SURFACE["status"]:
        if item["state"] == "done":
            ok("verify", item["output"])


def test_keep_deletes_an_old_output_unless_it_was_edited(project):
    MANIFEST.write_text(MANIFEST.read_text().replace("last: 1, every: 200", "last: 1"))
    config = HOME / "out/fsdp/0000200/config.json"
    written = config.read_text()
    config.write_text(written.replace("silu", "gelu"))
    assert "config.json" in cli("run", MANIFEST).err
    assert "gelu" in config.read_text()

    config.write_text(written)
    ok("run", MANIFEST)
    assert not config.parent.exists()


@pytest.mark.parametrize("run", [run for run in DONE if run != "broadcast"])
def test_a_receipts_options_make_the_same_tensors_again(project, run):
    old = receipt_of(DONE[run])
    output = "output_folder" if old["job"] == "sat-reshard" else "output_dir"

    new = ckptjobs.convert(old["job"], **old["options"], **{output: "again"})

    ok("diff", DONE[run], "again")
    assert old.keys() <= receipt_of(HOME / "again").keys()
    assert old.keys() - {"xxh128"} <= new.keys()
    assert new["source"] == old["source"]


@pytest.mark.parametrize("run", [run for run in DONE if run != "broadcast"])
def test_a_job_that_was_queued_still_runs(project, run):
    DONE[run].rename("before")

    pickle.loads((HOME / f"queued/{run}.pkl").read_bytes())()

    ok("diff", "before", DONE[run])
    assert states(json.loads(ok("status", MANIFEST, json=True).out)) == states(SURFACE["status"])


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_known(command):
    for flag in COMMANDS[command]["flags"]:
        assert_refused(cli(command, flag), "expected one argument")
    for switch in COMMANDS[command]["switches"]:
        assert_refused(cli(command, f"{switch}=7"), "ignored explicit argument")


@pytest.mark.parametrize("job", JOBS)
def test_every_python_keyword_is_known(job):
    def cause(keyword):
        with pytest.raises(ckptjobs.Refusal) as refusal:
            ckptjobs.convert(job, **{keyword: object()})
        return refusal.value.cause

    assert "no such option" in cause("unknown")
    assert [keyword for keyword in COMMANDS[job]["keywords"] if "no such option" in cause(keyword)] == []


@pytest.mark.parametrize("job", JOBS)
def test_every_option_of_a_manifest_is_known(job, tmp_path):
    def complaint(key):
        run = {"job": job, "input": "in", "output": "out", "options": {key: None}}
        (tmp_path / "m.yaml").write_text(json.dumps({"version": 1, "runs": {"a": run}}))
        return cli("status", tmp_path / "m.yaml").err.replace(key, "KEY")

    unknown = complaint("zzz").splitlines()[0]
    assert "KEY" in unknown
    for key in COMMANDS[job]["manifest_options"]:
        assert unknown not in complaint(key)
        assert unknown not in complaint(key.replace("_", "-"))


@pytest.mark.parametrize("runtime", ["apptainer", "podman", "docker", "pyxis"])
def test_a_container_changes_no_finished_item(project, runtime):
    """With this block, the pinned manifest has every key."""
    block = f"container: {{runtime: {runtime}, image: ckptjobs, args: [--quiet]}}"
    MANIFEST.write_text(MANIFEST.read_text().replace("container: null", block))
    items = json.loads(cli("status", MANIFEST, json=True).out)
    assert {item["run"] for item in items if item["state"] == "done"} == DONE.keys()


def test_json_output_keeps_its_keys(project):
    described = json.loads(ok("inspect", "runs/megatron", json=True, tensors=True).out)
    compared = json.loads(cli("diff", "base", "out/fsdp/0000300", json=True).out)
    assert key_paths(SURFACE["inspect"]) <= key_paths(described)
    assert key_paths(SURFACE["diff"]) <= key_paths(compared)


def test_python_names_stay(project):
    assert set(SURFACE["names"]) <= set(ckptjobs.__all__)
    assert set(SURFACE["open_checkpoint"]) <= set(dir(ckptjobs.open_checkpoint("base")))


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_a_function_gains_only_optional_parameters_at_its_end(name):
    pinned = SURFACE["functions"][name]
    now = [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(getattr(ckptjobs, name)).parameters.values()
    ]
    assert now[: len(pinned)] == pinned
    assert all(default is not None for _, _, default in now[len(pinned) :])
