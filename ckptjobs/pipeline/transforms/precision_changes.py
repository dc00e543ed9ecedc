"""Dequantising, casting and quantising. Each value is rounded once, to the dtype that it ends in."""

from dataclasses import replace

from ckptjobs.core.errors import log
from ckptjobs.core.patterns import Patterns
from ckptjobs.hf.config import held_dtypes
from ckptjobs.hf.quantization import dequantizing, quantizing
from ckptjobs.hf.weights import precision
from ckptjobs.models.quantization.registry import LIKE_ORIGIN
from ckptjobs.models.training.state import State
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.tensors.dtypes import FLOAT32


def dequantize(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    """Of a run that was trained, and saved, in the origin's quantised form."""
    origin = model.origin
    if model.is_adapter or not model.selection.dequantize or origin.packed.isdisjoint(model.state.weights):
        return model
    plain = dequantizing.dequantized(model.state.weights, origin, conversion.dtype)
    dequantizing.require_no_leftovers(plain, origin, model.where)
    return replace(model, state=State(plain))


def cast(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    if conversion.dtype:
        return model.with_weights(precision.with_dtype(model.state.weights, model.origin, conversion.dtype))
    usual = None if model.is_adapter else precision.main_dtype(model.origin)
    if usual and usual.size < 4 and held_dtypes(model.state.weights)[:1] == [FLOAT32]:
        log.info("the weights are float32 and stay so; the origin is %s, and --dtype %s would cast them", usual, usual)
    return model


def quantize(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    if model.is_adapter or conversion.scheme is None:
        return model
    weights, keep = model.state.weights, Patterns(conversion.keep_precision)
    if conversion.scheme == LIKE_ORIGIN:
        made = quantizing.like_origin(weights, model.origin, keep, model.untouched)
    else:
        made = quantizing.in_scheme(weights, model.origin, conversion.scheme, keep, str(model.where))
    return replace(model.with_weights(made.after), is_quantized=True, quantization=made)
