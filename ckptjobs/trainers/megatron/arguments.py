"""Megatron's arguments: what those that describe a model decide, and the several ways in which one thing is said."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptjobs.models.model import MOST_LAYERS, Args


@dataclass(frozen=True)
class Meaning:
    decides: str
    neutral: object = None
    """Its value in a model whose family says nothing of it. None is not compared."""
    adjustable: bool = False
    """It changes what the model computes, but the weights keep their meaning."""


def _adjustable(decides: str, neutral: object = None) -> Meaning:
    return Meaning(decides, neutral, adjustable=True)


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
    "geglu": Meaning("the activation", False),
    "squared_relu": Meaning("the activation", False),
    "quick_geglu": Meaning("the activation", False),
    "other_activation": Meaning("the activation", False),
    "untie_embeddings_and_output_weights": Meaning("whether the output layer is tied to the embeddings"),
    "num_experts": Meaning("the number of experts", 0),
    "moe_ffn_hidden_size": Meaning("the width of an expert"),
    "moe_router_score_function": Meaning("how the router scores experts"),
    "moe_apply_probs_on_input": Meaning("whether the router scales an expert's input", False),
    "moe_shortcut_connection": Meaning("whether experts read an earlier layer's output", False),
    "mamba_num_groups": Meaning("the number of Mamba's groups"),
    "linear_num_key_heads": Meaning("the number of key heads of linear attention"),
    "rotary_base": _adjustable("the rotary base"),
    "rope_scaling_factor": _adjustable("the rotary scaling factor"),
    "rotary_scaling_factor": _adjustable("the YaRN scaling factor", 1),
    "yarn_original_max_position_embeddings": _adjustable("the length that YaRN scales from", 4096),
    "yarn_beta_fast": _adjustable("the frequencies that YaRN scales", 32),
    "yarn_beta_slow": _adjustable("the frequencies that YaRN scales", 1),
    "yarn_correction_range_round_to_int": _adjustable("the frequencies that YaRN scales", True),
    "yarn_mscale": _adjustable("the scale of attention under YaRN", 1),
    "yarn_mscale_all_dim": _adjustable("the scale of attention under YaRN", 0),
    "use_rope_scaling": _adjustable("whether rotary frequencies are scaled", False),
    "rotary_seq_len_interpolation_factor": _adjustable("how far rotary positions are stretched", 1),
    "window_size": _adjustable("the window of attention", False),
    "window_attn_skip_freq": _adjustable("which layers have a window"),
    "softmax_scale": _adjustable("the scale of attention", False),
    "attn_logit_softcapping": _adjustable("the cap on attention's logits", 0),
    "final_logit_softcapping": _adjustable("the cap on the logits", 0),
    "scale_embeddings_by_hidden_size": _adjustable("whether embeddings are scaled", False),
    "use_mup": _adjustable("whether embeddings, attention and logits are scaled by the width", False),
    "norm_epsilon": _adjustable("the norm epsilon"),
    "activation_func_clamp_value": _adjustable("the clamp on the activation's input", 0),
    "activation_func_tanh_clamp_scale": _adjustable("the clamp on the activation's input", 0),
    "glu_linear_offset": _adjustable("what is added to the up projection", 0),
    "moe_router_topk": _adjustable("the number of experts for a token"),
    "moe_router_topk_scaling_factor": _adjustable("the scale of routed experts", 1),
    "moe_router_pre_softmax": _adjustable("whether the chosen experts' scores are left unnormalised"),
    "moe_router_num_groups": _adjustable("the number of groups of experts", 1),
    "moe_router_group_topk": _adjustable("the number of groups for a token"),
}

_RENAMED = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "num_moe_experts": "num_experts",
    "hybrid_layer_pattern": "hybrid_override_pattern",
}
_NEGATIONS = {
    "disable_bias_linear": "add_bias_linear",
    "no_bias_gelu_fusion": "bias_gelu_fusion",
    "no_yarn_correction_range_round_to_int": "yarn_correction_range_round_to_int",
}
"""Each flag that turns an argument off -> that argument."""
FLAG_FOR_FALSE = {name: flag for flag, name in _NEGATIONS.items()}
_YARN_IF_LATENT = ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
"""Latent attention has these names for the arguments that otherwise begin with `yarn_`."""
INTERLEAVE_SIZES = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
KNOWN = frozenset({*MEANINGS, *_RENAMED, *INTERLEAVE_SIZES, "group_query_attention", "use_rotary_position_embeddings"})

_PERIODS: Mapping[str, Callable[[int, int], bool]] = {
    "moe_layer_freq": lambda layer, period: layer % period == 0,
    "window_attn_skip_freq": lambda layer, period: (layer + 1) % period != 0,
    "linear_attention_freq": lambda layer, period: (layer + 1) % period != 0,
    "no_rope_freq": lambda layer, period: (layer + 1) % period == 0,
}
"""Arguments that are a list with a mark for each layer, or a period -> whether a period marks a layer."""
_NO_WINDOWS = ((-1, 0), (-1, -1), [-1, 0], [-1, -1])
"""Transformer Engine's ways to say that attention sees everything."""
_PAIRS = re.compile(r"([^-EM][-E])+")
"""A hybrid model's pattern in which each attention layer has an MLP or experts after it."""


def as_meant(given: Mapping[str, Any]) -> Args:
    """Under one set of names, as Megatron understands them. What says nothing, or has no effect, is left out."""
    args = {name: value for name, value in given.items() if value is not None}
    for new, old in _RENAMED.items():
        if new in args:
            value = args.pop(new)
            args[old] = value or args.get(old, value)
    for flag, name in _NEGATIONS.items():
        if args.pop(flag, False):
            args[name] = False
    if given.get("kv_channels", 0) is None:
        args["kv_channels"] = _head_size(args)
    for step in (_attention, _pattern, _lists, _positions, _experts):
        step(args)
    return {name: value for name, value in args.items() if value is not None}


def _drop(args: Args, *prefixes: str) -> None:
    for name in [name for name in args if name.startswith(prefixes)]:
        del args[name]


def _head_size(args: Args) -> int | None:
    heads, hidden = args.get("num_attention_heads"), args.get("hidden_size")
    return hidden // heads if type(heads) is int and type(hidden) is int and heads else None


def _attention(args: Args) -> None:
    if "group_query_attention" in args and not args["group_query_attention"]:
        args["num_query_groups"] = args.get("num_attention_heads")
    elif "group_query_attention" not in args and args.get("num_query_groups") == 1:
        del args["num_query_groups"]  # the default, which counts only with the other
    if args.get("add_bias_linear"):
        args["add_qkv_bias"] = True
    if args.get("dsa_indexer_skip_topk_offset") == 0:
        args["dsa_indexer_skip_topk_offset"] = 1  # the first layer always has an indexer
    if args.get("quick_geglu") or args.get("squared_relu"):
        args["swiglu"] = False


def _pattern(args: Args) -> None:
    """`M*|M-/*E` is four layers on two stages, and multi-token prediction. Pairs of layers count as one each."""
    if not isinstance(args.get("hybrid_override_pattern"), str):
        return
    pattern, *mtp = args["hybrid_override_pattern"].replace("|", "").split("/")
    args |= {"hybrid_override_pattern": pattern, "num_layers": len(pattern)}
    if mtp and mtp[0]:
        args["mtp_hybrid_override_pattern"] = mtp[0]
    if "E" not in pattern and not args.get("experimental_attention_variant"):  # else experts may share a layer
        args.pop("num_experts", None)
    if _PAIRS.fullmatch(pattern):
        args["num_layers"] = len(pattern) // 2
        args["moe_layer_freq"] = [1 if block == "E" else 0 for block in pattern[1::2]]
        for name in ("linear_attention_freq", "csa_compress_ratios", "window_attn_skip_freq", "no_rope_freq"):
            if isinstance(args.get(name), list):
                args[name] = args[name][: len(pattern) : 2]


def _lists(args: Args) -> None:
    marks = args.get("window_attn_skip_freq")
    is_unused = marks == 1 or (isinstance(marks, list) and not any(marks))
    if is_unused or args.get("window_size") in _NO_WINDOWS:
        args.pop("window_size", None)
    if args.get("window_size"):
        args.setdefault("window_attn_skip_freq", [1])
    else:
        args.pop("window_attn_skip_freq", None)
    layers = args.get("num_layers")
    if type(layers) is not int or layers > MOST_LAYERS:
        return
    if args.get("window_attn_skip_freq") == [1]:
        args["window_attn_skip_freq"] = [1] * layers
    for name, is_marked in _PERIODS.items():
        period = args.get(name)
        if type(period) is int and period > 0:
            args[name] = [1 if is_marked(layer, period) else 0 for layer in range(layers)]
    if isinstance(args.get("no_rope_freq"), list) and not any(args["no_rope_freq"]):
        del args["no_rope_freq"]


def _positions(args: Args) -> None:
    latent = args.get("multi_latent_attention")
    if args.get("use_rotary_position_embeddings") or latent:
        args["position_embedding_type"] = "rope"
    if args.get("position_embedding_type") in ("none", "learned_absolute"):
        _drop(args, "rotary_", "use_rope_scaling")
    if not args.get("use_rope_scaling"):
        args.pop("rope_scaling_factor", None)
    if latent and args.get("rotary_scaling_factor") == 1:
        args["rope_type"] = "rope"
    yarn = args.get("rope_type", "yarn") if latent else args.get("position_embedding_type", "yarn")
    if yarn != "yarn":
        _drop(args, "rotary_scaling_factor", "yarn_", "original_max_position_embeddings", "mscale", "beta_")
    if args.get("experimental_attention_variant") == "dsv4_hybrid":  # its rotation never scales
        _drop(args, "mscale", "yarn_mscale")
    for name in args.keys() & _YARN_IF_LATENT:
        if latent:
            args[f"yarn_{name}"] = args[name]
        elif name.startswith("mscale"):
            args.setdefault(f"yarn_{name}", args[name])


def _experts(args: Args) -> None:
    if not args.get("num_experts") and "hidden_size" in args:
        _drop(args, "moe_")
    if args.get("moe_router_num_groups") in (None, 1):
        args.pop("moe_router_group_topk", None)


def as_megatron_takes(args: Mapping[str, Any]) -> Args:
    """A family's settings as arguments. A list of like layers would make torch_dist number its keys, so it goes."""
    result = dict(args)
    if not args.get("num_experts"):
        _drop(result, "moe_")
    if isinstance(result.get("moe_layer_freq"), list) and all(args["moe_layer_freq"]):
        result["moe_layer_freq"] = 1
    if isinstance(args.get("window_attn_skip_freq"), list) and all(args["window_attn_skip_freq"]):
        del result["window_attn_skip_freq"]
    if isinstance(args.get("window_size"), list):
        result["window_size"] = tuple(args["window_size"])
    return result
