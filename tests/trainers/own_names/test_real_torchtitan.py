"""Saves of torchtitan's own. The judge is its own model's logits."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests.helpers import ok, tiny_model
from tests.targets.migrate import adam
from tests.trainers.own_names.titan_ranks import TOKENS

_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_QWEN3 = {"head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
CONFIGS = {
    "llama": {
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192},
    },
    "qwen3": _QWEN3 | {"tie_word_embeddings": True},
    "qwen3_moe": _QWEN3 | {"num_experts": 5, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "deepseek_v3": {
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "q_lora_rank": 18,
        "kv_lora_rank": 28,
        "head_dim": 64,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 64,
        "v_head_dim": 14,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "rope_parameters": _YARN | {"rope_theta": 1e4, "factor": 40.0, "mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "gpt_oss": {"head_dim": 64, "intermediate_size": 12, "num_local_experts": 8, "num_experts_per_tok": 4},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("torchtitan")
    subprocess.run([sys.executable, "-m", "tests.trainers.own_names.titan_ranks", root], check=True, timeout=600)
    for kind in CONFIGS:
        new(kind).save_pretrained(root / kind / "origin")
    return root


def new(kind):
    sizes = {"hidden_size": 256, "vocab_size": 2048, "num_hidden_layers": 2, "max_position_embeddings": 131072}
    return tiny_model(kind, dtype=torch.float32, moe_intermediate_size=12, **sizes | CONFIGS[kind])


def assert_same_logits(model, run):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS[None]).logits[0], torch.load(run / "logits.pt"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ema", [None, "decay_0p75"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_the_output_computes_what_torchtitans_model_did(runs, tmp_path, kind, ema):
    """The EMA has not moved from the model yet."""
    ok("convert", runs / kind / "checkpoint", tmp_path / "out", origin_hf_dir=runs / kind / "origin", ema=ema)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), runs / kind)


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_moment_arrives_beside_its_own_weight(runs, tmp_path, kind):
    """The run took one step at a rate of 0, with three times each weight as its gradient."""
    result = ok("migrate", runs / kind / "checkpoint", tmp_path / "out", origin_hf_dir=runs / kind / "origin")
    model = new(kind)
    optimizer = adam.resume(model, torch.optim.AdamW(model.parameters()), tmp_path / "out")
    assert_same_logits(model, runs / kind)
    for param in model.parameters():
        torch.testing.assert_close(optimizer.state[param]["exp_avg"], 0.3 * param.detach())
    assert "EMA" in result.out
