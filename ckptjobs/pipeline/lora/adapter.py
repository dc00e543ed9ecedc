"""The peft adapter in a checkpoint: which weights it changes, and whether the save holds all that was trained."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.hf.config import text_section
from ckptjobs.hf.origin import Origin, is_derived
from ckptjobs.hf.weights import adapter_config
from ckptjobs.hf.weights.adapter_config import LoraChoice, Settings
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models import lora
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import cast, gap


class Update(NamedTuple):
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


def find(found: Found, origin: Origin, choice: LoraChoice, surroundings: Sequence[Location]) -> "Adapter | None":
    """The adapter in a checkpoint, which is refused unless the user has said what to make of it."""
    where, tensors = surroundings[0], found.state.weights
    native = {*origin.headers, *(() if found.on_disk else origin.require_architecture().in_memory)}
    factors = lora.found_in(name for name in tensors if name not in native)
    choice.require_mode(factors, where)
    if not factors and (choice != LoraChoice() or found.base):
        raise Refusal(where, "it holds no LoRA weights", "Leave out the --lora options, and any other adapter.")
    if not factors:
        return None
    if found.adapter_settings is not None:
        return Adapter(found, origin, adapter_config.of_trainer(found.adapter_settings, choice, where), where)
    return Adapter(found, origin, adapter_config.read(surroundings, choice, lora.adapter_names(factors)), where)


def _differ(ours: Lazy, theirs: Lazy, name: str, reader: Reader) -> bool:
    """Training may have loaded the origin in another dtype."""
    return gap(ours, cast(theirs, ours.dtype, name), reader).count > 0


class Adapter:
    def __init__(self, found: Found, origin: Origin, settings: Settings, where: Location) -> None:
        self.origin, self.settings, self.where, self.text_only = origin, settings, where, found.text_only
        self.model = origin.require_architecture()
        self.is_headless = (found.prefix or "").endswith("base_model.")
        """The run adapted the model without its head, so peft's `base_model.model.` holds the origin's `model.`."""
        self.parts = lora.split(found.state.weights, settings.names("modules_to_save"), where)
        self.base_beside = self.model.to_memory(found.base) if found.base else {}
        self._follow_ties()
        self.updates = list(self._find_updates())
        self.scales = {update.weight: settings.scale(update.key, update.rank) for update in self.updates}
        self._require_all_that_was_trained()

    def _find_updates(self) -> Iterator[Update]:
        for module, nested in self.parts.factors.items():
            weights = self._targeted_parameters(module, len(nested))
            if not weights:
                weight = f"{module}.weight"
                renamed = self.model.memory_name(weight)  # an earlier transformers had other names in memory
                if self.model.disk_names(renamed) == [weight] and weight not in self.parts.base:
                    weight = renamed
                yield Update(weight, module, nested[0], None, self.model.is_transposed(weight.removesuffix(".weight")))
            for weight, factors in zip(weights, nested, strict=False):
                shape = self.model.in_memory[weight]
                experts = shape[0] if len(shape) == 3 else None
                transposed = lora.is_transposed(shape, factors, self.model.has_transposed_experts(module))
                yield Update(weight, weight, factors, experts, transposed)

    def _targeted_parameters(self, module: str, count: int) -> list[str]:
        """With `target_parameters`, peft wraps a module once for each parameter, in the module's own order."""
        own = self.model.parameters_of(module)
        targets = self.settings.names("target_parameters")
        chosen = [name for name in own if any(f".{name}".endswith(f".{target}") for target in targets)]
        if not chosen and count == 1 and (f"{module}.weight" in own or not own):
            return []
        if not chosen:  # no config says which, or it names them as transformers 4 did
            chosen = [name for name in own if len(self.model.in_memory[name]) > 1 and not name.endswith("bias")]
        if len(chosen) != count:
            cause = f"{module} has {count} pairs of LoRA factors, and nothing says which of {some(own)} they belong to"
            raise Refusal(self.where, cause, "Pass the trainer's adapter_config.json as --lora-config.")
        return chosen

    def _require_all_that_was_trained(self) -> None:
        """What the config says was trained must not be taken from the origin."""
        parts, config = self.parts, self.settings.config
        saved_whole = self.settings.names("modules_to_save")
        untrained = self.model.parameters - set(map(self.model.memory_name, parts.retrained))
        lacking = [name for name in untrained if lora.saved_module(name, saved_whole)]
        if config.get("bias") in ("all", "lora_only"):
            adapted = {f"{module}.bias" for module in parts.factors}
            biases = [name for name in self.model.parameters if name.endswith(".bias")]
            trained = biases if config["bias"] == "all" else adapted.intersection(biases)
            lacking += [name for name in trained if name not in parts.base and name not in parts.retrained]
        if config.get("trainable_token_indices") and not parts.tokens:
            lacking.append("the rows of trainable_token_indices")
        if config.get("use_dora"):
            plain = [update.key for update in self.updates if update.factors.magnitude is None]
            lacking += [f"{module}.lora_magnitude_vector (use_dora)" for module in plain]
        if lacking:
            cause = f"it lacks these, which {self.settings.where.name} says were trained: {some(sorted(lacking))}"
            raise Refusal(self.where, cause, "Name the right file with --lora-config, or use a whole save.")

    def _follow_ties(self) -> None:
        """peft changes both sides of a tie where it trains single tokens, and with `ensure_weight_tying`."""
        parts = self.parts
        for copy, kept in self.model.tied.items():
            if kept.removesuffix(".weight") in parts.tokens:
                parts.tokens.pop(copy.removesuffix(".weight"), None)
            for name, other in ((copy, kept), (kept, copy)):
                if self.settings.config.get("ensure_weight_tying") and name in parts.retrained:
                    parts.retrained.setdefault(other, parts.base.pop(other, parts.retrained[name]))

    @property
    def is_saved_alone(self) -> bool:
        """peft saves the base's embeddings and head too, where it has adapted or resized them."""
        sizes = {self.origin.vocab_size, text_section(self.origin.config).get("vocab_size")}
        base = self.parts.base
        tables = {name for name, tensor in base.items() if tensor.ndim == 2 and tensor.shape[0] in sizes}
        body = {update.weight for update in self.updates} - tables
        if body:
            return body.isdisjoint(base)
        return all(tensor.ndim < 2 for name, tensor in base.items() if name not in tables)

    def unlike_the_origin(self, tensors: Tensors) -> list[str]:
        stored = self.origin.values(FLOAT32) if self.origin.model.tensors else {}
        tied = self.origin.tied_by_transformers()
        changed = []
        with Reader() as reader:
            for name, ours in self.model.to_disk(tensors).items():
                theirs = stored.get(name, stored.get(tied.get(name, "")))
                if is_derived(name, ours):
                    continue
                if theirs is None or theirs.shape != ours.shape or _differ(ours, theirs, name, reader):
                    changed.append(name)
        return sorted(changed, key=natural)
