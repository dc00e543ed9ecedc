"""`--lora`: merging a checkpoint's adapter into the model, or taking it alone."""

from dataclasses import replace

from ckptjobs.models.training.state import State
from ckptjobs.pipeline.lora import adapter, export, merge
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion


def apply(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    found = adapter.find(model, model.origin, conversion.lora_choice(), model.checkpoint.surroundings)
    if found is None:
        return model
    if conversion.lora == "adapter":
        weights, settings = export.alone(found)
        return replace(model, state=State(weights), config=settings, is_adapter=True)
    merged = merge.merged(found, model.fill, conversion.dtype)
    model = replace(model, state=State(merged.weights), filled=merged.filled, fill=merged.fill, origin=merged.origin)
    return model.with_details(merged.details)
