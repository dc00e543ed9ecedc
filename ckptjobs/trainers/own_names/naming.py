"""`Naming`: one trainer's file of names. docs/adding-a-trainer.md describes its keys."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ckptjobs import storage

_PARAMETERS = {"weight": "weight", "scale": "weight", "bias": "bias"}


class Rule(NamedTuple):
    layout: str
    """How the trainer's tensor holds transformers' tensors: a key of `layouts.LAYOUTS`."""
    names: Sequence[str]

    def within(self, before: str, after: str) -> "Rule":
        return Rule(self.layout, [before + name + after for name in self.names])


Rules = Mapping[str, str | Mapping[str, Sequence[str]]]
"""The trainer's name for a module or a tensor -> transformers' name, or a layout with transformers' names."""


@dataclass(frozen=True)
class Variant:
    """What sets one model type apart."""

    pairs_rotary_rows: bool = False
    """Neighbouring rows of a head rotate together. In transformers, row i rotates with row i + half."""
    layer: Rules = field(default_factory=dict)
    must_be_zero: Sequence[str] = ()
    """Tensors of a layer that transformers' model does not have, and that change nothing while they are zero."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """What the origin's config must say, if it has these keys."""
    mtp_layers: str | None = None
    """The list of multi-token-prediction layers, which Hugging Face numbers after the others."""
    mtp_copies: Mapping[str, str] = field(default_factory=dict)
    """Names under which an origin may repeat a tensor in each of those -> the original."""


@dataclass(frozen=True)
class Naming:
    trainer: str
    mark: str
    """How the name of a tensor ends that each of its models has."""
    layers: str
    outside: Rules
    layer: Rules
    model_types: Mapping[str, Variant]

    def marks(self, names: Iterable[str]) -> bool:
        return any(f".{name}".endswith(f".{self.mark}") for name in names)

    def in_layer(self, name: str, config: Mapping[str, Any]) -> tuple[int, str] | None:
        """Hugging Face's number for the tensor's layer, and the tensor's name within it."""
        mtp_layers = self.model_types[config["model_type"]].mtp_layers
        match = re.fullmatch(r"(.+?)\.([0-9]{1,9})\.(.+)", name)
        if match and match[1] == self.layers:
            return int(match[2]), match[3]
        if match and match[1] == mtp_layers and type(config.get("num_hidden_layers")) is int:
            return config["num_hidden_layers"] + int(match[2]), match[3]
        return None

    def rule(self, name: str, config: Mapping[str, Any]) -> Rule | None:
        """With transformers' whole names. None for a name that we do not know."""
        place = self.in_layer(name, config)
        if place is None:
            return _looked_up(name, self.outside)
        layer, inner = place
        rule = _looked_up(inner, self.model_types[config["model_type"]].layer) or _looked_up(inner, self.layer)
        return rule and rule.within(f"model.layers.{layer}.", "")


def _looked_up(name: str, rules: Rules) -> Rule | None:
    """A tensor's own rule, or else its module's."""
    if name in rules:
        return _rule(rules[name])
    module, _, parameter = name.rpartition(".")
    if module in rules and parameter in _PARAMETERS:
        return _rule(rules[module]).within("", f".{_PARAMETERS[parameter]}")
    return None


def _rule(entry: str | Mapping[str, Sequence[str]]) -> Rule:
    if isinstance(entry, str):
        return Rule("same", [entry])
    [(layout, names)] = entry.items()
    return Rule(layout, names)


@functools.cache
def shipped(name: str) -> Naming:
    data = yaml.safe_load(storage.read_bytes(Path(__file__).with_name(f"{name}.yaml")))
    variants = {model_type: Variant(**entries) for model_type, entries in data["model_types"].items()}
    return Naming(**data | {"model_types": variants})
