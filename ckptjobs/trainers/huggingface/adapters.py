"""`--lora`: the two things that can be made of a checkpoint that holds a peft adapter."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ckptjobs.core.dtypes import FLOAT32, DType
from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.patterns import Patterns
from ckptjobs.core.reader import Reader
from ckptjobs.core.values import cast, gap, same_bits
from ckptjobs.models import lora
from ckptjobs.trainers.huggingface import adapter_config, precision
from ckptjobs.trainers.huggingface.adapter_config import UNMERGEABLE, LoraChoice, Settings
from ckptjobs.trainers.huggingface.config import text_section
from ckptjobs.trainers.huggingface.edited import EditedModel
from ckptjobs.trainers.huggingface.matching import TEXT_PART, Found
from ckptjobs.trainers.huggingface.origin import Origin, is_derived
from ckptjobs.trainers.state import Tensors, without

_NO_TIED_MODEL = "A tied model cannot hold that. Use --lora adapter."
_SAMPLED_WEIGHTS = 8
_MUCH_ROUNDED_AWAY = 0.1


@dataclass(frozen=True)
class Merged:
    weights: Tensors
    """Under their names in memory. Frozen weights that the save lacks, and that no factor changes, are not here."""
    filled: list[str]
    """The names on disk that were taken from the origin."""
    fill: Patterns
    """What else may be taken from it."""
    origin: Origin
    """Untied, if training has made the two sides of a tie differ."""
    details: dict[str, object]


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


def require_choice(factors: Sequence[str], choice: LoraChoice, where: Path) -> None:
    if factors and not choice.mode:
        cause = f"it holds unmerged LoRA weights, and the base alone is not the trained model: {some(factors, 2)}"
        raise Refusal(where, cause, "Pass --lora merge or --lora adapter to `ckptjobs convert`.")


def find(found: Found, origin: Origin, choice: LoraChoice, surroundings: Sequence[Path]) -> "Adapter | None":
    """The adapter in a checkpoint, which is refused unless the user has said what to make of it."""
    where, tensors = surroundings[0], found.state.weights
    native = {*origin.headers, *(() if found.on_disk else origin.require_architecture().in_memory)}
    factors = lora.found_in(name for name in tensors if name not in native)
    require_choice(factors, choice, where)
    if not factors and (choice != LoraChoice() or found.base):
        raise Refusal(where, "it holds no LoRA weights", "Leave out the --lora options, and any other adapter.")
    if not factors:
        return None
    return Adapter(found, origin, adapter_config.read(surroundings, choice, lora.adapter_names(factors)), where)


def _differ(ours: Lazy, theirs: Lazy, name: str, reader: Reader) -> bool:
    """Training may have loaded the origin in another dtype."""
    return gap(ours, cast(theirs, ours.dtype, name), reader).count > 0


def _rounding(samples: Sequence[tuple[Lazy, Lazy]], dtype: DType | None) -> dict[str, object]:
    """Say so if 16 bits lose much of the update. peft's own merge loses as much."""
    share = lora.share_rounded_away(samples, dtype) if dtype and dtype.size == 2 else 0
    if share < _MUCH_ROUNDED_AWAY:
        return {}
    log.warning("%s rounds away about %.0f%% of the LoRA update; --dtype float32 would keep it", dtype, 100 * share)
    return {"lora_update_rounded_away": round(share, 2)}


def _selects(targets: Collection[str], module: str) -> bool:
    """As peft reads a list of `target_modules`."""
    words = module.split(".")
    return any(".".join(words[first:]) in targets for first in range(len(words)))


class Adapter:
    def __init__(self, found: Found, origin: Origin, settings: Settings, where: Path) -> None:
        self._origin, self._settings, self._where, self._text_only = origin, settings, where, found.text_only
        self._model = origin.require_architecture()
        self._is_headless = (found.prefix or "").endswith("base_model.")
        """The run adapted the model without its head, so peft's `base_model.model.` holds the origin's `model.`."""
        self._parts = lora.split(found.state.weights, settings.names("modules_to_save"), where)
        self._base_beside = self._model.to_memory(found.base) if found.base else {}
        self._follow_ties()
        self._updates = list(self._find_updates())
        self._scales = {update.weight: settings.scale(update.key, update.rank) for update in self._updates}
        self._require_all_that_was_trained()

    def _find_updates(self) -> Iterator[_Update]:
        for module, nested in self._parts.factors.items():
            weights = self._targeted_parameters(module, len(nested))
            if not weights:
                weight = f"{module}.weight"
                renamed = self._model.memory_name(weight)  # an earlier transformers had other names in memory
                if self._model.disk_names(renamed) == [weight] and weight not in self._parts.base:
                    weight = renamed
                yield _Update(
                    weight, module, nested[0], None, self._model.is_transposed(weight.removesuffix(".weight"))
                )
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
        untrained = self._model.parameters - set(map(self._model.memory_name, parts.retrained))
        lacking = [name for name in untrained if lora.saved_module(name, saved_whole)]
        if config.get("bias") in ("all", "lora_only"):
            adapted = {f"{module}.bias" for module in parts.factors}
            biases = [name for name in self._model.parameters if name.endswith(".bias")]
            trained = biases if config["bias"] == "all" else adapted.intersection(biases)
            lacking += [name for name in trained if name not in parts.base and name not in parts.retrained]
        if config.get("trainable_token_indices") and not parts.tokens:
            lacking.append("the rows of trainable_token_indices")
        if config.get("use_dora"):
            plain = [update.key for update in self._updates if update.factors.magnitude is None]
            lacking += [f"{module}.lora_magnitude_vector (use_dora)" for module in plain]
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

    @property
    def _is_saved_alone(self) -> bool:
        """peft saves the base's embeddings and head too, where it has adapted or resized them."""
        sizes = {self._origin.vocab_size, text_section(self._origin.config).get("vocab_size")}
        base = self._parts.base
        tables = {name for name, tensor in base.items() if tensor.ndim == 2 and tensor.shape[0] in sizes}
        body = {update.weight for update in self._updates} - tables
        if body:
            return body.isdisjoint(base)
        return all(tensor.ndim < 2 for name, tensor in base.items() if name not in tables)

    def merged(self, fill: Patterns, dtype: str | None) -> Merged:
        """With a `dtype` the sums stay float32 until the cast: the base's dtype might lose a small update."""
        self._settings.require_none_of(UNMERGEABLE, "Use --lora adapter.")
        origin = self._untied() or self._origin
        if self._is_saved_alone and not self._base_beside:
            fill = Patterns(["*"])
        saved = {**self._base_beside, **self._parts.base}
        tensors, filled = saved | self._parts.retrained, list[str]()
        ties = {**{kept: name for name, kept in self._model.tied.items()}, **self._model.tied}

        def base(name: str) -> tuple[Lazy, DType]:
            """The weight before the merge, and its dtype after it."""
            weight = self._parts.retrained.get(name, saved.get(name, saved.get(ties.get(name, ""))))
            if weight is None:
                weight, own_dtype, stored = self._frozen(name, ties.get(name), fill)
                filled.extend(stored)
            else:
                own_dtype = weight.dtype
            return weight, FLOAT32 if dtype and own_dtype.size < 4 else own_dtype

        samples, rounded_to = [], None
        for number, update in enumerate(self._updates):
            if update.weight not in self._parts.base and self._settings.base_changer:
                cause = f"{self._settings.base_changer} changed the base weights, and it lacks them, as {update.weight}"
                raise Refusal(self._where, cause, "The factors do not fit the origin's weights. Merge them with peft.")
            weight, own_dtype = base(update.weight)
            tensors[update.weight] = self._sum(update, weight, own_dtype)
            if number % -(-len(self._updates) // _SAMPLED_WEIGHTS) == 0:
                if update.transposed:  # DoRA would read all of it
                    update = update._replace(factors=replace(update.factors, magnitude=None))
                samples.append((weight, self._sum(update, weight, FLOAT32)))
                rounded_to = precision.named_dtype(dtype, origin) if dtype else own_dtype
        for module, rows in self._parts.tokens.items():
            name = f"{module}.weight"
            table = cast(*base(name), name)
            tensors[name] = lora.with_rows(table, self._settings.tokens(module), rows, f"{self._where}: {name}")
            tensors |= {tied: tensors[name] for tied, kept in self._model.tied.items() if kept == name}  # as peft does
        return Merged(tensors, filled, fill, origin, _rounding(samples, rounded_to))

    def _sum(self, update: _Update, weight: Lazy, dtype: DType) -> Lazy:
        scale, where = self._scales[update.weight], f"{self._where}: {update.weight}"
        return lora.merged(weight, update.factors, scale, update.transposed, dtype, where)

    def _untied(self) -> Origin | None:
        """The origin without its tie, if the run trained both sides apart. Training only one side is refused."""
        parts = self._parts
        adapted = {update.weight for update in self._updates}
        saved = parts.base | parts.retrained
        apart: list[str] = []
        for pair in self._model.tied.items():
            changed = [name for name in pair if name in adapted or name in parts.retrained]
            if not changed and self._is_saved_alone and not self._settings.config.get("ensure_weight_tying"):
                changed = self._unmarked_copies(pair)
            if len(changed) == 1:
                cause = f"the origin ties {changed[0]} to another weight, but training changed only this one"
                raise Refusal(self._where, cause, _NO_TIED_MODEL)
            if changed and not (adapted.isdisjoint(pair) and same_bits(saved[pair[0]], saved[pair[1]])):
                apart += pair
        if not apart:
            return None
        config = deepcopy(self._origin.config)
        config["tie_word_embeddings"] = text_section(config)["tie_word_embeddings"] = False
        origin = self._origin.with_model(EditedModel(self._origin.model, config))
        # To T5 and its kind, that key also says how the outputs are scaled.
        if config.get("is_encoder_decoder") or not origin.require_architecture().tied.keys().isdisjoint(apart):
            raise Refusal(self._where, f"this model ties {some(apart)}, but they were trained apart", _NO_TIED_MODEL)
        log.info("%s were trained apart, so the output's config unties them", " and ".join(apart))
        return origin

    def _unmarked_copies(self, pair: Sequence[str]) -> list[str]:
        """A save of the adapter alone has `modules_to_save` under plain names, and only a config says so."""
        held = {name: self._parts.base[name] for name in pair if name in self._parts.base}
        return list(held) if len(held) == 2 or (held and self._unlike_the_origin(held)) else []

    def _frozen(self, name: str, tied_to: str | None, fill: Patterns) -> tuple[Lazy, DType, list[str]]:
        """The origin's weight, the dtype that stands for its own, and its names on disk."""
        if name not in self._model.in_memory and name not in self._origin.headers:
            cause = f"{name} is no weight of the origin, so its LoRA factors cannot be merged"
            raise Refusal(self._where, cause, "Use --lora adapter.")
        stored = self._model.disk_names(name) if name in self._model.in_memory else [name]
        if not all(map(fill.match, stored)):
            fix = "If it was frozen, add --fill-from-origin '*'"
            raise Refusal(self._where, f"it lacks {name}, which LoRA factors are to be merged into", fix)
        available = self._origin.model.require_tensors("the adapter was saved without its base")
        if tied_to and stored[0] not in available:
            return self._frozen(tied_to, None, fill)
        tensors = precision.from_origin(stored, self._origin, FLOAT32)
        weight = self._model.to_memory(tensors)[name] if name in self._model.in_memory else tensors[name]
        is_fp8 = available[stored[0]].dtype.size == 1
        return weight, precision.plain_dtype(available, None) if is_fp8 else weight.dtype, stored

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
        base = without({**self._base_beside, **self._parts.base}, self._parts.retrained)
        if base and not self._origin.model.tensors:
            cause = f"it holds base weights too, and {name} has none that would show whether training changed them"
            raise Refusal(self._where, cause, "Pass --origin-hf-dir with the base's weights, or use --lora merge.")
        if base and (changed := self._unlike_the_origin(base)):
            cause = f"these base weights are not those of {name}: {some(changed)}"
            raise Refusal(self._where, cause, f"{merge}, or name the right origin.")

    def _base_named(self) -> dict[str, str | None]:
        """Unless the trainer's config names it."""
        if self._settings.config.get("base_model_name_or_path"):
            return {}
        name, commit = self._origin.name, self._origin.model.commit
        return {"base_model_name_or_path": name.partition("@")[0] if commit else name, "revision": commit}

    def _as_trained(self, name: str) -> str:
        name = name.replace(TEXT_PART, "", 1) if self._text_only else name
        return name.removeprefix("model.") if self._is_headless else name

    def _target_modules(self, modules: list[str]) -> list[str] | str:
        """A list, which every server reads, unless peft would take its names to mean other modules too."""
        others: set[str] = set()
        for name in self._model.in_memory:
            words = self._as_trained(name).split(".")
            others.update(".".join(words[:count]) for count in range(1, len(words) + 1))
        # peft takes the names that experts have on disk for the stacks that they make in memory.
        others.update(name.removesuffix(".weight") for name in self._model.on_disk if ".experts." in name)
        others.difference_update(
            modules, (self._as_trained(one.weight).removesuffix(".weight") for one in self._updates)
        )
        for targets in ({module.rpartition(".")[2] for module in modules}, set(modules)):
            if not any(_selects(targets, other) for other in others):
                return sorted(targets, key=natural)
        return "|".join(map(re.escape, modules))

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
            "fan_in_fan_out": any(is_conv1d),
            **self._settings.config,
            **self._base_named(),
            "r": rank,
            "rank_pattern": {f"^{re.escape(key)}": own for key, own in ranks.items() if own != rank},
            "target_modules": self._target_modules(modules),
            "layers_to_transform": None,
            "layers_pattern": None,
            "exclude_modules": None,
            "modules_to_save": sorted(map(self._as_trained, self._parts.retrained_modules)) or None,
            "inference_mode": True,
        }
        if any(update.factors.magnitude is not None for update in self._updates):
            config["use_dora"] = True
        if parameters:
            config["target_parameters"] = parameters
        tensors = lora.adapter_tensors(self._parts)
        return {f"base_model.model.{self._as_trained(name)}": tensor for name, tensor in tensors.items()}, config
