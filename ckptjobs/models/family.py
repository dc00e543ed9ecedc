"""A model family is a table of rules. This module runs such a table, in either direction."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any

from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.models.config import Config
from ckptjobs.models.rules import Misfit, Same

_WRONG_MODEL = "Name the Hugging Face model that was trained."


@dataclass(frozen=True)
class Block:
    """Rules under a prefix on each side, in which `#` is a layer's number.

    Where several rules name one tensor, the first holds, unless the origin on disk has another one's names.
    """

    megatron: str
    hf: str
    rules: Sequence[Same]
    after_layers: bool = False
    """Hugging Face goes on counting from the model's last layer."""

    @cached_property
    def spelt_out(self) -> list[Same]:
        return [
            replace(rule, megatron=rule.megatron.replace("*", kind), hf=rule.hf.replace("*", kind))
            for rule in self.rules
            for kind in (("weight", "bias") if "*" in rule.megatron else ("",))
        ]

    def prefixes(self, number: int, config: Config) -> tuple[str, str]:
        theirs = number + config.layers * self.after_layers
        return self.megatron.replace("#", str(number)), self.hf.replace("#", str(theirs))


@dataclass(frozen=True)
class Family:
    name: str
    layer: Sequence[Same]
    root: str = "model."
    """What stands before `embed_tokens`, `layers` and `norm` in Hugging Face's names."""
    mtp: Sequence[Block] = ()
    """Each multi-token-prediction layer."""
    mtp_copies: Mapping[str, str] = field(default_factory=dict)
    """Names in the first MTP block under which some origins repeat a tensor of the main model."""
    towers: Mapping[str, str] = field(default_factory=dict)
    """Megatron's prefix -> Hugging Face's, for modules that the trainer runs as they are."""
    args: Mapping[str, Any] = field(default_factory=dict)
    """Megatron's arguments that the family fixes, whatever the config says."""
    tower_args: Mapping[str, Any] = field(default_factory=dict)
    """Those that change when the towers are trained too."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where the config is silent."""

    @cached_property
    def ends(self) -> Block:
        rules = (
            Same("embedding.word_embeddings.weight", f"{self.root}embed_tokens.weight"),
            Same("decoder.final_layernorm.weight", f"{self.root}norm.weight"),
            Same("output_layer.weight", "lm_head.weight"),
        )
        return Block("", "", rules)

    @cached_property
    def layers(self) -> Block:
        return Block("decoder.layers.#.", f"{self.root}layers.#.", self.layer)

    def has(self, megatron_name: str) -> bool:
        return any(rule.megatron == megatron_name for rule in self.layers.spelt_out)

    def _places(self, config: Config, left: Mapping[str, Lazy]) -> Iterator[tuple[Block, str, str]]:
        """Each block with its two prefixes. MTP layers go on for as long as they use up some of `left`."""
        yield self.ends, "", ""
        for number in range(config.layers):
            yield self.layers, *self.layers.prefixes(number, config)
        for number in count():
            before = len(left)
            for block in self.mtp:
                yield block, *block.prefixes(number, config)
            if len(left) == before:
                return

    def copies(self, config: Config, layers: int) -> dict[str, str]:
        """Hugging Face's names for the repeated tensors of so many MTP layers -> the tensor that each repeats."""
        prefixes = [block.prefixes(number, config)[1] for block in self.mtp[:1] for number in range(layers)]
        return {prefix + name: source for prefix in prefixes for name, source in self.mtp_copies.items()}

    def to_hf(
        self, tensors: Mapping[str, Lazy], config: Config, where: str, on_disk: Container[str] = ()
    ) -> tuple[dict[str, Lazy], dict[str, Lazy]]:
        """The tensors under Hugging Face's names, and those that no rule takes."""
        left, made = dict(tensors), dict[str, Lazy]()
        for block, ours, theirs in self._places(config, left):
            rules = [rule for rule in block.spelt_out if ours + rule.megatron in left]
            for rule in sorted(rules, key=lambda rule: theirs + rule.hf_names(config)[0] not in on_disk):
                name, targets = ours + rule.megatron, [theirs + name for name in rule.hf_names(config)]
                if name in left and targets[0] not in made:
                    try:
                        made.update(zip(targets, rule.to_hf(left[name], config), strict=True))
                    except Misfit as need:
                        cause = f"{name} is {left[name]}, but {config.where} calls for {need}"
                        raise Refusal(where, cause, _WRONG_MODEL) from None
                    del left[name]
        for ours, theirs in self.towers.items():
            made |= _moved(left, ours, theirs)
        return made, left

    def to_megatron(
        self, tensors: Mapping[str, Lazy], config: Config, where: str
    ) -> tuple[dict[str, Lazy], dict[str, Lazy]]:
        """The tensors under Megatron's canonical names, and those that no rule takes."""
        left, made = dict(tensors), dict[str, Lazy]()
        for block, ours, theirs in self._places(config, left):
            for rule in block.spelt_out:
                name, sources = ours + rule.megatron, [theirs + name for name in rule.hf_names(config)]
                if name in made or (rule.beside and theirs + rule.beside not in tensors):
                    continue
                if missing := [source for source in sources if source not in left]:
                    if len(missing) == len(sources):
                        continue
                    raise Refusal(where, f"it lacks {some(missing)}", "Download or save the model again.")
                parts = [left.pop(source) for source in sources]
                try:
                    made[name] = rule.to_megatron(parts, config)
                except Misfit as need:
                    found = some((f"{source} is {part}" for source, part in zip(sources, parts, strict=True)), 3)
                    raise config.refuse(f"it calls for {need}, but {found}") from None
        for ours, theirs in self.towers.items():
            made |= _moved(left, theirs, ours)
        return made, left


def _moved(tensors: dict[str, Lazy], old: str, new: str) -> dict[str, Lazy]:
    return {new + name.removeprefix(old): tensors.pop(name) for name in list(tensors) if name.startswith(old)}
