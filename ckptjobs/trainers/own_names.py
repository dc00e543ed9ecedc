"""The trainers that build their own models, and so have names of their own for the weights. Each is one table."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.hf.origin import RIGHT_ORIGIN, Origin
from ckptjobs.hf.weights import prefixes
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models.training.state import State, Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy

_PARAMETERS = {"weight": "weight", "scale": "weight", "bias": "bias"}


@dataclass(frozen=True)
class Variant:
    """What sets one model type apart."""

    pairs_rotary_rows: bool = False
    """Neighbouring rows of a head rotate together. In transformers, row i rotates with row i + half."""
    layer: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Naming:
    """Each mapping leads from the trainer's name for a module to transformers'."""

    trainer: str
    mark: str
    """How the name of a tensor ends that each of its models has."""
    layers: str
    outer: Mapping[str, str]
    layer: Mapping[str, str]
    variants: Mapping[str, Variant]
    """By the origin's `model_type`."""

    def marks(self, names: Iterable[str]) -> bool:
        return any(f".{name}".endswith(f".{self.mark}") for name in names)

    def hf_name(self, name: str, variant: Variant) -> str | None:
        module, _, parameter = name.rpartition(".")
        in_layer = re.fullmatch(rf"{self.layers}\.([0-9]+)\.(.+)", module)
        if in_layer:
            inner = variant.layer.get(in_layer[2]) or self.layer.get(in_layer[2])
            found = inner and f"model.layers.{in_layer[1]}.{inner}"
        else:
            found = self.outer.get(module)
        return f"{found}.{_PARAMETERS[parameter]}" if found and parameter in _PARAMETERS else None


def _mlp(module: str) -> dict[str, str]:
    return {f"{module}.w1": "mlp.gate_proj", f"{module}.w3": "mlp.up_proj", f"{module}.w2": "mlp.down_proj"}


_PAIRED = Variant(pairs_rotary_rows=True)
_QK_NORMS = {"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"}
_NORMS_BEFORE = Variant(layer={"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"})
_NORMS_AFTER = Variant(
    layer={"attention_norm": "post_attention_layernorm", "feed_forward_norm": "post_feedforward_layernorm"}
)

OLMO_CORE = Naming(
    trainer="OLMo-core",
    mark="attention.w_q.weight",
    layers="blocks",
    outer={"embeddings": "model.embed_tokens", "lm_head.norm": "model.norm", "lm_head.w_out": "lm_head"},
    layer={
        **{f"attention.w_{x}": f"self_attn.{x}_proj" for x in "qkv"},
        "attention.w_out": "self_attn.o_proj",
        **_QK_NORMS,
        **_mlp("feed_forward"),
    },
    variants={"llama": _NORMS_BEFORE, "qwen3": _NORMS_BEFORE, "olmo2": _NORMS_AFTER, "olmo3": _NORMS_AFTER},
)
_TORCHTUNE = Naming(
    trainer="torchtune",
    mark="sa_norm.scale",
    layers="layers",
    outer={"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"},
    layer={
        **{f"attn.{x}_proj": f"self_attn.{x}_proj" for x in "qkv"},
        "attn.output_proj": "self_attn.o_proj",
        **_mlp("mlp"),
        "sa_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
    },
    variants={"llama": _PAIRED, "mistral": _PAIRED, "qwen2": Variant()},
)
_TORCHTITAN = Naming(
    trainer="torchtitan",
    mark="tok_embeddings.weight",
    layers="layers",
    outer={"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head", "lm_head": "lm_head"},
    layer={
        **{f"attention.{inside}w{x}": f"self_attn.{x}_proj" for x in "qkv" for inside in ("", "qkv_linear.")},
        "attention.wo": "self_attn.o_proj",
        **_QK_NORMS,
        **_mlp("feed_forward"),
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    },
    variants={"llama": _PAIRED, "mistral": _PAIRED, "qwen3": Variant()},
)
NAMINGS = (OLMO_CORE, _TORCHTUNE, _TORCHTITAN)
"""The first whose mark is there counts. torchtune has torchtitan's mark too."""


def naming_of(names: Collection[str], origin: Origin, where: Location) -> Naming | None:
    """None if the names are to be taken for transformers' own."""
    naming = next((naming for naming in NAMINGS if naming.marks(names)), None)
    model_type = str(origin.config.get("model_type"))
    if naming is None or model_type in naming.variants:
        return naming
    if not origin.headers or naming.marks(origin.headers):  # a model with code of its own may have any names
        return None
    cause = f"it has {naming.trainer}'s names, and we do not know how they map to those of a {model_type}"
    raise Refusal(where, cause, f"{RIGHT_ORIGIN} The model types that work are {', '.join(naming.variants)}.")


def find(naming: Naming, state: State, config: Mapping[str, Any], prefix: str | None, where: Location) -> Found:
    variant = naming.variants[config["model_type"]]
    match = prefixes.match(state.weights, _endings(state.weights, naming, variant), prefix, where)
    found = Found.under(match, state, where)
    return replace(found, state=found.state.rearranged(lambda tensors: _to_hf(tensors, naming, config, where)))


def _endings(names: Iterable[str], naming: Naming, variant: Variant) -> set[str]:
    """The endings of these names that the table knows, by which to find the model's prefix."""
    endings = {name.split(".", start)[-1] for name in names for start in range(name.count("."))}
    return {ending for ending in endings if naming.hf_name(ending, variant)}


def _to_hf(tensors: Tensors, naming: Naming, config: Mapping[str, Any], where: Location) -> Tensors:
    """Names that have no rule stay, for the check against the origin to refuse."""
    variant, queries = naming.variants[config["model_type"]], config.get("num_attention_heads")
    heads = {"q_proj": queries, "k_proj": config.get("num_key_value_heads") or queries}
    renamed = {}
    for name, tensor in tensors.items():
        new_name = naming.hf_name(name, variant)
        module = new_name.split(".")[-2] if new_name else ""
        if variant.pairs_rotary_rows and module in heads:
            tensor = _evens_then_odds(tensor, heads[module], f"{where}: {name}")
        renamed[new_name or name] = tensor
    return renamed


def _evens_then_odds(tensor: Lazy, heads: object, where: str) -> Lazy:
    if not isinstance(heads, int) or heads < 1 or not tensor.ndim or tensor.shape[0] % (2 * heads):
        cause = f"{tensor} is not the origin's {heads} heads of an even size"
        raise Refusal(where, cause, "Name the origin that this model was trained from.")
    return tensor.take(np.arange(tensor.shape[0]).reshape(heads, -1, 2).transpose(0, 2, 1).ravel())
