"""From any checkpoint to the model that it holds, as a Hugging Face folder would hold it. Every target starts here."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.patterns import Patterns
from ckptjobs.engine.receipt import Source
from ckptjobs.hf import compare_configs, config
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import RIGHT_ORIGIN, Origin, open_model
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.hf.weights import precision, vocabulary
from ckptjobs.hf.weights.adapter_config import LoraChoice
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models import lora
from ckptjobs.models.families import model_types
from ckptjobs.models.training.state import State, Tensors, without
from ckptjobs.pipeline import extra_weights
from ckptjobs.pipeline.lora import adapter as adapters
from ckptjobs.pipeline.lora import export as adapter_export
from ckptjobs.pipeline.lora import merge
from ckptjobs.pipeline.lora.base import AdapterBase
from ckptjobs.pipeline.transforms import match_origin
from ckptjobs.storage.location import Location
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.trainers.trainer import Checkpoint, Selection


@dataclass(frozen=True)
class Changes:
    """What the user wants done to the model on its way."""

    lora: LoraChoice = field(default_factory=LoraChoice)
    fill: Patterns = field(default_factory=Patterns)
    dtype: str | None = None
    quantize: bool = False
    allow_mismatch: bool = False
    allow_unchecked: bool = False
    beside: extra_weights.Choice = field(default_factory=extra_weights.Choice)


@dataclass(frozen=True)
class Export:
    state: State
    """Under the origin's names on disk, or under an adapter's."""
    config: dict[str, Any]
    """The origin's, made true of the state. For an adapter, peft's."""
    origin: Origin
    source: Source
    dropped: Sequence[str]
    details: dict[str, object]
    """For the receipt."""
    run: RunFiles
    carried: Mapping[str, Location]
    """Weights from beside the model, by their names in the output."""
    is_adapter: bool = False


def origin_for(
    checkpoint: Checkpoint,
    name: str | None,
    trust_remote_code: bool = False,
    vocab_size: int | None = None,
    selection: Selection | None = None,
    lora: LoraChoice | None = None,
) -> Origin:
    """The origin that the user named, or else the model that the trainer described beside its weights."""
    selection = selection or Selection()
    run = checkpoint.run_files(selection)
    base = _adapter_base(checkpoint, run, lora)
    model = open_model(name, base.revision_of(name) if base else None) if name else None
    if model is not None:
        _require_no_rival(model, selection)
    elif not selection.model_type:
        model = base.instead_of(run.model) if base else run.model
    model = model or checkpoint.derived_model(selection, vocab_size)
    if model is None:
        cause = "it has no config.json of a Hugging Face model, and no origin was named"
        raise Refusal(checkpoint.save.folder, cause, "Pass --origin-hf-dir: the model that training began from.")
    rows = vocab_size or _trained_vocab_size(checkpoint, run, model) or (base.vocab_size(model) if base else None)
    origin = Origin(model, trust_remote_code, rows)
    origin.trims_vocabulary = vocab_size is not None
    return base.with_task_head(origin) if base else origin


def _adapter_base(checkpoint: Checkpoint, run: RunFiles, choice: LoraChoice | None) -> AdapterBase | None:
    """`choice` is None for a job that has no --lora."""
    if checkpoint.format != "peft" and not (choice and choice.mode):
        return None
    tensors = checkpoint.state.weights
    if choice:
        adapters.require_choice(lora.found_in(tensors), choice, checkpoint.save.folder)
    if not lora.has_factors(tensors):
        return None
    return AdapterBase(tensors, checkpoint.surroundings, run, choice or LoraChoice())


def _trained_vocab_size(checkpoint: Checkpoint, run: RunFiles, origin: ModelFolder) -> int | None:
    """The run's number of rows, if that is not the origin's."""
    stated = vocabulary.stated_size(origin)
    trained = checkpoint.trained_vocab_size(run, stated) if stated else None
    if trained in (None, stated):
        return None
    log.info("vocab_size is %d in the run and %d in %s, so the output has %d", trained, stated, origin.name, trained)
    return trained


def _require_no_rival(origin: ModelFolder, selection: Selection) -> None:
    """Other converters have a --model-type too. A value that names no family of ours is theirs, and is passed over."""
    if selection.model_type in model_types() and selection.model_type != origin.config.get("model_type"):
        cause = "--model-type is for a run that has no origin, and this is one"
        raise Refusal(origin.name, cause, "Leave out the origin, or that option.")


def export(checkpoint: Checkpoint, origin: Origin, selection: Selection, changes: Changes) -> Export:
    where = checkpoint.save.folder
    run, carried = checkpoint.run_files(selection), _carried(checkpoint, origin, changes)
    is_cast = changes.dtype not in (None, "origin") and not changes.quantize
    selection = replace(selection, dequantize=selection.dequantize or is_cast, dtype=changes.dtype)
    found = _without_dropped(checkpoint.find_model(origin, selection), selection.drop, where)
    if origin.trims_vocabulary and origin.vocab_size:
        found = replace(found, state=vocabulary.trimmed(found.state, origin.vocab_size))
    details: dict[str, object] = {} if found.prefix is None else {"prefix": found.prefix}
    details |= found.details
    if origin.model.commit:
        details["origin_commit"] = origin.model.commit
    adapter = adapters.find(found, origin, changes.lora, checkpoint.surroundings)
    target = origin
    if adapter and changes.lora.mode == "adapter":
        weights, settings = adapter_export.alone(adapter)
        model = _Model(State(precision.with_dtype(weights, origin, changes.dtype)), settings, found.dropped, ())
    else:
        state, filled, fill = found.state, list[str](), changes.fill
        if adapter:
            merged = merge.merged(adapter, fill, changes.dtype)
            state, filled, fill, target = State(merged.weights), merged.filled, merged.fill, merged.origin
            details |= merged.details
        found = replace(found, state=found.to_disk(state, target))
        model = _whole_model(found, target, selection, replace(changes, fill=fill), where)
        model = replace(model, filled=[*filled, *model.filled])
    if changes.fill.unused(model.filled) and not origin.headers:
        origin.model.require_tensors("only they can show what --fill-from-origin is to take")
    if not changes.allow_unchecked:
        target.require_checked()

    differences = [*found.differences, *compare_configs.differences(run.model, origin)]
    compare_configs.require_none(differences, origin, where, allowed=changes.allow_mismatch)
    for pattern in selection.drop.unused(model.dropped) + changes.fill.unused(model.filled):
        log.warning("the pattern %r changed nothing", pattern)
    lists = {"filled_from_origin": _sorted(model.filled), "dropped": _sorted(model.dropped)}
    details |= {key: names for key, names in (lists | {"differs_from_origin": differences}).items() if names}
    is_adapter = changes.lora.mode == "adapter"
    source = checkpoint.save.source
    return Export(model.state, model.config, target, source, model.dropped, details, run, carried, is_adapter)


def _carried(checkpoint: Checkpoint, origin: Origin, changes: Changes) -> dict[str, Location]:
    own = extra_weights.of_save(checkpoint.save, checkpoint.surroundings, changes.beside)
    is_the_saves = origin.model.is_saved_by_trainer or origin.folder == checkpoint.save.folder
    if is_the_saves or changes.beside.carry is None or changes.lora.mode == "adapter":
        return own
    return extra_weights.of_origin(origin.folder, own, changes.beside, is_frozen=changes.lora.mode == "merge") | own


@dataclass(frozen=True)
class _Model:
    state: State
    config: dict[str, Any]
    dropped: Sequence[str]
    filled: Sequence[str]


def _sorted(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=natural)


def _without_dropped(found: Found, drop: Patterns, where: Location) -> Found:
    if beside := [name for name in found.beside if not drop.match(name)]:
        cause = f"the model is under {found.prefix!r}, but these weights lie outside that: {some(beside)}"
        raise Refusal(where, cause, f"{RIGHT_ORIGIN} If they are no part of the model, pass --prefix {found.prefix!r}.")
    dropped = set(filter(drop.match, found.state.weights))
    state = found.state.rearranged(lambda tensors: without(tensors, dropped))
    return replace(found, state=state, beside=(), dropped=[*found.dropped, *found.beside, *dropped])


def _whole_model(found: Found, origin: Origin, selection: Selection, changes: Changes, where: Location) -> _Model:
    drop = selection.drop
    found = _without_dropped(found, drop, where)  # again, as patterns may be over names in memory or on disk
    if selection.dequantize and not origin.packed.isdisjoint(found.state.weights):
        plain = precision.dequantized(found.state.weights, origin.model, changes.dtype)
        precision.require_no_leftovers(plain, origin, where)
        found = replace(found, state=State(plain))
    fit = match_origin.fit(found.state.weights, origin, where, drop=drop, fill=changes.fill, unbuilt=found.unbuilt)
    state = found.state.rearranged(fit.apply)
    came_quantized = not origin.packed.isdisjoint(state.weights)
    stays_quantized = came_quantized or changes.quantize
    weights = state.weights
    if not came_quantized:
        precision.require_scales(weights, found.dropped, origin, where)
    if fit.to_fill:
        precision.require_own_scales(fit.to_fill, weights, origin, where)
        dtype = None if stays_quantized else precision.plain_dtype(weights, changes.dtype)
        filled = precision.from_origin(fit.to_fill, origin, dtype)
        match_origin.require_places(
            {name: filled[name] for name in fit.to_fill}, fit.to_fill, origin, Path(origin.name)
        )
        weights = {**weights, **filled}
    if not changes.dtype:
        _mention_float32(weights, origin)
    weights = precision.with_dtype(weights, origin, changes.dtype)
    if changes.quantize:
        weights = precision.quantized_like(weights, origin)

    dropped = [*found.dropped, *fit.dropped]
    settings = copy.deepcopy(origin.config)
    config.set_dtype(settings, config.held_dtypes(weights))
    if not origin.headers or any(config.is_mtp(name, settings) for name in dropped):
        config.remove_mtp(settings, weights)
    if origin.vocab_size:
        config.set_vocab_size(settings, origin.vocab_size)
    if not stays_quantized:
        config.remove_quantization(settings)
    return _Model(replace(state, weights=weights), settings, dropped, list(fit.to_fill))


def _mention_float32(weights: Tensors, origin: Origin) -> None:
    usual = precision.main_dtype(origin)
    if usual and usual.size < 4 and config.held_dtypes(weights)[:1] == [FLOAT32]:
        log.info("the weights are float32 and stay so; the origin is %s, and --dtype %s would cast them", usual, usual)


def as_found(checkpoint: Checkpoint, origin: Origin, prefix: str | None = None) -> Tensors:
    """For looking at a model: its tensors under the origin's names on disk, with nothing held against the origin."""
    if checkpoint.format in ("hf", "peft"):
        return checkpoint.state.weights
    found = checkpoint.find_model(origin, Selection(prefix))
    beside = {name: checkpoint.state.weights[name] for name in found.beside}
    return {**found.to_disk(found.state, origin).weights, **beside}
