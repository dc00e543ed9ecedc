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


def origin_in(folder, model_type, theta=SIZES["theta"]):
    sizes = {"hidden_size": SIZES["hidden"], "intermediate_size": SIZES["inner"], "vocab_size": SIZES["vocab"]}
    sizes |= {"num_hidden_layers": SIZES["layers"], "head_dim": SIZES["hidden"] // SIZES["heads"]}
    settings = {"rms_norm_eps": SIZES["eps"], "rope_parameters": {"rope_type": "default", "rope_theta": float(theta)}}
    tiny_model(model_type, dtype=torch.float32, **sizes, **settings).save_pretrained(folder)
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


def test_a_model_type_with_no_table_is_refused_by_name(runs, tmp_path):
    origin = origin_in(tmp_path / "origin", "gemma")
    result = cli("convert", runs / "torchtune-llama", tmp_path / "out", origin_hf_dir=origin)
    assert_refused(result, "torchtune", "gemma")
