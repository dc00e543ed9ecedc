"""A Hugging Face config, read with checks, across the ways in which versions and families spell one thing."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal

_MOST_LAYERS = 10_000
_MOST_HEADS = _LARGEST_HEAD = 4096


class Config:
    def __init__(self, config: Mapping[str, Any], defaults: Mapping[str, Any], where: str) -> None:
        """`defaults` are what transformers assumes for this family where a key is absent."""
        self.where = where
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        ropes = (text.get(key) for key in ("rope_scaling", "rope_parameters"))
        self.rope: Mapping[str, Any] = next((rope for rope in ropes if isinstance(rope, dict)), {})
        outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        inner = {key: self.rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in self.rope}
        self._values = {**defaults, **text, **outer, **inner}

    def refuse(self, cause: str) -> Refusal:
        return Refusal(self.where, cause, "Mend the config, or name the model that was trained.")

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def count(self, *keys: str, default: int | None = None, most: int = 1 << 31) -> int:
        """The first of these keys that is set. It must be positive, unless the default is 0."""
        key = next((key for key in keys if self.get(key) is not None), None)
        if key is None and default is not None:
            return default
        value = self.get(key or keys[0])
        if type(value) is not int or not (default != 0) <= value <= most:
            raise self.refuse(f"{key or keys[0]} is {value!s:.50}, not a count of up to {most}")
        return value

    def number(self, key: str, default: float) -> float:
        value = default if self.get(key) is None else self.get(key)
        if type(value) not in (int, float) or not 0 <= value < 1e30:
            raise self.refuse(f"{key} is {value!s:.50}, not a positive number")
        return float(value)

    def per_layer(self, key: str) -> list[Any] | None:
        value = self.get(key)
        if value is not None and not (isinstance(value, list) and len(value) >= self.layers):
            raise self.refuse(f"{key} is not a list for {self.layers} layers")
        return None if value is None else value[: self.layers]

    @cached_property
    def layers(self) -> int:
        return self.count("num_hidden_layers", most=_MOST_LAYERS)

    @cached_property
    def hidden(self) -> int:
        return self.count("hidden_size")

    @cached_property
    def vocabulary(self) -> int:
        return self.count("vocab_size")

    @cached_property
    def heads(self) -> int:
        return self.count("num_attention_heads", most=_MOST_HEADS)

    @cached_property
    def groups(self) -> int:
        groups = self.count("num_key_value_heads", default=self.heads)
        if self.heads % groups:
            raise self.refuse(f"{self.heads} attention heads do not fall into {groups} key-value heads")
        return groups

    @cached_property
    def head(self) -> int:
        return self.count("head_dim", default=max(1, self.hidden // self.heads), most=_LARGEST_HEAD)

    @cached_property
    def experts(self) -> int:
        most = limits.TENSORS // (3 * self.layers)
        return self.count("num_experts", "num_local_experts", "n_routed_experts", default=0, most=most)

    @cached_property
    def sparse_layers(self) -> list[bool]:
        """Whether each layer is a mixture of experts."""
        if kinds := self.per_layer("mlp_layer_types"):
            return [kind == "sparse" for kind in kinds]
        first, step = self.count("first_k_dense_replace", default=0), self.count("decoder_sparse_step", default=1)
        dense = self.get("mlp_only_layers") if isinstance(self.get("mlp_only_layers"), list) else []
        return [self.experts > 0 and n >= first and not (n + 1) % step and n not in dense for n in range(self.layers)]

    @cached_property
    def linear_layers(self) -> list[bool]:
        """Whether each layer has linear attention."""
        if kinds := self.per_layer("layer_types"):
            return [kind == "linear_attention" for kind in kinds]
        every = self.count("full_attention_interval", default=1)
        return [(n + 1) % every != 0 for n in range(self.layers)]
