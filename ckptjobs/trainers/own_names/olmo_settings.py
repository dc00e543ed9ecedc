"""The settings in OLMo-core's `config.json` that change what a model computes and leave no trace in its weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ckptjobs import storage
from ckptjobs.models.config import Config
from ckptjobs.models.functions import equal
from ckptjobs.models.model import MOST_LAYERS
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import read_json
from ckptjobs.trainers.agreement import section

Settings = dict[str, Any]
"""Those of one layer, under transformers' names where it has any. What is absent is off."""

_CONFIG = "config.json"
_NORMS_COME_AFTER = ("olmo2", "olmo3")
_THETAS = {"olmo3": 500_000}
_EPSILONS = {"olmo2": 1e-5, "olmo3": 1e-5}
_WINDOW = 4096
_SCALING_KEYS = ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "truncate")
_UNSCALED = (None, 1, False)


def differences(surroundings: Sequence[Location], origin: Mapping[str, Any]) -> list[str]:
    path = next(filter(storage.is_file, (folder / _CONFIG for folder in surroundings)), None)
    model = section(read_json(path), "model") if path else {}
    layers = model.get("n_layers", origin.get("num_hidden_layers"))
    if not section(model, "block") or type(layers) is not int or layers > MOST_LAYERS:
        return []
    found: dict[str, str] = {}
    for layer in range(layers):
        try:
            ours, theirs = _of_run(model, layer, layers), _of_origin(origin, layer)
        except (TypeError, ValueError, LookupError, ArithmeticError):
            return [f"the settings of layer {layer} are not as OLMo-core and transformers write them"]
        for what in ours | theirs:
            one, other = ours.get(what), theirs.get(what)
            if one != other and not equal(one, other):
                where = f", in layer {layer}" if layer else ""
                found.setdefault(what, f"{what} is {_shown(one)} in the run and {_shown(other)} there{where}")
    return list(found.values())


def _shown(value: object) -> str:
    return "off" if value is None else f"{value!s:.80}"


def _block(model: Mapping[str, Any], layer: int) -> Mapping[str, Any]:
    pattern = model.get("block_pattern")
    usual = section(model, "block", pattern[layer % len(pattern)]) if pattern else section(model, "block")
    return section(model, "block_overrides", str(layer)) or usual


def _of_run(model: Mapping[str, Any], layer: int, layers: int) -> Settings:
    block = _block(model, layer)
    attention = section(block, "sequence_mixer") or section(block, "attention")
    window = _runs_window(section(attention, "sliding_window"), layer, layers)
    rope = section(attention, "rope")
    norms = [section(block, "layer_norm"), section(attention, "qk_norm"), section(model, "lm_head", "layer_norm")]
    kinds = {"rms" if "rms" in norm.get("name", "") else norm.get("name", "default") for norm in norms if norm}
    factors = {key: block.get(key) for key in ("attention_residual_alpha", "feed_forward_residual_alpha")}
    factors |= {"embed_scale": model.get("embed_scale")}
    return {
        "the kind of block": block.get("name", "default"),
        "the kind of norm": sorted(kinds),
        "rms_norm_eps": sorted({norm.get("eps") or 1e-5 for norm in norms if norm}),
        "num_attention_heads": attention.get("n_heads", 16),
        "hidden_act": section(block, "feed_forward").get("activation", "silu"),
        "sliding_window": window,
        "clip_qkv": attention.get("clip_qkv"),
        "scalable_softmax": attention.get("scalable_softmax") or None,
        **{key: factor for key, factor in factors.items() if factor not in _UNSCALED},
        **(_runs_rotary(rope) if rope and (window or not rope.get("no_global_rope")) else {}),
    }


def _runs_window(windows: Mapping[str, Any], layer: int, layers: int) -> int | None:
    skips_first = windows.get("force_full_attention_on_first_layer", True)
    skips_last = windows.get("force_full_attention_on_last_layer", True)
    if not windows or (skips_first and layer == 0) or (skips_last and layer == layers - 1):
        return None
    pattern = windows["pattern"]
    size: int = pattern[(layer - 1 if skips_first else layer) % len(pattern)]
    return size if size > 0 else None


def _runs_rotary(rope: Mapping[str, Any]) -> Settings:
    """Each kind of scaling is known by a key that only its class has."""
    scaling, name = section(rope, "scaling"), rope.get("name", "default")
    found = {
        "the kind of rotary embedding": "default" if name == "fused" else name,
        "rope_theta": scaling.get("new_theta", rope.get("theta", 500_000)),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1),
        "rope_type": "linear" if "factor" in scaling else "default",
        "factor": scaling.get("factor"),
        "original_max_position_embeddings": scaling.get("old_context_len"),
        "attention_factor": scaling.get("attention_rescale_factor", 1),
    }
    if "beta_fast" in scaling:
        found |= {"rope_type": "yarn", "attention_factor": _yarn_scale(scaling["factor"]), "truncate": True}
        found |= {"beta_fast": scaling["beta_fast"], "beta_slow": scaling["beta_slow"]}
    elif "low_freq_proportion" in scaling:
        found |= {"rope_type": "llama3", "low_freq_factor": 1 / (1 - scaling["low_freq_proportion"])}
        found |= {"high_freq_factor": 1 / scaling["high_freq_proportion"]}
    return found


def _yarn_scale(factor: float, mscale: float = 1) -> float:
    return 0.1 * mscale * math.log(factor) + 1


def _of_origin(origin: Mapping[str, Any], layer: int) -> Settings:
    kind, is_sliding = origin["model_type"], _is_sliding(origin, layer)
    return {
        "the kind of block": "reordered_norm" if kind in _NORMS_COME_AFTER else "default",
        "the kind of norm": ["rms"],
        "rms_norm_eps": [origin.get("rms_norm_eps", _EPSILONS.get(kind, 1e-6))],
        "num_attention_heads": origin.get("num_attention_heads", 32),
        "hidden_act": origin.get("hidden_act", "silu"),
        "sliding_window": origin.get("sliding_window", _WINDOW) if is_sliding else None,
        **_origins_rotary(origin, is_sliding),
    }


def _is_sliding(origin: Mapping[str, Any], layer: int) -> bool:
    kind, kinds = origin["model_type"], origin.get("layer_types")
    if kind != "olmo3" and not (kind == "qwen3" and origin.get("use_sliding_window")):
        return False
    if kinds:
        return bool(kinds[layer] == "sliding_attention")
    return bool((layer + 1) % 4 != 0 if kind == "olmo3" else layer >= origin.get("max_window_layers", 28))


def _origins_rotary(origin: Mapping[str, Any], is_sliding: bool) -> Settings:
    """OLMo 3 has settings for each kind of layer. Where it has one set, only layers without a window are scaled."""
    kind, shared = origin["model_type"], Config(origin, "")["rope_parameters"]
    if kind == "olmo3" and is_sliding:
        shared = {key: shared[key] for key in ("rope_theta", "sliding_attention") if key in shared}
    rope = {**shared, **section(shared, "sliding_attention" if is_sliding else "full_attention")}
    found = {
        "the kind of rotary embedding": "default",
        "rope_theta": rope.get("rope_theta", _THETAS.get(kind, 10_000)),
        "partial_rotary_factor": 1,
        "rope_type": rope.get("rope_type", "default"),
        "attention_factor": 1,
    }
    if found["rope_type"] != "default":
        found |= {key: rope.get(key) for key in _SCALING_KEYS}
    if found["rope_type"] == "yarn":
        scale = _yarn_scale(rope["factor"])
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            scale = _yarn_scale(rope["factor"], rope["mscale"]) / _yarn_scale(rope["factor"], rope["mscale_all_dim"])
        found |= {"attention_factor": rope.get("attention_factor") or scale, "truncate": rope.get("truncate", True)}
        found |= {"beta_fast": rope.get("beta_fast") or 32, "beta_slow": rope.get("beta_slow") or 1}
    return found
