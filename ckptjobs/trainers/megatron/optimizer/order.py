"""The order of `named_parameters()` in Megatron's models, which is all that names the contents of a flat bucket."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from ckptjobs.core.errors import Refusal, some
from ckptjobs.storage.location import Location
from ckptjobs.trainers.megatron.names import EXPERTS

Experts = Literal["sequential", "grouped", "one_matrix"]

# A module lists its own parameters, and then its children as it built them. One order suits all kinds of modules.
_WORDS = (
    *("layer_norm_weight", "layer_norm_bias", "weight", "bias", "gate_weight", "softmax_offset", "dt_bias", "A_log"),
    "D",
    *("embedding", "word_embeddings", "position_embeddings", "tokentype_embeddings", "decoder", "mtp", "output_layer"),
    *("layers", "enorm", "hnorm", "eh_proj", "transformer_layer", "final_layernorm", "final_norm"),
    *("input_layernorm", "self_attention", "post_self_attn_layernorm", "pre_mlp_layernorm", "mlp"),
    *("post_mlp_layernorm", "core_attention", "linear_proj", "linear_qkv", "linear_q_proj"),
    *("linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj"),
    *("q_layernorm", "k_layernorm", "kv_layernorm", "in_proj", "conv1d", "out_norm", "norm", "out_proj", "mixer"),
    *("q_norm", "indexer", "linear_wq_b", "wq_b", "linear_wk", "wk", "k_norm", "linear_weights_proj", "weights_proj"),
    *("router", "fc1_latent_proj", "fc2_latent_proj", "experts", "local_experts", "shared_experts"),
    *("linear_fc1", "linear_fc2", "post_layernorm"),
)
_PLACES = {word: place for place, word in enumerate(_WORDS)}
_NUMBERED = re.compile(r"(weight|bias|)([0-9]+)")


def _place(word: str) -> tuple[int, int] | None:
    """A layer is `7`, and a grouped expert `weight7`."""
    if numbered := _NUMBERED.fullmatch(word):
        return _PLACES.get(numbered[1], -1), int(numbered[2])
    return (_PLACES[word], 0) if word in _PLACES else None


def in_order(names: Iterable[str], where: Location) -> list[str]:
    places = {name: [_place(word) for word in name.split(".")] for name in names}
    if unknown := [name for name, place in places.items() if None in place]:
        cause = f"its optimizer is in flat buckets, and we do not know where those hold {some(unknown)}"
        raise Refusal(where, cause, "Save it with --dist-ckpt-optim-fully-reshardable, which names each tensor.")
    return sorted(places, key=lambda name: list(filter(None, places[name])))


@dataclass(frozen=True)
class Build:
    """The choices of a run that change the order or the sizes of its parameters, and not the model."""

    transformer_engine: bool
    experts: Experts
    cuts_latent: bool
    """TP cuts the down projections of latent attention, as local layers and older Transformer Engine layers do."""


def states_its_build(args: Mapping[str, Any], names: Collection[str]) -> bool:
    return len({(build.transformer_engine, build.experts) for build in builds(args, names)}) == 1


def builds(args: Mapping[str, Any], names: Collection[str]) -> list[Build]:
    """Those that the args leave open, the likeliest first."""
    stated = args.get("transformer_impl")
    found = []
    for transformer_engine in (True, False) if stated is None else (stated != "local",):
        has_latent = any("_down_proj." in name for name in names)
        latent_cuts = (False, True) if transformer_engine and has_latent else (not transformer_engine,)
        experts = _kinds_of_experts(args, names, transformer_engine)
        found += [Build(transformer_engine, *choice) for choice in product(experts, latent_cuts)]
    return found


def _kinds_of_experts(args: Mapping[str, Any], names: Collection[str], transformer_engine: bool) -> list[Experts]:
    grouped = args.get("moe_grouped_gemm")
    if not any(EXPERTS in name for name in names):
        return ["sequential"]
    if grouped is None and transformer_engine:
        return ["grouped", "sequential"]
    if not grouped:
        return ["sequential"]
    return ["grouped" if transformer_engine and not args.get("moe_use_legacy_grouped_gemm") else "one_matrix"]
