"""What transformers 4 needs in a config besides version 5's keys. It passes over those, and takes its defaults."""

from collections.abc import Mapping
from typing import Any

from ckptjobs.trainers.huggingface.config import sections

_AT_THE_TOP = ("rope_theta", "partial_rotary_factor")


def _rotary(parameters: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: parameters[key] for key in _AT_THE_TOP if key in parameters}
    scaling = {key: value for key, value in parameters.items() if key not in _AT_THE_TOP}
    kind = scaling.pop("rope_type", "default")
    is_plain = kind == "default" and not scaling  # said outright, as GPT-OSS's class would assume YaRN
    keys["rope_scaling"] = None if is_plain else scaling | {"rope_type": kind, "type": kind}
    if kind == "yarn" and "original_max_position_embeddings" in scaling:  # 4.51 takes their ratio for the factor
        keys["max_position_embeddings"] = round(scaling["factor"] * scaling["original_max_position_embeddings"])
    return keys


def _gemma3(config: Mapping[str, Any]) -> dict[str, Any]:
    """It has a rotary base for each kind of layer, and before 4.53 a period in place of `layer_types`."""
    by_kind = config.get("rope_parameters", {})
    keys = _rotary(by_kind.get("full_attention", {}))
    if "rope_theta" in by_kind.get("sliding_attention", {}):
        keys["rope_local_base_freq"] = by_kind["sliding_attention"]["rope_theta"]
    if "layer_types" in config:
        keys["sliding_window_pattern"] = [*config["layer_types"], "full_attention"].index("full_attention") + 1
    return keys


def in_version_4(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to add to a config that we worked out. Version 5 computes the same with them."""
    keys = {"torch_dtype": config["dtype"]}
    if config["model_type"] == "gemma3_text":
        return keys | _gemma3(config)
    parameters = config.get("rope_parameters") or {}
    return keys | _rotary(parameters) if "rope_theta" in parameters else keys


def needs_version_5(config: dict[str, Any]) -> bool:
    """Whether it has rotary settings where version 4 does not look."""
    return any(section.get("rope_parameters") and "rope_theta" not in section for section in sections(config))
