"""torchtitan 0.4's fused tensors, made from a transformers model by plain torch."""

import json

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, save_dcp, tiny_model
from tests.targets.migrate import adam

_LATENT = {"q_lora_rank": 14, "kv_lora_rank": 18, "qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 7}
_LATENT |= {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
SIZES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 12, "num_experts_per_tok": 2},
    "deepseek_v3": _LATENT | {"moe_intermediate_size": 12, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2},
}
_RENAMED = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.": "attention.",
    "o_proj": "wo",
    "q_a_proj": "wq_a",
    "q_a_layernorm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "inner_attention.wkv_b",
    "mlp.gate.e_score_correction_bias": "feed_forward.expert_bias_E",
    "mlp.gate.": "feed_forward.router.gate.",
    "mlp.router.": "feed_forward.router.gate.",
    "mlp.experts.": "feed_forward.routed_experts.",
    "mlp.": "feed_forward.",
    "_bias": ".bias",
    "expert.bias": "expert_bias",
    "down_proj": "w2",
    "gate_up_proj": "w13",
}


def _heads(tensor, config, pairs):
    """As [key head, its heads, row, ...]."""
    heads = tensor.unflatten(0, (config.num_key_value_heads, -1, config.head_dim))
    return torch.stack(heads.chunk(2, 2), 3).flatten(2, 3) if pairs else heads


def as_torchtitan(tensors, config):
    saved = {}
    for name, tensor in tensors.items():
        if ".q_proj." in name:
            pairs = config.model_type == "llama"
            parts = [_heads(tensors[name.replace("q_proj", f"{x}_proj")], config, pairs and x != "v") for x in "qkv"]
            name, tensor = name.replace("q_proj", "qkv_linear.wqkv"), torch.cat(parts, 1).flatten(0, 2)
        elif ".gate_proj." in name:
            name, tensor = (
                name.replace("gate_proj", "w13"),
                torch.stack([tensor, tensors[name.replace("gate_", "up_")]]),
            )
        elif any(f".{part}_proj." in name for part in ("k", "v", "up")):
            continue
        elif ".experts." in name and config.model_type == "gpt_oss":
            tensor = tensor.mT if tensor.ndim == 3 else tensor
            tensor = torch.stack([tensor[:, 0::2], tensor[:, 1::2]], 1) if "gate_up" in name else tensor
        elif name.endswith("gate_up_proj"):
            tensor = torch.stack(tensor.chunk(2, 1), 1)
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        saved[name + ".weight" if name.endswith(("w2", "w13")) else name] = tensor.detach().contiguous().clone()
    return saved


def new(kind, seed=1):
    return tiny_model(kind, seed, torch.float32, **SIZES[kind])


@pytest.fixture
def run(tmp_path):
    def of(model, edit=lambda saved: saved, **origin):
        model.save_pretrained(tmp_path / "trained", **origin)
        new(model.config.model_type, 0).save_pretrained(tmp_path / "origin", **origin)
        save_dcp(edit(as_torchtitan(model.state_dict(), model.config)), tmp_path / "run" / "step-3")
        return {"input_dir": tmp_path / "run", "output_dir": tmp_path / "out", "origin_hf_dir": tmp_path / "origin"}

    return of


@pytest.mark.parametrize(("kind", "unstacked"), [*((kind, True) for kind in SIZES), ("qwen3_moe", False)])
def test_each_family_comes_out_as_the_model_that_was_trained(run, tmp_path, kind, unstacked):
    ok("convert", **run(new(kind), save_original_format=unstacked))
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "trained"))


def test_an_mtp_layer_is_numbered_after_the_others(run, tmp_path):
    own = {name: torch.randn(shape) for name, shape in {"eh_proj": (24, 48), "enorm": (24,), "mtp_norm": (24,)}.items()}

    def with_mtp(saved):
        last = {name.replace("layers.2.", "mtp_layers.0."): 2 * t for name, t in saved.items() if "layers.2." in name}
        return saved | last | {f"mtp_layers.0.{name}.weight": tensor for name, tensor in own.items()}

    ok("convert", **run(new("deepseek_v3"), with_mtp))

    want = hf_weights(tmp_path / "trained")
    want |= {name.replace("layers.2.", "layers.3."): 2 * t for name, t in want.items() if "layers.2." in name}
    want |= {f"model.layers.3.{name.replace('mtp_', 'shared_head.')}.weight": t for name, t in own.items()}
    assert_same_tensors(hf_weights(tmp_path / "out"), want)


def test_an_ema_is_taken_only_by_its_name_and_keeps_a_tie(run, tmp_path):
    averages = {"decay_0p75": new("qwen3", 2), "half_life_0p05": new("qwen3", 3)}

    def with_averages(saved):
        for key, model in averages.items():
            tensors = as_torchtitan(dict(model.named_parameters()), model.config)
            saved |= {f"ema.state.{name}.ema_params.{key}": tensor for name, tensor in tensors.items()}
        return saved

    flags = run(new("qwen3"), with_averages)
    ok("convert", **flags)
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "trained"))
    ok("convert", **flags, ema="half_life_0p05", force=True)
    assert_same_tensors(hf_weights(tmp_path / "out"), dict(averages["half_life_0p05"].named_parameters()))
    assert_refused(cli("convert", **flags, ema="decay_0p9", force=True), "decay_0p75", "half_life_0p05")
    facts = json.loads(ok("inspect", flags["input_dir"], json=True).out)
    assert facts["parameters"] == sum(tensor.numel() for tensor in new("qwen3").state_dict().values())


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss"])
def test_the_optimizer_of_fused_tensors_arrives_under_transformers_names(run, kind):
    model = new(kind)
    optimizer = adam.step_towards_zero(adam.adamw(model))
    state = adam.state_of(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))["optimizer"]

    def with_optimizer(saved):
        for slot in ("exp_avg", "exp_avg_sq"):
            moments = {name: state[f"state.{name}.{slot}"] for name, _ in model.named_parameters()}
            for name, tensor in as_torchtitan(moments, model.config).items():
                decay = {"weight_decay": 0.0} if tensor.ndim == 1 or name.endswith("bias") else {}
                saved |= {f"optimizer.state.{name}.{slot}": tensor, f"optimizer.state.{name}.step": torch.tensor(1.0)}
                saved |= {f"optimizer.param_groups.{name}.{k}": v for k, v in (adam.SETTINGS | decay).items()}
        return saved

    flags = run(model, with_optimizer)
    ok("migrate", **flags)

    other = new(kind, 4)
    resumed = adam.resume(other, adam.adamw(other), flags["output_dir"])
    assert_same_tensors(adam.tensors_of(other, resumed), adam.tensors_of(model, optimizer))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_an_expert_bias_that_transformers_lacks_is_refused_unless_it_is_zero(run, kind):
    bias = {"layers.1.feed_forward.expert_bias_E": torch.zeros(5)}
    flags = run(new(kind), lambda saved: saved | bias)
    ok("convert", **flags)
    bias["layers.1.feed_forward.expert_bias_E"][3] = 0.01
    flags = run(new(kind), lambda saved: saved | bias)
    assert_refused(cli("convert", **flags, force=True), "expert_bias_E", "load_balance_coeff")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("qkv_linear.wqkv", "fused_in"),
        lambda name: name.replace("tok_embeddings", "words").replace("layers.", "blocks."),
        lambda name: f"net.{name}".replace("tok_embeddings", "words").replace("lm_head", "out"),
    ],
)
@pytest.mark.parametrize("fill", [None, "*"])
def test_unknown_names_are_shown_and_never_advised_to_be_dropped(run, rename, fill):
    flags = run(new("llama"), lambda saved: {rename(name): tensor for name, tensor in saved.items()})
    result = cli("convert", **flags, fill_from_origin=fill)
    assert_refused(result, "we do not know", ".0.attention.")
    assert "--drop" not in result.err
