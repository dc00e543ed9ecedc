"""A family: all that is known of one kind of model, as its file states it. Nothing here depends on a config."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ckptjobs.models.formulas import Formula, Names, is_constant

EXPERT = "<expert>"
"""In a Hugging Face name, an expert's number."""
SHARD = "<shard>"
"""In a Hugging Face name, the number of a run of rows."""

CutKind = Literal["whole", "rows", "columns", "gated_rows", "rows_if_local"]
"""How tensor parallelism cuts a tensor.

- `gated_rows`: a rank has its gate rows and then its up rows, or plain rows in an MLP without a gate.
- `rows_if_local`: rows in Megatron's local layers, and whole in Transformer Engine's.
"""

Holdings = Mapping[str, tuple[str, ...]]
"""Each tensor's name -> the parts that it holds, as in `{"q_proj.weight": ("q", "gate"), "k_proj.weight": ("k",)}`."""

WHOLE_TENSOR = "all"
"""The one part of a tensor that has no others."""


@dataclass(frozen=True)
class Template:
    """A name with formulas in angle brackets, as in `model.layers.<layers + depth>.`."""

    pieces: tuple[str | Formula, ...] = ()

    @classmethod
    def parse(cls, text: str, where: str) -> "Template":
        pieces: list[str | Formula] = []
        for piece in re.split(r"(<[^<>]*>)", text):
            is_formula = piece.startswith("<") and piece != EXPERT
            pieces.append(Formula(piece[1:-1], where) if is_formula else piece)
        return cls(tuple(pieces))

    def __call__(self, names: Names) -> str:
        return "".join(piece if isinstance(piece, str) else f"{piece(names)!s:.100}" for piece in self.pieces)


@dataclass(frozen=True)
class Form:
    """One way in which Hugging Face stores a rule's parts."""

    tensors: Holdings
    groups: Formula | None = None
    """In each tensor the parts take turns so many times."""
    transposed: bool = False
    unsqueezed: bool = False
    """There is a first axis of size 1."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """Parts that are not here, and that Megatron never reads -> the part that fills them, or `zeros`."""
    shards: Formula | None = None
    """The rows are in so many tensors, all but the last of one length."""


@dataclass(frozen=True)
class Rule:
    """A Megatron tensor: its shape, its cut, and what Hugging Face makes of it."""

    tensors: Holdings
    """Mostly one. torch_dist saves each part of Mamba's `in_proj` under its own name."""
    forms: Sequence[Form]
    """The first holds, unless the origin has another."""
    shape: Sequence[Formula | None]
    """None stands for the axis along which the parts lie."""
    parts: Mapping[str, Formula]
    cut: CutKind = "whole"
    conditions: Sequence[Formula] = ()
    groups: Formula | None = None
    """In Megatron the parts take turns so many times, as Q, K and V do for each key-value head."""
    fused: str | None = None
    """The one tensor in which a rank keeps its rows of all `tensors`."""
    separate: Formula | None = None
    """When a norm stays a module of its own, though Transformer Engine could keep it in the next linear layer."""
    minus_one: bool = False
    """Megatron stores Hugging Face's values minus 1. No other rule computes."""


@dataclass(frozen=True)
class Module:
    """Rules that share a prefix on each side, and a condition."""

    rules: Sequence[Rule]
    place: str
    megatron: Template
    hf: Template
    when: Formula | None
    experts: Formula | None
    """Each tensor is stacked for so many experts."""


@dataclass(frozen=True)
class Place:
    """Where modules stand: once in the model, or once in each `layer` up to `count`."""

    holds: str
    """The modules that name this place."""
    megatron: Template
    hf: Template
    count: Formula | None
    when: Formula | None
    mtp: bool
    """It comes again for each `depth` of multi-token prediction."""
    values: Mapping[str, Formula]
    """These replace the family's here."""
    copies: Mapping[str, Template]
    """Names under which Hugging Face repeats a tensor, as `shared_head.head.weight` -> Megatron's for the original."""


@dataclass(frozen=True)
class Tower:
    """A module of transformers that the trainer runs as it is, whole on each rank. Only its prefix changes."""

    megatron: str
    hf: Template
    when: Formula | None


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    architecture: str | None
    """transformers' class. Without one, a config cannot be made for a run that has no origin."""
    built_by: str | None
    """Where the model computes what no argument shows: Megatron-Bridge's class or function that builds it."""
    caveat: str | None
    """How the model that Megatron builds differs from transformers', unless `built_by` builds it."""
    version: int
    """Of the file's format."""
    rank: int
    """Of families that fit a checkpoint equally well, the lowest is the plainest."""
    sections: Sequence[str]
    """The way to the language model's keys in the config."""
    defaults: Mapping[str, Formula]
    """What transformers assumes where the config is silent."""
    values: Mapping[str, Formula]
    """Names for other formulas to use."""
    settings: Mapping[str, Formula]
    """Each of Megatron's arguments, from the config's keys."""
    saved_keys: Sequence[str]
    """Keys of the config for which Megatron has no argument. An import saves them, for an export with no origin."""
    server_keys: Mapping[str, Formula]
    """Keys that inference servers read and transformers does not, for a config that is made with no origin."""
    limits: Mapping[Template, Formula]
    """What is wrong with a config -> when that is so."""
    beyond_flags: Mapping[Template, Formula]
    """What Megatron's flags cannot describe -> when the model has it."""
    unlisted: Formula | None
    """When the Hugging Face model has tensors that no rule lists."""
    wrapper: str
    """What stands before the language model's names in a checkpoint with towers."""
    stacked_by_window: bool
    """torch_dist stacks the attention of layers with a window apart from that of the others."""
    places: Sequence[Place]
    modules: Sequence[Module]
    towers: Sequence[Tower]
    data: Mapping[str, Any]
    """The file's content, with all that it extends."""

    @property
    def computes(self) -> bool:
        """Whether any rule changes values. The others only move them, so they suit an optimizer's moments too."""
        return any(rule.minus_one for module in self.modules for rule in module.rules)

    @property
    def is_never_by_flags(self) -> bool:
        """Whether Megatron's command line can build none of its models."""
        return any(is_constant(condition.tree) for condition in self.beyond_flags.values())

    def modules_in(self, place: Place) -> Iterator[Module]:
        return (module for module in self.modules if module.place == place.holds)
