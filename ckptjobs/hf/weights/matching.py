"""The model in a state that has transformers' own names, under whatever prefix and wrappers."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.hf.origin import Expected, Origin
from ckptjobs.hf.weights import expert_stacks, prefixes
from ckptjobs.models.training.state import State, Tensors
from ckptjobs.storage.location import Location

TEXT_PART = "language_model."


@dataclass(frozen=True)
class Found:
    """A checkpoint's model, under the origin's names."""

    state: State
    on_disk: bool = True
    """The names are those on disk. Otherwise they are those in memory, and `to_disk` has yet to be applied."""
    prefix: str | None = None
    beside: Sequence[str] = ()
    """Weights outside the prefix, under the checkpoint's names."""
    base: Tensors = field(default_factory=dict)
    """The frozen model that is beside an adapter, under its names on disk."""
    text_only: bool = False
    """The run trained the text part of a multimodal origin as a model of its own."""
    unbuilt: Collection[str] = ()
    """Names that may be written though neither the origin nor transformers has them, as MTP layers are."""
    dropped: Sequence[str] = ()
    """What was left out already, under the checkpoint's names."""
    differences: Sequence[str] = ()
    """Where the trainer's own saved settings disagree with the origin's config."""
    adapter_settings: Mapping[str, object] | None = None
    """Those of LoRA factors, under peft's keys, where the trainer saves them in a file of its own."""
    details: Mapping[str, object] = field(default_factory=dict)
    """For the receipt."""

    @classmethod
    def under(cls, match: prefixes.Match, state: State, where: Location) -> "Found":
        state.require_equal_replicas(set(match.names.values()), where)
        model = state.rearranged(lambda tensors: {name: tensors[key] for name, key in match.names.items()})
        return cls(model, prefix=match.prefix, beside=match.beside)

    def to_disk(self, state: State, origin: Origin) -> State:
        """`state` is the one that was found, or what the caller has made of it."""
        return state if self.on_disk else state.rearranged(origin.require_architecture().to_disk)


def unknown_names(where: Location | str, names: Collection[str], known: str) -> Refusal:
    """For a save whose layers have other names than the `known` ones. Dropping those would leave no trained model."""
    cause = f"its layers have names that we do not know: {some(sorted(names, key=natural), 4)}. They are not {known}"
    fix = (
        "Check that the origin is the model that was trained. If it is, export the run with its trainer's own tool, "
        "or add the trainer as docs/adding-a-trainer.md shows."
    )
    return Refusal(where, cause, fix)


def find(state: State, origin: Origin, prefix: str | None, where: Location) -> Found:
    saved = state.weights
    stored = Expected(origin.by_headers(with_packed=False).shapes | origin.by_headers(with_packed=True).shapes)
    if stored.shapes:
        with suppress(Refusal):  # with transformers' names it may fit, and if not, that refusal is the better informed
            match = prefixes.match(saved, stored.shapes, prefix, where)
            if not match.beside and stored.admits({name: saved[key] for name, key in match.names.items()}):
                return Found.under(match, state, where)
        with suppress(Refusal):
            if found := _with_known_stacks(state, origin, stored, prefix, where):
                return found
    model = origin.architecture
    if model is None:
        return Found.under(prefixes.match(saved, stored.shapes, prefix, where), state, where)
    text_names = {name.replace(TEXT_PART, "", 1): name for name in model.in_memory if TEXT_PART in name}
    if text_names and not any(TEXT_PART in name for name in saved):
        return _text_part(state, origin, text_names, prefix, where)
    match = prefixes.match(saved, {*model.in_memory, *(stored.shapes or model.on_disk)}, prefix, where)
    return replace(Found.under(match, state, where), on_disk=False)


def _with_known_stacks(
    state: State, origin: Origin, stored: Expected, prefix: str | None, where: Location
) -> Found | None:
    stacks = expert_stacks.BY_MODEL_TYPE.get(str(origin.config.get("model_type")))
    if stacks is None or "auto_map" in origin.config:
        return None
    match = prefixes.match(state.weights, stacks.names_in_memory(stored.shapes), prefix, where)
    found = Found.under(match, state, where)
    on_disk = found.state.rearranged(stacks.to_disk)
    return replace(found, state=on_disk) if not match.beside and stored.admits(on_disk.weights) else None


def _text_part(state: State, origin: Origin, text_names: dict[str, str], prefix: str | None, where: Location) -> Found:
    """`AutoModelForCausalLM` builds `model.layers.0` where the whole model has `model.language_model.layers.0`."""
    model = origin.require_architecture()
    others = {name for name in model.in_memory if TEXT_PART not in name}
    match = prefixes.match(state.weights, {*text_names, *others, *origin.headers, *origin.plain_headers}, prefix, where)
    # Whole modules move, such as `model.layers.`, so that an adapter's tensors move with their weights.
    modules = {}
    for name in text_names.values():
        outer, _, inner = name.partition(TEXT_PART)
        module = ".".join(inner.split(".")[: 2 if inner.startswith("model.") else 1]) + "."
        modules[outer + module] = outer + TEXT_PART + module

    def whole_name(name: str) -> str:
        module = next((module for module in modules if name.startswith(module)), None)
        return name if module is None else modules[module] + name.removeprefix(module)

    renamed = replace(match, names={whole_name(name): key for name, key in match.names.items()})
    return replace(Found.under(renamed, state, where), on_disk=False, text_only=True)
