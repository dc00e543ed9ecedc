"""What each release wrote keeps opening, and what it took keeps working. `make.py` made the files beside this."""

import fcntl
import inspect
import json
import os
import pickle
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest

import ckptjobs
from tests.helpers import assert_refused, cli, ok


class Release:
    def __init__(self, name, folder):
        self.name, self.pinned = name, Path(__file__).parent / folder
        self.surface = json.loads((self.pinned / "surface.json").read_text())
        self.commands = self.surface["commands"]
        self.jobs = [command for command in self.commands if "keywords" in self.commands[command]]
        self.done = {item["run"]: Path(item["output"]) for item in self.surface["status"] if item["state"] == "done"}
        self.home = Path(f"/tmp/ckptjobs-{name}-release")  # ledgers and queued jobs hold absolute paths
        self.manifest = self.home / "nightly.yaml"


FIRST, SECOND = RELEASES = Release("first", ""), Release("second", "second")
FILE_TIME = 1_700_000_000  # git keeps no file times, and fingerprints are made of them


def each(name, of):
    """Parameters: each release, with each of its runs, commands or names."""
    cases = [pytest.param(release, one, id=f"{release.name}-{one}") for release in RELEASES for one in of(release)]
    return pytest.mark.parametrize(("release", name), cases)


each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
each_run = each("run", lambda release: [run for run in release.done if run != "broadcast"])


def restore(release, home):
    shutil.copytree(release.pinned / "project", home)
    with tarfile.open(release.pinned / "checkpoints.tar.xz") as archive:
        archive.extractall(home, filter="data")
    for path in filter(Path.is_file, home.rglob("*")):
        path.chmod(0o644)
        os.utime(path, (FILE_TIME, FILE_TIME))


@pytest.fixture
def project(release, monkeypatch):
    """The project where the release left it. The lock keeps other test runs out of that folder."""
    turn = os.open(release.home.with_suffix(".lock"), os.O_RDONLY | os.O_CREAT)
    fcntl.flock(turn, fcntl.LOCK_EX)
    shutil.rmtree(release.home, ignore_errors=True)
    restore(release, release.home)
    monkeypatch.chdir(release.home)
    yield
    shutil.rmtree(release.home)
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


@each_release
def test_every_item_stays_done_pruned_or_skipped(release, project):
    items = json.loads(ok("status", release.manifest, json=True).out)

    assert {receipt_of(output)["job"] for output in release.done.values()} == set(release.jobs)
    assert {item["state"] for item in items} == {"done", "pruned", "refused", "missed"}
    for item, pinned in zip(items, release.surface["status"], strict=True):
        assert {key: item[key] for key in pinned} == pinned
    assert "nothing to convert" in ok("run", release.manifest).out
    assert states(json.loads(ok("status", release.manifest, json=True).out)) == states(items)


@each_release
def test_items_stay_done_in_a_moved_project_without_its_ledger(release, tmp_path):
    restore(release, tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved/state")
    items = json.loads(cli("status", tmp_path / "moved/nightly.yaml", json=True).out)
    done = [item for item in release.surface["status"] if item["state"] == "done"]
    assert set(states(done)) <= set(states(items))


@each_release
def test_every_output_passes_verify(release, project):
    for item in release.surface["status"]:
        if item["state"] == "done":
            ok("verify", item["output"])


@each_release
def test_keep_deletes_an_old_output_unless_it_was_edited(release, project):
    release.manifest.write_text(release.manifest.read_text().replace("last: 1, every: 200", "last: 1"))
    config = release.home / "out/fsdp/0000200/config.json"
    written = config.read_text()
    config.write_text(written.replace("silu", "gelu"))
    assert "config.json" in cli("run", release.manifest).err
    assert "gelu" in config.read_text()

    config.write_text(written)
    ok("run", release.manifest)
    assert not config.parent.exists()


@each_run
def test_a_receipts_options_make_the_same_tensors_again(release, project, run):
    old = receipt_of(release.done[run])
    output = "output_folder" if old["job"] == "sat-reshard" else "output_dir"

    new = ckptjobs.convert(old["job"], **old["options"], **{output: "again"})

    ok("diff", release.done[run], "again")
    assert old.keys() <= receipt_of(release.home / "again").keys()
    assert old.keys() - {"xxh128"} <= new.keys()
    assert new["source"] == old["source"]


@each_run
def test_a_job_that_was_queued_comes_back_as_pending_and_costs_no_retry(release, project, run):
    release.done[run].rename("before")
    with pytest.raises((ImportError, AttributeError)):  # so the job ends without a note
        pickle.loads((release.home / f"queued/{run}.pkl").read_bytes())
    (path,) = release.home.glob("state/*/ledger.json")
    ledger = json.loads(path.read_text())
    attempt = receipt_of(release.home / "before")["batch"]["attempt"]
    (record,) = (one for one in ledger["items"] if one.get("attempt") == attempt)
    record |= {"attempt": "queued", "ending": None}
    path.write_text(json.dumps(ledger))

    items = json.loads(cli("status", release.manifest, json=True).out)
    assert [item["run"] for item in items if item["state"] == "pending" and "upgraded" in item["reason"]] == [run]
    ok("run", release.manifest)

    ok("diff", "before", release.done[run])
    assert states(json.loads(ok("status", release.manifest, json=True).out)) == states(release.surface["status"])


@each("command", lambda release: release.commands)
def test_every_flag_is_known(release, command):
    for flag in release.commands[command]["flags"]:
        assert_refused(cli(command, flag), "expected one argument")
    for switch in release.commands[command]["switches"]:
        assert_refused(cli(command, f"{switch}=7"), "ignored explicit argument")


@each("job", lambda release: release.jobs)
def test_every_python_keyword_is_known(release, job):
    def cause(keyword):
        with pytest.raises(ckptjobs.Refusal) as refusal:
            ckptjobs.convert(job, **{keyword: object()})
        return refusal.value.cause

    assert "no such option" in cause("unknown")
    assert [keyword for keyword in release.commands[job]["keywords"] if "no such option" in cause(keyword)] == []


@each("job", lambda release: release.jobs)
def test_every_option_of_a_manifest_is_known(release, job, tmp_path):
    def complaint(key):
        run = {"job": job, "input": "in", "output": "out", "options": {key: None}}
        (tmp_path / "m.yaml").write_text(json.dumps({"version": 1, "runs": {"a": run}}))
        return cli("status", tmp_path / "m.yaml").err.replace(key, "KEY")

    unknown = complaint("zzz").splitlines()[0]
    assert "KEY" in unknown
    for key in release.commands[job]["manifest_options"]:
        assert unknown not in complaint(key)
        assert unknown not in complaint(key.replace("_", "-"))


@pytest.mark.parametrize("runtime", ["apptainer", "podman", "docker", "pyxis"])
@each_release
def test_a_container_changes_no_finished_item(release, project, runtime):
    """With this block, the pinned manifest has every key."""
    block = f"container: {{runtime: {runtime}, image: ckptjobs, args: [--quiet]}}"
    release.manifest.write_text(release.manifest.read_text().replace("container: null", block))
    items = json.loads(cli("status", release.manifest, json=True).out)
    assert {item["run"] for item in items if item["state"] == "done"} == release.done.keys()


@each_release
def test_json_output_keeps_its_keys(release, project):
    described = json.loads(ok("inspect", "runs/megatron", json=True, tensors=True).out)
    compared = json.loads(cli("diff", "base", "out/fsdp/0000300", json=True).out)
    assert key_paths(release.surface["inspect"]) <= key_paths(described)
    assert key_paths(release.surface["diff"]) <= key_paths(compared)


@each_release
def test_python_names_stay(release, project):
    assert set(release.surface["names"]) <= set(ckptjobs.__all__)
    assert set(release.surface["open_checkpoint"]) <= set(dir(ckptjobs.open_checkpoint("base")))


@each("name", lambda release: release.surface["functions"])
def test_a_function_gains_only_optional_parameters_at_its_end(release, name):
    pinned = release.surface["functions"][name]
    now = [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(getattr(ckptjobs, name)).parameters.values()
    ]
    assert now[: len(pinned)] == pinned
    assert all(default is not None for _, _, default in now[len(pinned) :])


@pytest.mark.parametrize("release", [SECOND], ids=["second"])
def test_outputs_stay_done_when_their_saves_are_touched(release, project):
    for path in release.home.rglob("*"):
        if not path.is_relative_to(release.home / "out"):
            os.utime(path)
    assert "nothing to convert" in ok("run", release.manifest).out
    assert states(json.loads(ok("status", release.manifest, json=True).out)) == states(release.surface["status"])


@pytest.mark.parametrize("release", [SECOND], ids=["second"])
def test_the_history_opens_whole_and_outlasts_a_run(release, project):
    lines = [line for path in release.home.glob("state/*/history/*") for line in path.read_text().splitlines()]
    written = Counter((event["run"], event["iteration"], event["what"]) for event in map(json.loads, lines))
    assert {what for _, _, what in written} >= {"done", "refused", "pruned", "skipped"}
    for _ in range(2):
        events = json.loads(ok("history", release.manifest, json=True).out)
        assert Counter((event["run"], event["iteration"], event["what"]) for event in events) == written
        ok("run", release.manifest)


@each_release
def test_an_option_that_is_spelt_out_at_its_default_changes_no_item(release, project):
    text = release.manifest.read_text()
    release.manifest.write_text(
        text.replace("options: {origin_hf_dir: base, d", "options: {allow_non_finite: false, origin_hf_dir: base, d")
    )
    assert release.manifest.read_text() != text
    assert states(json.loads(ok("status", release.manifest, json=True).out)) == states(release.surface["status"])
