"""Dequantising, casting and quantising. Each value is rounded once, to the dtype that it ends in."""

from dataclasses import replace

from ckptjobs.core.errors import log
from ckptjobs.hf.config import held_dtypes
from ckptjobs.hf.weights import precision
from ckptjobs.models.training.state import State
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.tensors.dtypes import FLOAT32


def dequantize(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    """Of a run that was trained, and saved, in the origin's quantised form."""
    origin = model.origin
    if model.is_adapter or not model.selection.dequantize or origin.packed.isdisjoint(model.state.weights):
        return model
    plain = precision.dequantized(model.state.weights, origin.model, conversion.dtype)
    precision.require_no_leftovers(plain, origin, model.where)
    return replace(model, state=State(plain))


def cast(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    if conversion.dtype:
        return model.with_weights(precision.with_dtype(model.state.weights, model.origin, conversion.dtype))
    usual = None if model.is_adapter else precision.main_dtype(model.origin)
    if usual and usual.size < 4 and held_dtypes(model.state.weights)[:1] == [FLOAT32]:
        log.info("the weights are float32 and stay so; the origin is %s, and --dtype %s would cast them", usual, usual)
    return model


def quantize(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    if model.is_adapter or not conversion.quantize_like_origin:
        return model
    return replace(model.with_weights(precision.quantized_like(model.state.weights, model.origin)), is_quantized=True)
