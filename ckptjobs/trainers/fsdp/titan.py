"""torchtitan's own names for a model's tensors, and its order of rotary rows."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Lazy
from ckptjobs.trainers.huggingface import prefixes
from ckptjobs.trainers.huggingface.matching import Found
from ckptjobs.trainers.state import State, Tensors

MARK = "tok_embeddings.weight"
"""Every torchtitan language model has this tensor."""

_PAIRS_ROTARY_ROWS = {"llama": True, "mistral": True, "qwen3": False}
_OUTER = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head", "lm_head": "lm_head"}
_LAYER = {
    **{f"attention.{inside}w{x}": f"self_attn.{x}_proj" for x in "qkv" for inside in ("", "qkv_linear.")},
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_IN_LAYER = re.compile(r"(layers\.[0-9]+\.)(.+)\.weight")


def applies(names: Iterable[str], config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in _PAIRS_ROTARY_ROWS and any(f".{n}".endswith(f".{MARK}") for n in names)


def _own_names(names: Iterable[str]) -> set[str]:
    """The endings of these names that are torchtitan's, by which to find its prefix."""
    layered = (found[0] for found in map(_IN_LAYER.search, names) if found and found[2] in _LAYER)
    return {*layered, *(f"{name}.weight" for name in _OUTER)}


def find(state: State, config: Mapping[str, Any], prefix: str | None, where: Path) -> Found:
    match = prefixes.match(state.weights, _own_names(state.weights), prefix, where)
    found = Found.under(match, state, where)
    return replace(found, state=found.state.rearranged(lambda tensors: _to_hf(tensors, config, where)))


def _to_hf(tensors: Tensors, config: Mapping[str, Any], where: Path) -> Tensors:
    """Names that have no rule stay, for the check against the origin to refuse."""
    queries = config.get("num_attention_heads")
    heads = {"self_attn.q_proj": queries, "self_attn.k_proj": config.get("num_key_value_heads") or queries}
    renamed = {}
    for name, tensor in tensors.items():
        in_layer, outer = _IN_LAYER.fullmatch(name), name.removesuffix(".weight")
        if in_layer and in_layer[2] in _LAYER:
            module = _LAYER[in_layer[2]]
            if module in heads and _PAIRS_ROTARY_ROWS[config["model_type"]]:
                tensor = _evens_then_odds(tensor, heads[module], f"{where}: {name}")
            name = f"model.{in_layer[1]}{module}.weight"
        elif outer in _OUTER:
            name = f"{_OUTER[outer]}.weight"
        renamed[name] = tensor
    return renamed


def _evens_then_odds(tensor: Lazy, heads: object, where: str) -> Lazy:
    if not isinstance(heads, int) or heads < 1 or not tensor.ndim or tensor.shape[0] % (2 * heads):
        cause = f"{tensor} is not the origin's {heads} heads of an even size"
        raise Refusal(where, cause, "Name the origin that this model was trained from.")
    return tensor.take(np.arange(tensor.shape[0]).reshape(heads, -1, 2).transpose(0, 2, 1).ravel())
