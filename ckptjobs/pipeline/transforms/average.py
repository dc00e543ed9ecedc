"""One model from several: the weighted mean of models that have the same tensors and settings."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.hf import compare_configs, run_files
from ckptjobs.hf.config import text_section
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.window import weights
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.dtypes import FLOAT32, FLOAT64, DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.mean import mean
from ckptjobs.tensors.values import same_bits

_OF_ONE_MODEL = "Average saves of one model."


def combine(models: Sequence[TrainedModel], conversion: Conversion) -> TrainedModel:
    """The last input gives the config and the side files."""
    last, shares = models[-1], weights(conversion.weights, len(models))
    for model in models[:-1]:
        _require_same_tensors(model, last)
        _require_same_settings(model, last, conversion)
    if own := [name for name, path in last.carried.items() if any(m.carried.get(name) != path for m in models)]:
        cause = f"it holds weights beside the model, which cannot be averaged: {some(own)}"
        raise Refusal(last.where, cause, "To go on without them, name them with --leave-behind.")
    tensors = {name: _mean(name, models, shares, conversion) for name in last.state.weights}
    inputs = [asdict(model.source) | {"weight": share} for model, share in zip(models, shares, strict=True)]
    filled = [name for model in models for name in model.filled]
    dropped = [name for model in models for name in model.dropped]
    untouched = [name for name in last.untouched if tensors[name] is last.state.weights[name]]
    averaged = replace(last.with_weights(tensors), filled=filled, untouched=untouched, dropped=dropped)
    return averaged.with_details({"inputs": inputs})


def _require_same_tensors(model: TrainedModel, last: TrainedModel) -> None:
    ours, theirs = model.state.weights, last.state.weights
    if names := sorted(ours.keys() ^ theirs.keys(), key=natural):
        raise Refusal(model.where, f"only one of it and {last.where} has these tensors: {some(names)}", _OF_ONE_MODEL)
    for name in ours:
        if (ours[name].shape, ours[name].dtype.floating) != (theirs[name].shape, theirs[name].dtype.floating):
            raise Refusal(model.where, f"{name} is {ours[name]} here and {theirs[name]} in {last.where}", _OF_ONE_MODEL)
    if lost := sorted(model.carried.keys() - last.carried.keys()):
        cause = f"it holds weights beside the model, which cannot be averaged: {some(lost)}"
        raise Refusal(model.where, cause, "To go on without them, name them with --leave-behind.")


def _require_same_settings(model: TrainedModel, last: TrainedModel, conversion: Conversion) -> None:
    """Each run has been compared with its own origin."""
    found = compare_configs.differences(model.opened_origin.model, last.opened_origin)
    ours, theirs = (text_section((one.run.model or one.origin.model).config) for one in (model, last))
    ids = [key for key in filter(run_files.TOKEN_ID.fullmatch, ours) if None not in (ours[key], theirs.get(key))]
    found += [f"{key} is {ours[key]} in the run and {theirs[key]} there" for key in ids if ours[key] != theirs[key]]
    if found and not conversion.allow_origin_mismatch:
        fix = f"{_OF_ONE_MODEL} To keep the last input's settings, pass --allow-origin-mismatch."
        raise Refusal(model.where, f"its config differs from that of {last.where}: {some(found)}", fix)
    found = run_files.tokenizers_differ(model.run, model.origin, last.run, last.origin)
    if found:
        fix = f"{_OF_ONE_MODEL} To choose one of the tokenizers, pass --tokenizer."
        raise Refusal(model.where, f"its tokenizer differs from that of {last.where} in {some(found)}", fix)


def _dtype(tensors: Sequence[Lazy], asked: str | None) -> DType:
    """The inputs' own, or float32 if they differ or another cast follows."""
    held = {tensor.dtype for tensor in tensors}
    if FLOAT64 in held:
        return FLOAT64
    is_kept = len(held) == 1 and (asked is None or dtypes.BY_NAME.get(asked) in held)
    return tensors[0].dtype if is_kept else FLOAT32


def _mean(name: str, models: Sequence[TrainedModel], shares: Sequence[float], conversion: Conversion) -> Lazy:
    tensors = [model.state.weights[name] for model in models]
    if all(tensor is tensors[0] for tensor in tensors):  # such as one that was filled from the origin
        return tensors[0]
    if not tensors[0].dtype.floating:
        for model, tensor in zip(models, tensors, strict=True):
            if not same_bits(tensor, tensors[-1]):
                cause = f"{name} holds whole numbers, which cannot be averaged, and others than in {models[-1].where}"
                raise Refusal(model.where, cause, f"{_OF_ONE_MODEL} Or leave it out with --drop.")
        return tensors[-1]

    def on_non_finite(number: int) -> None:
        if not conversion.allow_non_finite:
            fix = "Leave that input out. To average it all the same, pass --allow-non-finite."
            raise Refusal(models[number].where, f"{name} has NaN or infinite values", fix)

    return mean(tensors, shares, _dtype(tensors, conversion.dtype), on_non_finite)
