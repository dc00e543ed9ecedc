"""Trainers that build their own models. The judge is their model's logits."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests.helpers import assert_refused, cli, ok, tiny_model
from tests.trainers.own_models import SIZES, TOKENS

RUNS = [f"olmo-core-{kind}" for kind in ("llama", "olmo2", "qwen3")]
RUNS += [f"torchtune-{kind}" for kind in ("llama", "mistral", "qwen2")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    subprocess.run([sys.executable, "-m", "tests.trainers.own_models", root], check=True)
    return root


def origin_in(folder, model_type, theta=SIZES["theta"], **changes):
    sizes = {"hidden_size": SIZES["hidden"], "intermediate_size": SIZES["inner"], "vocab_size": SIZES["vocab"]}
    sizes |= {"num_hidden_layers": SIZES["layers"], "head_dim": SIZES["hidden"] // SIZES["heads"]}
    settings = {"rms_norm_eps": SIZES["eps"], "rope_parameters": {"rope_type": "default", "rope_theta": float(theta)}}
    tiny_model(model_type, dtype=torch.float32, **sizes | settings | changes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("run", RUNS)
def test_the_output_computes_what_the_trainers_own_model_did(runs, tmp_path, run):
    origin = origin_in(tmp_path / "origin", run.rpartition("-")[2])
    ok("convert", runs / run, tmp_path / "out", origin_hf_dir=origin)
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(logits, torch.load(runs / f"{run}.pt"), rtol=1e-4, atol=1e-4)


def test_olmo_cores_own_settings_are_held_against_the_origins(runs, tmp_path):
    origin = origin_in(tmp_path / "origin", "llama", theta=10_000)
    assert_refused(cli("convert", runs / "olmo-core-llama", tmp_path / "out", origin_hf_dir=origin), "rope_theta")


_PLAIN = {"rope_type": "default", "rope_theta": float(SIZES["theta"])}
_YARN = _PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_OLMO3 = _WINDOW | {"rope_parameters": {"sliding_attention": _PLAIN, "full_attention": _YARN}}


@pytest.mark.parametrize(
    ("run", "kind", "changes"), [("olmo3", "olmo3", _OLMO3), ("stepwise", "llama", {"rope_parameters": _LLAMA3})]
)
def test_windows_and_rotary_scaling_that_both_sides_have_convert(runs, tmp_path, run, kind, changes):
    ok("convert", runs / run, tmp_path / "out", origin_hf_dir=origin_in(tmp_path / "origin", kind, **changes))
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(logits, torch.load(runs / f"{run}.pt"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("run", "kind", "changes", "mention"),
    [
        ("olmo-core-llama", "llama", {"rope_parameters": _YARN}, "rope_type is default in the run and yarn"),
        ("olmo-core-qwen3", "qwen3", _WINDOW | {"use_sliding_window": True}, "sliding_window is off in the run"),
        ("olmo-core-olmo2", "olmo3", _OLMO3, "sliding_window is off in the run"),
        ("olmo3", "olmo2", {}, "sliding_window is 4 in the run and off there"),
        ("olmo3", "olmo3", _OLMO3 | {"sliding_window": 5}, "sliding_window"),
        ("stepwise", "llama", {}, "rope_type is llama3 in the run"),
        ("stepwise", "llama", {"rope_parameters": _LLAMA3 | {"factor": 8.0}}, "factor"),
        ("clipped", "llama", {}, "clip_qkv"),
        ("scaled", "llama", {}, "embed_scale"),
        ("olmo-core-llama", "llama", {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4}, "heads"),
    ],
)
def test_a_setting_that_one_side_has_alone_is_refused_unless_allowed(runs, tmp_path, run, kind, changes, mention):
    words = (
        "convert",
        runs / run,
        tmp_path / "out",
        "--origin-hf-dir",
        origin_in(tmp_path / "origin", kind, **changes),
    )
    assert_refused(cli(*words), mention, "--allow-origin-mismatch")
    ok(*words, allow_origin_mismatch=True)


def test_a_model_type_with_no_table_is_refused_by_name(runs, tmp_path):
    origin = origin_in(tmp_path / "origin", "gemma")
    result = cli("convert", runs / "torchtune-llama", tmp_path / "out", origin_hf_dir=origin)
    assert_refused(result, "torchtune", "gemma")
