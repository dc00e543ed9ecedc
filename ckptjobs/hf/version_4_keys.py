"""What transformers 4 needs in a config besides version 5's keys. It ignores those, and takes its defaults."""

from collections.abc import Mapping
from typing import Any

from ckptjobs.hf.config import sections

_AT_THE_TOP = ("rope_theta", "partial_rotary_factor")


def _rotary(parameters: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: parameters[key] for key in _AT_THE_TOP if key in parameters}
    scaling = {key: value for key, value in parameters.items() if key not in _AT_THE_TOP}
    kind = scaling.pop("rope_type", None) or scaling.pop("type", "default")
    is_plain = kind == "default" and not scaling  # said outright, as GPT-OSS's class would assume YaRN
    keys["rope_scaling"] = None if is_plain else scaling | {"rope_type": kind, "type": kind}
    return keys


def _rotary_keys(section: Mapping[str, Any]) -> dict[str, Any]:
    """Some models have a base for each kind of layer, and some have names of their own."""
    parameters, model_type = section.get("rope_parameters"), str(section.get("model_type"))
    if not isinstance(parameters, dict):
        return {}
    full, sliding = (parameters.get(kind) or {} for kind in ("full_attention", "sliding_attention"))
    keys = _rotary(full or parameters)
    if "rope_theta" not in keys:
        return {}
    if model_type.startswith("modernbert"):
        return {"global_rope_theta": keys["rope_theta"], "local_rope_theta": sliding.get("rope_theta")}
    if model_type.startswith("gpt_neox"):
        keys |= {"rotary_emb_base": keys["rope_theta"], "rotary_pct": keys.get("partial_rotary_factor", 1.0)}
    if model_type.startswith(("gemma3", "t5gemma2")) and "rope_theta" in sliding:
        keys["rope_local_base_freq"] = sliding["rope_theta"]
    elif full and model_type != "olmo3":  # version 4 has no such model
        return {}
    return keys


def add_rotary_keys(config: dict[str, Any]) -> None:
    """Version 5 computes the same with them. It prefers `rope_scaling` to `rope_parameters`, so such a key stays."""
    for section in list(sections(config)):
        for key, value in _rotary_keys(section).items():
            if key not in section or not section.get("rope_scaling"):
                section[key] = value


def in_version_4(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to add to a config that we worked out."""
    keys = {"torch_dtype": config["dtype"], **_rotary_keys(config)}
    scaling = keys.get("rope_scaling") or {}
    if scaling.get("type") == "yarn" and "original_max_position_embeddings" in scaling:  # 4.51 takes their ratio
        keys["max_position_embeddings"] = round(scaling["factor"] * scaling["original_max_position_embeddings"])
    if config["model_type"] == "gemma3_text" and "layer_types" in config:  # before 4.53 it has only a period
        keys["sliding_window_pattern"] = [*config["layer_types"], "full_attention"].index("full_attention") + 1
    return keys
