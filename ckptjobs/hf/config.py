"""An output's `config.json`: the origin's, edited as JSON and only in the keys that the job made false."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.models.model import MOST_LAYERS
from ckptjobs.storage.location import Location
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy

_DTYPE_KEYS = ("dtype", "torch_dtype")
_MTP_KEYS = {"num_nextn_predict_layers": 0, "mtp_num_hidden_layers": 0, "num_mtp_modules": 0, "use_mtp": False}
_COUNTS = re.compile(r"(\w*_)?(layers?|depth|blocks|experts)")


def sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config, and those of its towers."""
    todo = [config]
    while todo:
        section = todo.pop()
        yield section
        todo += [v for k, v in section.items() if isinstance(v, dict) and k != "quantization_config"]


def require_within_limits(config: dict[str, Any], path: Location) -> None:
    """transformers would build each layer and each expert, with no end in sight."""
    for section in sections(config):
        for key, count in section.items():
            if type(count) is int and count > MOST_LAYERS and _COUNTS.fullmatch(key) and not key.startswith("max_"):
                raise Refusal(path, f"its {key} is {count:,}, and the limit is {MOST_LAYERS:,}", "Correct that number.")


def text_section(config: dict[str, Any]) -> dict[str, Any]:
    section = config.get("text_config")
    return section if isinstance(section, dict) else config


def stated_dtype(config: dict[str, Any]) -> DType | None:
    names = (section.get(key) for section in (config, text_section(config)) for key in _DTYPE_KEYS)
    return next((dtypes.BY_NAME[name] for name in map(str, names) if name in dtypes.BY_NAME), None)


def held_dtypes(tensors: Mapping[str, Lazy]) -> list[DType]:
    """The dtypes of the unquantised matrices, commonest first."""
    sizes: Counter[DType] = Counter()
    kinds = Counter((tensor.dtype, tensor.shape) for name, tensor in tensors.items() if "scale" not in name)
    for (dtype, shape), count in kinds.items():
        if len(shape) > 1 and dtype.floating and dtype.size > 1:
            sizes[dtype] += count * prod(shape) * dtype.size
    return [dtype for dtype, _ in sizes.most_common()]


def set_dtype(config: dict[str, Any], held: list[DType]) -> None:
    """`from_pretrained` casts to the config's dtype, so a stale one loads float32 weights as bfloat16."""
    for section in sections(config):
        true = {dtype.name for dtype in (held[:1] if section is config else held)}
        for key in _DTYPE_KEYS:
            if held and isinstance(section.get(key), str) and section[key] not in true:
                section[key] = held[0].name


def set_vocab_size(config: dict[str, Any], size: int) -> None:
    text_section(config)["vocab_size"] = size
    if "vocab_size" in config:
        config["vocab_size"] = size


def set_token_ids(config: dict[str, Any], ids: Mapping[str, Any]) -> None:
    """A multimodal config may have an id at the top, in its text part, or in both."""
    text = text_section(config)
    for key, value in ids.items():
        for section in (config, text):
            if key in section or (key not in config and key not in text) or key.startswith(("bos", "eos", "pad")):
                section[key] = value


def remove_quantization(config: dict[str, Any]) -> None:
    for section in list(sections(config)):
        for key in ("quantization_config", "compression_config"):  # vLLM reads either
            if section.get(key):
                del section[key]


def is_mtp(name: str, config: dict[str, Any]) -> bool:
    """Whether a tensor is of a multi-token-prediction layer. Some models number those on from their last layer."""
    layers = text_section(config).get("num_hidden_layers")
    number = re.match(r"(?:model\.)?(?:language_model\.)?(?:model\.)?layers\.([0-9]{1,9})\.", name)
    return bool(re.search(r"(^|\.)mtp", name) or (number and isinstance(layers, int) and int(number[1]) >= layers))


def has_mtp(config: dict[str, Any]) -> bool:
    return any(section.get(key) for section in sections(config) for key in _MTP_KEYS)


def remove_mtp(config: dict[str, Any], kept: Iterable[str]) -> None:
    """Say that there are no multi-token-prediction layers, unless one of them is kept."""
    stated = [(section, key) for section in sections(config) for key in _MTP_KEYS if section.get(key)]
    if stated and not any(is_mtp(name, config) for name in kept):
        for section, key in stated:
            section[key] = _MTP_KEYS[key]
