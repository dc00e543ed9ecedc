"""Real FSDP2 on one side and `save_pretrained` on the other."""

import json
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, on_ranks, save_dcp
from tests.trainers.fsdp import trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module", params=[(1,), (3,), (2, 2)], ids=str)
def saves(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("a run's $(checkpoints)")
    _, want = trainers.saved_pair(root, "qwen3", head_dim=2, tie_word_embeddings=True)  # a norm has an empty shard
    on_ranks(torch.Size(request.param).numel(), trainers.save_every_way, root / "trained", root, request.param)
    return root, want


@pytest.mark.parametrize("way", ["dcp", "own indexes", "safetensors", "verl"])
def test_each_way_of_saving_gives_the_trained_weights(saves, tmp_path, way):
    root, want = saves
    ok("fsdp-to-hf", input_dir=root / way, origin_hf_dir=root / "origin", output_dir=tmp_path / "out")
    assert_same_tensors(hf_weights(tmp_path / "out"), want)


@pytest.mark.parametrize(("model_type", "prefix"), [("llama", ""), ("qwen3_moe", "model")])
def test_fsdp2_on_three_ranks_loads_what_hf_to_dcp_writes(tmp_path, model_type, prefix):
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 14} if prefix else {}
    model, _ = trainers.saved_pair(tmp_path, model_type, tie_word_embeddings=not prefix, **experts)

    ok("hf-to-dcp", input_dir=tmp_path / "trained", output_dir=tmp_path / "dcp", prefix=prefix or None)

    for loaded in on_ranks(3, trainers.load_into, tmp_path / "origin", tmp_path / "dcp", prefix):
        assert_same_tensors(loaded, model.state_dict())


def test_smollm2_from_three_ranks_through_a_manifest_has_its_bits_and_writes_its_text(tmp_path):
    original = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    on_ranks(3, trainers.save_iterations, original, tmp_path / "run", [10, 20])
    run = {"job": "fsdp-to-hf", "input": "run", "iterations": "all", "output": "hf/{iteration}"}
    manifest = {"version": 1, "runs": {"smol": run | {"options": {"origin_hf_dir": SMOL}}}}
    (tmp_path / "manifest.yaml").write_text(json.dumps(manifest))

    ok("run", tmp_path / "manifest.yaml")

    def story(folder):
        prompt = AutoTokenizer.from_pretrained(folder)("A checkpoint is", return_tensors="pt")
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model.generate(**prompt, max_new_tokens=12, do_sample=False).tolist()

    want = story(original)
    for iteration in ("10", "20"):
        assert_same_tensors(hf_weights(tmp_path / "hf" / iteration), hf_weights(original))
        assert story(tmp_path / "hf" / iteration) == want


def titan_names(model, later):
    """torchtitan rotates neighbouring rows of a Llama head together; transformers rotates row i with row i + half."""
    words = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "lm_head" if later else "output"}
    words |= {f"self_attn.{x}_proj": f"attention.{'qkv_linear.' * later}w{x}" for x in "qkv"}
    words |= {"self_attn.o_proj": "attention.wo", "self_attn": "attention", "mlp": "feed_forward", "gate_proj": "w1"}
    words |= {"down_proj": "w2", "up_proj": "w3", "input_layernorm": "attention_norm"}
    words |= {"post_attention_layernorm": "ffn_norm"}
    state = {"freqs_cis": torch.ones(4, 5, dtype=torch.complex64), "train_state": {"step": torch.tensor(3)}}
    for name, tensor in model.state_dict().items():
        if model.config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = torch.stack([head[row] for head in tensor.split(10) for row in (0, 5, 1, 6, 2, 7, 3, 8, 4, 9)])
        for ours, theirs in words.items():
            name = name.replace(ours, theirs)
        state[name] = tensor
    return state


@pytest.mark.parametrize(("model_type", "later"), [("llama", False), ("llama", True), ("qwen3", True)])
def test_torchtitan_names_and_rotary_rows_become_those_of_transformers(tmp_path, model_type, later):
    model, want = trainers.saved_pair(tmp_path, model_type)
    save_dcp(titan_names(model, later), tmp_path / "checkpoint" / "step-100")
    (tmp_path / "checkpoint" / "step-200").mkdir()  # a save in progress

    ok("fsdp-to-hf", input_dir=tmp_path / "checkpoint", origin_hf_dir=tmp_path / "origin", output_dir=tmp_path / "out")

    assert_same_tensors(hf_weights(tmp_path / "out"), want)


def test_a_missing_last_rank_is_refused_in_each_format(saves, tmp_path):
    root, _ = saves
    for way, pattern in [("dcp", "*.distcp"), ("safetensors", "shard-*"), ("verl", "model_world*")]:
        shutil.copytree(root / way, tmp_path / way)
        max((tmp_path / way).rglob(pattern), key=lambda path: (path.stat().st_size > 0, path.name)).unlink()
        result = cli("fsdp-to-hf", input_dir=tmp_path / way, origin_hf_dir=root / "origin", output_dir=tmp_path / "out")
        assert_refused(result, way)
