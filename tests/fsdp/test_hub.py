"""The Hub's real client, where the Hub does not answer."""

import http.server
import threading

import pytest

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, save_dcp, tiny_model


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """The Hub is a local server that answers all with one status."""

    class Answer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(self.server.status)

        do_HEAD = do_GET

    def against(status):
        server.status = status
        return cli("convert", tmp_path / "in", tmp_path / "out", origin_hf_dir="some/model")

    save_dcp(tiny_model().state_dict(), tmp_path / "in")
    with http.server.HTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield against
        server.shutdown()


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_is_busy_is_a_failure_that_may_pass(convert, status):
    result = convert(status)
    assert result.status == 1 and "busy or down" in result.err


def test_an_id_that_the_hub_keeps_from_us_is_refused(convert):
    assert_refused(convert(401), "some/model", "HF_TOKEN")


def test_offline_the_cache_serves_and_a_warning_says_how_little_it_holds(convert, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_refused(convert(503), "some/model", "a node without network")
    cached, commit = tmp_path / "cache" / "models--some--model", "a" * 40
    tiny_model().config.save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)

    result = convert(503)

    assert result.status == 0 and "what the cache holds of it: config.json\n" in result.err
    assert_same_tensors(hf_weights(tmp_path / "out"), tiny_model().state_dict())
