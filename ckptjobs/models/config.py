"""A Hugging Face config as one set of keys, whichever version of transformers wrote it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptjobs.core.errors import Refusal

_ROTARY = "rope_parameters"


class Config:
    def __init__(self, config: Mapping[str, Any], where: str, sections: Sequence[str] = ()) -> None:
        """`sections` lead to the language model's keys, as `["thinker_config", "text_config"]` does."""
        self.where = where
        self._values = dict(config)
        for section in sections:
            inner = self._values.get(section)
            if isinstance(inner, dict):
                self._values |= inner
        if "tie_word_embeddings" in config:
            self._values["tie_word_embeddings"] = config["tie_word_embeddings"]
        self._values[_ROTARY] = _rotary(self._values)

    def __getitem__(self, key: str) -> Any:
        """A dot leads into a section, as in `vision_config.depth`."""
        value: Any = self._values
        for step in key.split("."):
            if not isinstance(value, dict):
                raise KeyError(key)
            value = value[step]
        return value

    def __contains__(self, key: str) -> bool:
        try:
            self[key]
        except KeyError:
            return False
        return True

    def names(self) -> list[str]:
        """The keys at the top, and those of each section there."""
        sections = {name: value for name, value in self._values.items() if isinstance(value, dict)}
        return [*self._values, *(f"{name}.{key}" for name, section in sections.items() for key in section)]

    def refuse(self, cause: str) -> Refusal:
        return Refusal(self.where, cause, "Fix the config, or name the model that was trained.")


def _rotary(values: Mapping[str, Any]) -> dict[str, Any]:
    """Before transformers 5, these lay at the top and under `rope_scaling`."""
    rotary = {key: values[key] for key in ("rope_theta", "partial_rotary_factor") if key in values}
    for key in (_ROTARY, "rope_scaling"):
        if isinstance(values.get(key), dict):
            rotary |= values[key]
    if "type" in rotary:
        rotary["rope_type"] = rotary.get("rope_type") or rotary["type"]
    return {key: value for key, value in rotary.items() if value is not None}
