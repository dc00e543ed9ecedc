"""The Megatron arguments that describe a Hugging Face model."""

from typing import Any

from ckptjobs.models.config import Config
from ckptjobs.models.family import Family

Args = dict[str, Any]


def model_args(family: Family, config: Config) -> Args:
    """Under the names of Megatron's command line."""
    if (activation := config.get("hidden_act")) not in (None, "silu", "swish"):
        raise config.refuse(f"hidden_act is {activation!s:.50}, but this family's Megatron layout is for silu")
    args: Args = {
        "num_layers": config.layers,
        "hidden_size": config.hidden,
        "ffn_hidden_size": config.count("intermediate_size", "moe_intermediate_size"),
        "num_attention_heads": config.heads,
        **(_latent_attention(config) if family.args.get("multi_latent_attention") else _attention(config)),
        "normalization": "RMSNorm",
        "norm_epsilon": config.number("rms_norm_eps", 1e-6),
        "swiglu": True,
        "add_bias_linear": bool(config.get("mlp_bias")),
        "untie_embeddings_and_output_weights": not config.get("tie_word_embeddings"),
        "vocab_size": config.vocabulary,
        "max_position_embeddings": config.count("max_position_embeddings", default=4096),
        "rotary_base": int(config.number("rope_theta", 10000)),
    }
    if family.has("mlp.router.weight") and config.experts:
        args |= _experts(family, config)
    return args | dict(family.args)


def beyond_flags(family: Family, config: Config) -> list[str]:
    """What the config says and Megatron's arguments cannot."""
    scaling, rope = _scaling(config), config.rope
    fixed = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    sigmoid = family.args.get("moe_router_score_function") == "sigmoid"
    facts = {
        f"{scaling} rotary scaling": scaling != "default" and not _rotary_scaling(config),
        "bands of rotary scaling": scaling == "llama3" and any(rope.get(key) != fixed[key] for key in fixed),
        "unnormalised router scores": sigmoid and config.get("norm_topk_prob") is False,
        "max_window_layers": config.get("use_sliding_window") and not config.get("layer_types"),
        "vision tower and multimodal positions": family.towers and not family.tower_args,
    }
    return [what for what, holds in facts.items() if holds]


def _attention(config: Config) -> Args:
    rotary = config.count("rotary_dim", default=0) / config.head or config.number("partial_rotary_factor", 1)
    return {
        "group_query_attention": config.groups != config.heads,
        "num_query_groups": config.groups,
        "kv_channels": config.head,
        "add_qkv_bias": bool(config.get("attention_bias") or config.get("qkv_bias")),
        "qk_layernorm": bool(config.get("use_qk_norm")),
        "position_embedding_type": "rope",
        "rotary_percent": rotary,
        **_rotary_scaling(config),
        **_window(config),
    }


def _scaling(config: Config) -> str:
    return str(config.rope.get("rope_type") or config.rope.get("type") or "default")


def _rotary_scaling(config: Config) -> Args:
    rope = Config(config.rope, {}, config.where)
    if _scaling(config) == "llama3":
        return {"use_rope_scaling": True, "rope_scaling_factor": rope.number("factor", 8)}
    if _scaling(config) == "linear" and rope.number("factor", 1).is_integer():
        return {"rotary_seq_len_interpolation_factor": int(rope.number("factor", 1))}
    if _scaling(config) != "yarn":
        return {}
    return {
        "position_embedding_type": "yarn",
        "rotary_scaling_factor": rope.number("factor", 1),
        "yarn_original_max_position_embeddings": rope.count("original_max_position_embeddings", default=4096),
        "yarn_beta_fast": rope.number("beta_fast", 32),
        "yarn_beta_slow": rope.number("beta_slow", 1),
        "yarn_correction_range_round_to_int": rope.get("truncate") is not False,
    }


def _window(config: Config) -> Args:
    window = 0 if config.get("use_sliding_window") is False else config.count("sliding_window", default=0)
    kinds = config.per_layer("layer_types") if window else None
    sliding = [int(kind == "sliding_attention") for kind in kinds or ()]
    if not window or (kinds and not any(sliding)):
        return {}
    return {"window_size": (window - 1, 0), **({} if all(sliding) else {"window_attn_skip_freq": sliding})}


def _latent_attention(config: Config) -> Args:
    if config.get("rope_interleave") is False:
        raise config.refuse("rope_interleave is false, but Megatron's latent attention has its rotary rows interleaved")
    args: Args = {
        "q_lora_rank": config.count("q_lora_rank", default=0) or None,
        "kv_lora_rank": config.count("kv_lora_rank"),
        "qk_head_dim": config.count("qk_nope_head_dim"),
        "qk_pos_emb_head_dim": config.count("qk_rope_head_dim"),
        "v_head_dim": config.count("v_head_dim"),
        "kv_channels": config.count("v_head_dim"),
        "position_embedding_type": "rope",
        "rope_type": "rope",
    }
    if _scaling(config) == "yarn":
        rope = Config(config.rope, {}, config.where)
        args |= {
            "rope_type": "yarn",
            "rotary_scaling_factor": rope.number("factor", 1),
            "original_max_position_embeddings": rope.count("original_max_position_embeddings", default=4096),
            "mscale": rope.number("mscale", 1),
            "mscale_all_dim": rope.number("mscale_all_dim", 0),
        }
    return args


def _experts(family: Family, config: Config) -> Args:
    width = config.count("moe_intermediate_size", "intermediate_size")
    args: Args = {
        "num_experts": config.experts,
        "moe_layer_freq": 1 if all(config.sparse_layers) else list(map(int, config.sparse_layers)),
        "moe_ffn_hidden_size": width,
        "moe_router_topk": config.count("num_experts_per_tok", default=2),
        "moe_router_score_function": "softmax",
        "moe_router_pre_softmax": not config.get("norm_topk_prob"),
    }
    if family.has("mlp.shared_experts.gate_weight"):
        shared = config.count("shared_expert_intermediate_size")
        args |= {"moe_shared_expert_intermediate_size": shared, "moe_shared_expert_gate": True}
    elif family.has("mlp.shared_experts.linear_fc1.weight"):
        args["moe_shared_expert_intermediate_size"] = width * config.count("n_shared_experts", default=0) or None
    if family.args.get("moe_router_score_function") == "sigmoid":
        args["moe_router_pre_softmax"] = True
        args["moe_router_topk_scaling_factor"] = config.number("routed_scaling_factor", 1)
        if (groups := config.count("n_group", default=1)) > 1:
            args |= {"moe_router_num_groups": groups, "moe_router_group_topk": config.count("topk_group", default=1)}
    return args
