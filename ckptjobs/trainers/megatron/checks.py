"""What shapes cannot show: holding the arguments that a model was trained with against its config's."""

from collections.abc import Mapping
from math import isclose
from typing import Any

from ckptjobs.core.errors import Refusal, log
from ckptjobs.models.megatron_args import Args

_RENAMED = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "num_moe_experts": "num_experts",
}

# Argument -> what it decides, and Megatron's value when a family says nothing. None is then not compared.
_DECISIVE: Mapping[str, tuple[str, object]] = {
    "num_layers": ("the number of layers", None),
    "hidden_size": ("the hidden size", None),
    "ffn_hidden_size": ("the width of the MLP", None),
    "num_attention_heads": ("the number of attention heads", None),
    "num_query_groups": ("the number of key-value heads", None),
    "kv_channels": ("the head size", None),
    "attention_output_gate": ("whether attention heads have gate rows", False),
    "multi_latent_attention": ("whether attention is latent", False),
    "q_lora_rank": ("the rank of the queries", None),
    "kv_lora_rank": ("the rank of the keys and values", None),
    "qk_head_dim": ("the head size without rotary rows", None),
    "qk_pos_emb_head_dim": ("the rotary rows of a head", None),
    "v_head_dim": ("the head size of values", None),
    "softmax_type": ("the softmax of attention", "vanilla"),
    "qk_l2_norm": ("whether queries and keys are scaled to unit norm", False),
    "position_embedding_type": ("whether positions are rotary", None),
    "rotary_interleaved": ("the order of rotary rows", False),
    "rotary_percent": ("the rotary share of a head", None),
    "no_rope_freq": ("which layers are not rotary", False),
    "normalization": ("the kind of norm", None),
    "apply_layernorm_1p": ("whether norms are zero-centred, storing their weight minus 1", False),
    "apply_residual_connection_post_layernorm": ("whether the residual is taken after the norm", False),
    "swiglu": ("the activation", None),
    "squared_relu": ("the activation", False),
    "quick_geglu": ("the activation", False),
    "untie_embeddings_and_output_weights": ("whether the output layer is tied to the embeddings", None),
    "num_experts": ("the number of experts", 0),
    "moe_ffn_hidden_size": ("the width of an expert", None),
    "moe_router_score_function": ("how the router scores experts", None),
    "moe_apply_probs_on_input": ("whether the router scales an expert's input", False),
    "moe_mlp_glu_interleave_size": ("whether gate and up rows are interleaved", 0),
    "moe_shared_expert_glu_interleave_size": ("whether gate and up rows are interleaved", 0),
}
# These change what the model computes, but a config can say so without any change to the weights.
_ADJUSTABLE = {
    "rotary_base": "the rotary base",
    "rope_scaling_factor": "the rotary scaling factor",
    "rotary_scaling_factor": "the YaRN scaling factor",
    "use_rope_scaling": "whether rotary frequencies are scaled",
    "norm_epsilon": "the norm epsilon",
    "moe_router_topk": "the number of experts for a token",
    "moe_router_topk_scaling_factor": "the scale of routed experts",
    "moe_router_pre_softmax": "whether the chosen experts' scores are left unnormalised",
}
CHECKED = frozenset({*_DECISIVE, *_ADJUSTABLE, *_RENAMED, "group_query_attention", "use_rotary_position_embeddings"})


def _as_meant(given: Mapping[str, Any]) -> Args:
    """Plain values under one set of names, as Megatron understands them. What says nothing is left out."""
    plain = {name: value for name, value in given.items() if name in CHECKED and value is not None}
    args = {name: value for name, value in plain.items() if name not in _RENAMED}
    for new, old in _RENAMED.items():
        args |= {old: plain[new] or args.get(old, plain[new])} if new in plain else {}
    grouped, heads, hidden = (args.get(key) for key in ("group_query_attention", "num_attention_heads", "hidden_size"))
    if not grouped and (grouped is not None or _equal(args.get("num_query_groups"), 1)):
        args["num_query_groups"] = None if grouped is None else heads
    if given.get("kv_channels", 0) is None and type(heads) is type(hidden) is int and heads:
        args["kv_channels"] = hidden // heads
    if args.get("use_rotary_position_embeddings") or args.get("position_embedding_type") in ("yarn", "mrope"):
        args["position_embedding_type"] = "rope"
    if not args.get("use_rope_scaling"):
        args.pop("rope_scaling_factor", None)
    return {name: value for name, value in args.items() if value is not None}


def _comparable(expected: Args, given: Args) -> Args:
    """Leave out what Megatron ignores in such a model, or what the tensors themselves decide."""
    wanted = {name: default for name, (_, default) in _DECISIVE.items()} | {"use_rope_scaling": False}
    wanted |= expected | {"position_embedding_type": "rope"}
    ignored = {
        "kv_channels": expected.get("multi_latent_attention"),
        "ffn_hidden_size": expected.get("moe_layer_freq") == 1,
        "attention_output_gate": expected.get("attention_output_gate"),
        "moe_router_pre_softmax": expected.get("moe_router_score_function") == "sigmoid",
        "swiglu": given.get("quick_geglu"),
    }
    return {name: value for name, value in wanted.items() if value is not None and not ignored.get(name)}


def _equal(one: object, other: object) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return abs(one) < 1e300 and isclose(one, other, rel_tol=1e-6 * (float in (type(one), type(other))))
    return isinstance(one, str) and one == other


def _shown(value: object) -> str:
    plain = isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 1e300)
    return f"{value!s:.50}" if plain else f"a {type(value).__name__}"


def check(given: Mapping[str, Any], expected: Args, where: str, origin: str) -> None:
    """Refuse what gives the weights another meaning, and warn of what only the config would have to follow."""
    args = _as_meant(given)
    wanted = _comparable(expected, args)
    differing = {
        name: f"{name} is {_shown(args[name])} here and {wanted[name]} there"
        for name in (*_DECISIVE, *_ADJUSTABLE)
        if name in args and name in wanted and not _equal(args[name], wanted[name])
    }
    if faults := [f"{what} ({differing[name]})" for name, (what, _) in _DECISIVE.items() if name in differing]:
        cause = f"it disagrees with {origin} on {'; on '.join(faults)}"
        raise Refusal(
            where, cause, "A copy would be another model. Name an origin with the settings that were trained."
        )
    for name in differing:
        log.warning(
            "%s disagrees with %s on %s: %s. The output keeps the origin's config",
            *(where, origin, _ADJUSTABLE[name], differing[name]),
        )
