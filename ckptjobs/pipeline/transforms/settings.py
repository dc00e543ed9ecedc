"""The output's config: corrected where the job has made the origin's false, and compared with the run's."""

import copy
from dataclasses import replace

from ckptjobs.hf import compare_configs, config
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion


def correct_config(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    if model.is_adapter:
        return model
    origin, weights = model.origin, model.state.weights
    settings = copy.deepcopy(origin.config)
    config.set_dtype(settings, config.held_dtypes(model.quantization.before if model.quantization else weights))
    if not origin.headers or any(config.is_mtp(name, settings) for name in model.dropped):
        config.remove_mtp(settings, weights)
    if origin.vocab_size:
        config.set_vocab_size(settings, origin.vocab_size)
    quantization = model.quantization and model.quantization.settings
    if quantization or not model.is_quantized:
        config.remove_quantization(settings)
    if quantization:
        settings["quantization_config"] = quantization
    return replace(model, config=settings)


def require_checked(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    if not conversion.allow_unchecked:
        model.origin.require_checked()
    return model


def compare_with_run(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    differences = [*model.differences, *compare_configs.differences(model.run.model, model.opened_origin)]
    compare_configs.require_none(
        differences, model.opened_origin, model.where, allowed=conversion.allow_origin_mismatch
    )
    return model.with_details({"differs_from_origin": differences})
