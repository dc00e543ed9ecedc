"""`--lora`: the two things that can be made of a checkpoint that holds a peft adapter."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ckptjobs.core.dtypes import BFLOAT16, FLOAT32
from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.patterns import Patterns
from ckptjobs.core.reader import Reader
from ckptjobs.core.values import cast, gap
from ckptjobs.models import lora
from ckptjobs.trainers.huggingface import adapter_config, precision
from ckptjobs.trainers.huggingface.adapter_config import UNMERGEABLE, Settings
from ckptjobs.trainers.huggingface.config import held_dtypes
from ckptjobs.trainers.huggingface.matching import TEXT_PART, Found
from ckptjobs.trainers.huggingface.origin import Origin, is_derived
from ckptjobs.trainers.state import Tensors


@dataclass(frozen=True)
class LoraChoice:
    mode: Literal["adapter", "merge"] | None = None
    alpha: float | None = None
    config: Path | None = None


class _Update(NamedTuple):
    """A pair of factors, and the weight that they belong to."""

    weight: str
    key: str
    """What peft's patterns are matched against: the module, or with `target_parameters` the parameter."""
    factors: lora.Factors
    experts: int | None
    """How many matrices the weight stacks, if it is a stack."""
    transposed: bool

    @property
    def rank(self) -> int:
        return self.factors.a.shape[0] // (self.experts or 1)


def find(found: Found, origin: Origin, choice: LoraChoice, surroundings: Sequence[Path]) -> "Adapter | None":
    """The adapter in a checkpoint, which is refused unless the user has said what to make of it."""
    where, tensors = surroundings[0], found.state.weights
    native = {*origin.headers, *(() if found.on_disk else origin.require_architecture().in_memory)}
    factors = lora.found_in(name for name in tensors if name not in native)
    if factors and not choice.mode:
        cause = f"it holds unmerged LoRA weights, and the base alone is not the trained model: {some(factors, 2)}"
        raise Refusal(where, cause, "Pass --lora merge or --lora adapter.")
    if not factors and choice != LoraChoice():
        raise Refusal(where, "it holds no LoRA weights", "Leave out the --lora options.")
    if not factors:
        return None
    return Adapter(found, origin, adapter_config.read(surroundings, choice.config, choice.alpha), where)


def _differ(ours: Lazy, theirs: Lazy, name: str, reader: Reader) -> bool:
    """Training may have loaded the origin in another dtype."""
    return gap(ours, cast(theirs, ours.dtype, name), reader).count > 0


class Adapter:
    def __init__(self, found: Found, origin: Origin, settings: Settings, where: Path) -> None:
        self._origin, self._settings, self._where, self._text_only = origin, settings, where, found.text_only
        self._model = origin.require_architecture()
        self._parts = lora.split(found.state.weights, settings.names("modules_to_save"), where)
        self._follow_ties()
        self._updates = list(self._find_updates())
        self._scales = {update.weight: settings.scale(update.key, update.rank) for update in self._updates}
        self._require_all_that_was_trained()

    def _find_updates(self) -> Iterator[_Update]:
        for module, nested in self._parts.factors.items():
            weights = self._targeted_parameters(module, len(nested))
            if not weights:
                yield _Update(f"{module}.weight", module, nested[0], None, self._model.is_transposed(module))
            for weight, factors in zip(weights, nested, strict=False):
                shape = self._model.in_memory[weight]
                experts = shape[0] if len(shape) == 3 else None
                transposed = lora.is_transposed(shape, factors, self._model.has_transposed_experts(module))
                yield _Update(weight, weight, factors, experts, transposed)

    def _targeted_parameters(self, module: str, count: int) -> list[str]:
        """With `target_parameters`, peft wraps a module once for each parameter, in the module's own order."""
        own = self._model.parameters_of(module)
        targets = self._settings.names("target_parameters")
        chosen = [name for name in own if any(f".{name}".endswith(f".{target}") for target in targets)]
        if not chosen and count == 1 and (f"{module}.weight" in own or not own):
            return []
        if not chosen:  # no config says which, or it names them as transformers 4 did
            chosen = [name for name in own if len(self._model.in_memory[name]) > 1 and not name.endswith("bias")]
        if len(chosen) != count:
            cause = f"{module} has {count} pairs of LoRA factors, and nothing says which of {some(own)} they belong to"
            raise Refusal(self._where, cause, "Pass the trainer's adapter_config.json as --lora-config.")
        return chosen

    def _require_all_that_was_trained(self) -> None:
        """What the config says was trained must not be taken from the origin."""
        parts, config = self._parts, self._settings.config
        saved_whole = self._settings.names("modules_to_save")
        untrained = self._model.parameters - parts.retrained.keys()
        lacking = [name for name in untrained if lora.saved_module(name, saved_whole)]
        if config.get("bias") in ("all", "lora_only"):
            adapted = {f"{module}.bias" for module in parts.factors}
            biases = [name for name in self._model.parameters if name.endswith(".bias")]
            trained = biases if config["bias"] == "all" else adapted.intersection(biases)
            lacking += [name for name in trained if name not in parts.base and name not in parts.retrained]
        if config.get("trainable_token_indices") and not parts.tokens:
            lacking.append("the rows of trainable_token_indices")
        if lacking:
            cause = f"it lacks these, which {self._settings.where.name} says were trained: {some(sorted(lacking))}"
            raise Refusal(self._where, cause, "Name the right file with --lora-config, or use a whole save.")

    def _follow_ties(self) -> None:
        """peft changes both sides of a tie where it trains single tokens, and with `ensure_weight_tying`."""
        parts = self._parts
        for copy, kept in self._model.tied.items():
            if kept.removesuffix(".weight") in parts.tokens:
                parts.tokens.pop(copy.removesuffix(".weight"), None)
            for name, other in ((copy, kept), (kept, copy)):
                if self._settings.config.get("ensure_weight_tying") and name in parts.retrained:
                    parts.retrained.setdefault(other, parts.base.pop(other, parts.retrained[name]))

    def merged(self, fill: Patterns, in_float32: bool) -> tuple[Tensors, list[str]]:
        """The whole model under its names in memory, and the names on disk that were taken from the origin.

        Before a cast, weights are summed `in_float32`: rounding to the base's dtype first would lose a small update.
        """
        self._settings.require_none_of(UNMERGEABLE, "Use --lora adapter.")
        self._require_ties_survive()
        tensors, filled = self._parts.base | self._parts.retrained, list[str]()

        def base(name: str) -> Lazy:
            if name not in tensors:
                tensors[name], stored = self._frozen(name, fill, in_float32)
                filled.extend(stored)
            return tensors[name]

        for update in self._updates:
            if update.weight not in tensors and self._settings.base_changer:
                cause = f"{self._settings.base_changer} changed the base weights, and it lacks them, as {update.weight}"
                raise Refusal(self._where, cause, "The factors do not fit the origin's weights. Merge them with peft.")
            weight, where = base(update.weight), f"{self._where}: {update.weight}"
            dtype = FLOAT32 if in_float32 and weight.dtype.size < 4 else weight.dtype
            scale = self._scales[update.weight]
            tensors[update.weight] = lora.merged(weight, update.factors, scale, update.transposed, dtype, where)
        for module, rows in self._parts.tokens.items():
            name = f"{module}.weight"
            table = cast(base(name), FLOAT32, name) if in_float32 and base(name).dtype.size < 4 else base(name)
            tensors[name] = lora.with_rows(table, self._settings.tokens(module), rows, f"{self._where}: {name}")
            tensors |= {copy: tensors[name] for copy, kept in self._model.tied.items() if kept == name}  # as peft does
        return tensors, filled

    def _require_ties_survive(self) -> None:
        """peft trains a copy, or adds factors, on one side of a tie, and the other side keeps the origin's values."""
        parts, tied = self._parts, self._model.tied
        changed = [update.weight for update in self._updates if update.weight in {*tied, *tied.values()}]
        for copy, kept in tied.items():
            for name, other in ((copy, kept), (kept, copy)):
                if other in parts.retrained:
                    continue
                if name in parts.retrained or (other not in parts.base and self._is_unmarked_copy(name)):
                    changed.append(name)
        if changed:
            cause = f"the origin ties {changed[0]} to another weight, but training changed only this one"
            raise Refusal(self._where, cause, "A tied model cannot hold that. Use --lora adapter.")

    def _is_unmarked_copy(self, name: str) -> bool:
        """A save of the adapter alone has `modules_to_save` under plain names, and only a config says so."""
        base = self._parts.base
        is_adapter_alone = not any(update.weight in base for update in self._updates)
        if name not in base or not is_adapter_alone or self._settings.config.get("ensure_weight_tying"):
            return False
        return bool(self._unlike_the_origin({name: base[name]}))

    def _frozen(self, name: str, fill: Patterns, in_float32: bool) -> tuple[Lazy, list[str]]:
        if name not in self._model.in_memory:
            cause = f"{name} is no weight of the origin, so its LoRA factors cannot be merged"
            raise Refusal(self._where, cause, "Use --lora adapter.")
        stored = self._model.disk_names(name)
        if not all(map(fill.match, stored)):
            fix = "If the trainer saved the adapter alone, add --fill-from-origin '*'"
            raise Refusal(self._where, f"it lacks {name}, which LoRA factors are to be merged into", fix)
        dtype = FLOAT32 if in_float32 else next(iter(held_dtypes(self._parts.base)), BFLOAT16)
        return self._model.to_memory(precision.from_origin(stored, self._origin, dtype))[name], stored

    def _unlike_the_origin(self, tensors: Tensors) -> list[str]:
        stored, tied = self._origin.model.tensors, self._origin.tied_by_transformers()
        changed = []
        with Reader() as reader:
            for name, ours in self._model.to_disk(tensors).items():
                theirs = stored.get(name, stored.get(tied.get(name, "")))
                if is_derived(name, ours):
                    continue
                if theirs is None or theirs.shape != ours.shape or _differ(ours, theirs, name, reader):
                    changed.append(name)
        return sorted(changed, key=natural)

    def _require_frozen_base(self) -> None:
        """An adapter over the origin is the trained model only if training left all else as the origin has it."""
        merge, name = "An adapter would lose that. Use --lora merge", self._origin.name
        if self._settings.base_changer:
            raise Refusal(self._where, f"{self._settings.base_changer} changed the base weights", f"{merge}.")
        if self._settings.config.get("bias") in ("all", "lora_only"):
            raise Refusal(self._where, "the base's biases were trained too", f"{merge}.")
        if self._parts.base and not self._origin.model.tensors:
            log.warning("%s has no weights, so nothing shows that training left the base model as it was", name)
        elif changed := self._unlike_the_origin(self._parts.base):
            cause = f"these base weights are not those of {name}: {some(changed)}"
            raise Refusal(self._where, cause, f"{merge}, or name the right origin.")

    def _as_trained(self, name: str) -> str:
        return name.replace(TEXT_PART, "", 1) if self._text_only else name

    def alone(self) -> tuple[Tensors, dict[str, Any]]:
        """The adapter's own tensors and config, which peft loads over the origin."""
        self._require_frozen_base()
        for module in self._parts.tokens:
            self._settings.tokens(module)
        ranks = {self._as_trained(update.key): update.rank for update in self._updates}
        rank = Counter(ranks.values()).most_common(1)[0][0]
        parameters = [self._as_trained(update.key) for update in self._updates if update.key == update.weight]
        modules = sorted(ranks.keys() - parameters, key=natural)
        is_conv1d = [one.transposed and not one.factors.embedding for one in self._updates if one.key != one.weight]
        config = {
            "base_model_name_or_path": self._origin.name,
            "fan_in_fan_out": any(is_conv1d),
            **self._settings.config,
            "r": rank,
            "rank_pattern": {f"^{re.escape(key)}": own for key, own in ranks.items() if own != rank},
            "target_modules": "|".join(map(re.escape, modules)) or [],
            "layers_to_transform": None,
            "layers_pattern": None,
            "exclude_modules": None,
            "modules_to_save": sorted(map(self._as_trained, self._parts.retrained_modules)) or None,
            "inference_mode": True,
        }
        if parameters:
            config["target_parameters"] = parameters
        return {self._as_trained(name): t for name, t in lora.adapter_tensors(self._parts).items()}, config
