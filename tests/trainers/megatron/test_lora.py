"""Megatron-Bridge's LoRA, laid out by plain torch. Factors are small whole numbers, so that every sum is exact."""

import json

import peft
import pytest
import torch
import transformers
import yaml

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, save_dcp, tiny_model

LAYERS, EXPERTS, DIM, ALPHA = 3, 5, 4, 6
SIZES = {
    "llama": {},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 12, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default"}},
}
TOKENS = torch.arange(3, 15)[None]


def adapted(tmp_path, kind="llama", expert_rank=DIM, edit=lambda saved: saved, **peft_settings):
    """Saves the base and the run. Gives the flags, and the model with each update added."""
    model, saved = tiny_model(kind, dtype=torch.float32, **SIZES[kind]), {}
    model.save_pretrained(tmp_path / "origin")
    generator = torch.Generator().manual_seed(5)

    def updates(module, rows, columns, experts=()):
        rank = expert_rank if experts else DIM
        shapes = {"in": (rank, columns), "out": (rows, rank)}
        a, b = (torch.randint(-8, 8, (LAYERS, *experts, *shape), generator=generator) / 64 for shape in shapes.values())
        saved.update(
            {f"decoder.layers.{module}.adapter.linear_{x}.weight": t for x, t in zip(shapes, (a, b), strict=True)}
        )
        return zip(model.model.layers, ALPHA / rank * b @ a, strict=True)

    with torch.no_grad():
        for layer, update in updates("self_attention.linear_qkv", 80, 24):
            for x, part in zip("qkv", update.view(2, 40, 24).split([20, 10, 10], 1), strict=True):
                getattr(layer.self_attn, f"{x}_proj").weight += part.flatten(0, 1)
        for layer, update in updates("self_attention.linear_proj", 24, 40):
            layer.self_attn.o_proj.weight += update
        if kind == "llama":
            for layer, update in updates("mlp.linear_fc1", 88, 24):
                layer.mlp.gate_proj.weight += update[:44]
                layer.mlp.up_proj.weight += update[44:]
        else:
            width = 44 if kind == "gpt_oss" else 12
            for layer, update in updates("mlp.experts.experts.linear_fc1", 2 * width, 24, [EXPERTS]):
                in_turns = torch.stack(update.mT.chunk(2, 2), 3).flatten(2)
                layer.mlp.experts.gate_up_proj += in_turns if kind == "gpt_oss" else update
            for layer, update in updates("mlp.experts.experts.linear_fc2", 24, width, [EXPERTS]):
                layer.mlp.experts.down_proj += update.mT if kind == "gpt_oss" else update
    folder = save_dcp(edit(saved), tmp_path / "run" / "iter_0000010")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    settings = {"_target_": "megatron.bridge.peft.lora.LoRA", "dim": DIM, "alpha": ALPHA} | peft_settings
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"peft": settings}))
    (folder.parent / "latest_checkpointed_iteration.txt").write_text("10")
    return {"input_dir": folder.parent, "output_dir": tmp_path / "out", "origin_hf_dir": tmp_path / "origin"}, model


RUNS = [("llama", DIM), ("qwen3_moe", DIM), ("qwen3_moe", 2), ("gpt_oss", DIM)]


@pytest.mark.parametrize(("kind", "expert_rank"), RUNS)
def test_a_merge_adds_each_update_to_its_own_rows(tmp_path, kind, expert_rank):
    flags, model = adapted(tmp_path, kind, expert_rank)
    ok("convert", **flags, lora="merge")
    model.save_pretrained(tmp_path / "want")
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "want"))


@pytest.mark.parametrize(("kind", "expert_rank"), RUNS)
def test_peft_loads_the_adapter_which_has_one_rank_and_one_alpha_as_servers_need(tmp_path, kind, expert_rank):
    flags, model = adapted(tmp_path, kind, expert_rank)
    ok("convert", **flags, lora="adapter")

    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["rank_pattern"]) == (DIM, ALPHA, {})
    assert isinstance(config["target_modules"], list)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "origin")
    with torch.no_grad():
        logits = peft.PeftModel.from_pretrained(base, tmp_path / "out")(TOKENS).logits
        torch.testing.assert_close(logits, model(TOKENS).logits, rtol=1e-4, atol=1e-4)


def test_a_weight_that_was_trained_beside_the_adapter_replaces_the_bases(tmp_path):
    norm = torch.randn(24)
    flags, model = adapted(tmp_path, edit=lambda saved: saved | {"decoder.final_layernorm.weight": norm})
    assert_refused(cli("convert", **flags, lora="adapter"), "model.norm.weight", "--lora merge")
    ok("convert", **flags, lora="merge")
    assert_same_tensors(hf_weights(tmp_path / "out"), model.state_dict() | {"model.norm.weight": norm})


def _renamed(old, new):
    return {"edit": lambda saved: {name.replace(old, new): tensor for name, tensor in saved.items()}}


@pytest.mark.parametrize(
    ("run", "mention"),
    [
        ({"_target_": "megatron.bridge.peft.dora.DoRA"}, "DoRA"),
        (_renamed("qkv.adapter.", "qkv.adapter.adapter_q."), "CanonicalLoRA"),
        ({"experts_shared_outer_loras": True}, "experts_shared_outer_loras"),
        (_renamed("linear_proj", "linear_gate"), "linear_gate"),
        ({"alpha": None}, "--lora-alpha"),
    ],
)
def test_other_forms_are_refused_by_name(tmp_path, run, mention):
    assert_refused(cli("convert", **adapted(tmp_path, **run)[0], lora="merge"), mention)


def test_each_other_command_says_what_a_lora_run_needs(tmp_path):
    flags, _ = adapted(tmp_path)
    assert "--lora merge" in ok("inspect", flags["input_dir"]).out
    assert_refused(cli("convert", **flags), "--lora merge")
    assert_refused(cli("convert", **flags, lora="merge", lora_alpha=8), "alpha")
    assert_refused(cli("convert", flags["input_dir"], flags["output_dir"], lora="merge"), "--origin-hf-dir")
    assert_refused(cli("migrate", **flags), "LoRA")
    assert_refused(cli("megatron-reshard", input_dir=flags["input_dir"], output_dir=flags["output_dir"]), "LoRA")
    ok("init", flags["input_dir"], tmp_path / "m.yaml", origin_hf_dir=flags["origin_hf_dir"])
    ok("run", tmp_path / "m.yaml")
