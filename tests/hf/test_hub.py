"""The Hub's real client, against a server on this machine that stands in for the Hub."""

import errno
import hashlib
import http.server
import json
import re
import threading
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, save_dcp, tiny_model

OLD, NEW = "a" * 40, "b" * 40
REVISIONS = {"main": NEW, "v1": OLD, NEW: NEW, OLD: OLD}
SIDE_FILES = ("tokenizer.bin", "spk_dict.pt", "README.md")


class Answer(http.server.BaseHTTPRequestHandler):
    """Serves `org/model` from a folder for each commit."""

    def log_message(self, *words):
        pass

    def answer(self, path):
        found = re.fullmatch(r"(/api/models)?/org/model(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if self.server.status or not found:
            return self.server.status or 401, {}, b""
        commit = REVISIONS.get(found[3] or "main")
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = {file.name: file.read_bytes() for file in (self.server.root / commit).iterdir()}
        sums = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if found[2] == "tree":
            return 200, {}, [{"type": "file", "path": n, "size": len(files[n]), "oid": sums[n]} for n in files]
        if found[1]:
            return 200, {}, {"id": "org/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if found[4] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sums[found[4]]}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return (
            (206, headers, files[found[4]][int(span[1]) : int(span[2]) + 1])
            if span
            else (200, headers, files[found[4]])
        )

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.server.hangs_up and re.search(self.server.hangs_up, path):
            return
        status, headers, body = self.answer(path)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def publish(folder, seed):
    """With one more tensor than a run has, in a shard with a name of its own."""
    tiny_model(seed=seed).save_pretrained(folder, max_shard_size="20kB")
    save_file({"mtp.norm.weight": torch.full([4], seed).bfloat16()}, folder / "mtp.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["mtp.norm.weight"] = "mtp.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in SIDE_FILES:
        (folder / name).write_text(f"{name} of {seed}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def convert(origin="org/model", **flags):
        return cli("convert", tmp_path / "in", tmp_path / "out", origin_hf_dir=origin, **flags)

    def go_offline(offline=True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)

    save_dcp(tiny_model().state_dict(), tmp_path / "in")
    publish(tmp_path / OLD, 1)
    publish(tmp_path / NEW, 2)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answer) as server:
        server.root, server.status, server.hangs_up = tmp_path, None, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        for name, value in settings.items():  # older clients copy these on import
            monkeypatch.setattr(f"huggingface_hub.file_download.{name}", value, raising=False)
        assert huggingface_hub.hf_hub_url("org/model", "config.json").startswith(endpoint)
        assert huggingface_hub.HfApi().endpoint == endpoint
        go_offline(False)
        yield SimpleNamespace(server=server, convert=convert, go_offline=go_offline)
        server.shutdown()


def commit_of(folder):
    return json.loads((folder / "ckptjobs.json").read_text())["details"]["origin_commit"]


@pytest.mark.parametrize(("origin", "commit"), [("org/model", NEW), ("org/model@v1", OLD), (f"org/model@{OLD}", OLD)])
def test_the_revision_gives_the_files_and_the_weights_and_is_in_the_receipt(hub, tmp_path, origin, commit):
    want = tiny_model().state_dict() | {"mtp.norm.weight": hf_weights(tmp_path / commit)["mtp.norm.weight"]}
    for _ in ("online", "offline"):
        result = hub.convert(origin, fill_from_origin="mtp.*", force=True)

        assert result.status == 0, result.err
        assert_same_tensors(hf_weights(tmp_path / "out"), want)
        assert commit_of(tmp_path / "out") == commit
        for name in SIDE_FILES:
            assert (tmp_path / "out" / name).read_text() == (tmp_path / commit / name).read_text()
        hub.go_offline()


def test_weights_are_not_downloaded_unless_their_values_are_needed(hub, tmp_path):
    assert hub.convert(drop="mtp.*").status == 0
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize("origin", [None, "org/model"])
def test_an_adapter_is_merged_into_the_revision_that_it_was_trained_on(hub, tmp_path, origin):
    import peft

    model = peft.get_peft_model(tiny_model(seed=1), peft.LoraConfig(target_modules=["q_proj"]), revision="v1")
    model.peft_config["default"].base_model_name_or_path = "org/model"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    assert cli("convert", tmp_path / "adapter", tmp_path / "out", lora="merge", origin_hf_dir=origin).status == 0

    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / OLD))  # B starts at zero


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_is_busy_is_a_failure_that_may_pass(hub, status):
    hub.server.status = status
    result = hub.convert()
    assert result.status == 1 and "busy or down" in result.err


@pytest.mark.parametrize("paths", [".", "safetensors$", "spk_dict"])
def test_a_lost_connection_is_a_failure_that_may_pass(hub, tmp_path, paths):
    hub.server.hangs_up = paths
    assert hub.convert(fill_from_origin="mtp.*").status == 1
    hub.server.hangs_up = None
    assert hub.convert(fill_from_origin="mtp.*").status == 0


def test_a_full_disk_under_the_cache_is_a_failure_that_may_pass(hub, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", full)
    result = hub.convert()
    assert result.status == 1 and "Free some space" in result.err


@pytest.mark.parametrize("origin", ["org/gated", "org/model@v9"])
def test_what_the_hub_keeps_from_us_is_refused(hub, origin):
    assert_refused(hub.convert(origin), origin, "HF_TOKEN", "revision")


@pytest.mark.parametrize("listed", [False, True], ids=["file by file", "with the list of files"])
def test_offline_a_cache_serves_once_it_has_what_a_model_needs(hub, tmp_path, listed):
    def fetch(*names):
        hub.go_offline(False)
        for name in names:
            if listed:
                huggingface_hub.snapshot_download("org/model", allow_patterns=name)
            else:
                huggingface_hub.hf_hub_download("org/model", name)
        hub.go_offline()

    fetch()
    assert_refused(hub.convert(), "config.json", "hf download org/model")
    fetch("config.json")
    assert_refused(hub.convert(), "tokenizer", "generation_config.json")
    fetch("tokenizer.bin", "spk_dict.pt", "generation_config.json")
    assert_refused(hub.convert(fill_from_origin="mtp.*"), "its weights")

    assert hub.convert().status == 0

    assert_same_tensors(hf_weights(tmp_path / "out"), tiny_model().state_dict())
    assert (tmp_path / "out" / "tokenizer.bin").exists()


def test_a_hub_id_is_an_input_too_and_inspect_fetches_no_weights(tmp_path, hub, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert json.loads(cli("inspect", "org/model", json=True).out)["family"] == "llama"
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert cli("convert", "org/model@v1", "out").status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / OLD))
    assert [cli("diff", "out", name).status for name in ("org/model@v1", "org/model")] == [0, 1]
    (tmp_path / "org").mkdir()
    assert_refused(cli("inspect", "org/model"), "no such folder")
