"""Megatron's arguments: what those that describe a model decide, and the several ways in which one thing is said."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptjobs.models.model import Args


@dataclass(frozen=True)
class Meaning:
    decides: str
    neutral: object = None
    """Its value in a model whose family says nothing of it. None is not compared."""
    adjustable: bool = False
    """It changes what the model computes, but a config can follow without any change to the weights."""


MEANINGS: Mapping[str, Meaning] = {
    "num_layers": Meaning("the number of layers"),
    "hidden_size": Meaning("the hidden size"),
    "ffn_hidden_size": Meaning("the width of the MLP"),
    "num_attention_heads": Meaning("the number of attention heads"),
    "num_query_groups": Meaning("the number of key-value heads"),
    "kv_channels": Meaning("the head size"),
    "attention_output_gate": Meaning("whether attention heads have gate rows", False),
    "multi_latent_attention": Meaning("whether attention is latent", False),
    "q_lora_rank": Meaning("the rank of the queries"),
    "kv_lora_rank": Meaning("the rank of the keys and values"),
    "qk_head_dim": Meaning("the head size without rotary rows"),
    "qk_pos_emb_head_dim": Meaning("the rotary rows of a head"),
    "v_head_dim": Meaning("the head size of values"),
    "softmax_type": Meaning("the softmax of attention", "vanilla"),
    "qk_l2_norm": Meaning("whether queries and keys are scaled to unit norm", False),
    "position_embedding_type": Meaning("whether positions are rotary"),
    "rotary_interleaved": Meaning("the order of rotary rows", False),
    "rotary_percent": Meaning("the rotary share of a head"),
    "no_rope_freq": Meaning("which layers are not rotary", False),
    "normalization": Meaning("the kind of norm"),
    "apply_layernorm_1p": Meaning("whether norms are zero-centred, storing their weight minus 1", False),
    "apply_residual_connection_post_layernorm": Meaning("whether the residual is taken after the norm", False),
    "swiglu": Meaning("the activation"),
    "squared_relu": Meaning("the activation", False),
    "quick_geglu": Meaning("the activation", False),
    "untie_embeddings_and_output_weights": Meaning("whether the output layer is tied to the embeddings"),
    "num_experts": Meaning("the number of experts", 0),
    "moe_ffn_hidden_size": Meaning("the width of an expert"),
    "moe_router_score_function": Meaning("how the router scores experts"),
    "moe_apply_probs_on_input": Meaning("whether the router scales an expert's input", False),
    "moe_mlp_glu_interleave_size": Meaning("whether gate and up rows are interleaved", 0),
    "moe_shared_expert_glu_interleave_size": Meaning("whether gate and up rows are interleaved", 0),
    "rotary_base": Meaning("the rotary base", adjustable=True),
    "rope_scaling_factor": Meaning("the rotary scaling factor", adjustable=True),
    "rotary_scaling_factor": Meaning("the YaRN scaling factor", adjustable=True),
    "use_rope_scaling": Meaning("whether rotary frequencies are scaled", False, adjustable=True),
    "norm_epsilon": Meaning("the norm epsilon", adjustable=True),
    "moe_router_topk": Meaning("the number of experts for a token", adjustable=True),
    "moe_router_topk_scaling_factor": Meaning("the scale of routed experts", adjustable=True),
    "moe_router_pre_softmax": Meaning("whether the chosen experts' scores are left unnormalised", adjustable=True),
}

_RENAMED = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "num_moe_experts": "num_experts",
}
KNOWN = frozenset({*MEANINGS, *_RENAMED, "group_query_attention", "use_rotary_position_embeddings"})


def as_meant(given: Mapping[str, Any]) -> Args:
    """Under one set of names, as Megatron understands them. What says nothing is left out."""
    args = {name: value for name, value in given.items() if value is not None}
    for new, old in _RENAMED.items():
        if new in args:
            value = args.pop(new)
            args[old] = value or args.get(old, value)
    heads, hidden = args.get("num_attention_heads"), args.get("hidden_size")
    if "group_query_attention" in args and not args["group_query_attention"]:
        args["num_query_groups"] = heads
    elif "group_query_attention" not in args and args.get("num_query_groups") == 1:
        del args["num_query_groups"]  # the default, which counts only with the other
    if given.get("kv_channels", 0) is None and type(heads) is type(hidden) is int and heads:
        args["kv_channels"] = hidden // heads
    if args.get("use_rotary_position_embeddings"):
        args["position_embedding_type"] = "rope"
    if not args.get("use_rope_scaling"):
        args.pop("rope_scaling_factor", None)
    return {name: value for name, value in args.items() if value is not None}


def as_megatron_takes(args: Mapping[str, Any]) -> Args:
    """A list of like layers would make torch_dist number its keys, so it goes."""
    result = dict(args)
    if isinstance(args.get("moe_layer_freq"), list) and all(args["moe_layer_freq"]):
        result["moe_layer_freq"] = 1
    if isinstance(args.get("window_attn_skip_freq"), list) and all(args["window_attn_skip_freq"]):
        del result["window_attn_skip_freq"]
    if isinstance(args.get("window_size"), list):
        result["window_size"] = tuple(args["window_size"])
    return result
