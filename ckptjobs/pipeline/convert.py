"""The one function that every conversion calls."""

from collections.abc import Sequence
from dataclasses import replace

from ckptjobs.core.errors import Refusal, log
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import sources
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.sources import Input
from ckptjobs.pipeline.target import Target
from ckptjobs.pipeline.transforms import FOR_EACH_INPUT, FOR_THE_OUTPUT, Transform, average
from ckptjobs.trainers import registry
from ckptjobs.trainers.trainer import Checkpoint, Trainer


def plan(inputs: Sequence[Input], conversion: Conversion, target: Target) -> Plan:
    """Several inputs are averaged."""
    place = f" in {conversion.output_dir}" if conversion.output_dir else ""
    for trainer, checkpoint in inputs:
        _require_suitable(conversion, [trainer for trainer, _ in inputs], trainer, checkpoint, target)
        iteration = "" if checkpoint.save.iteration is None else f", iteration {checkpoint.save.iteration}"
        found = f"{trainer.name} checkpoint ({checkpoint.format}{iteration})"
        name = checkpoint.save.home if inputs[1:] else conversion.input_dir
        log.info("%s: %s -> %s%s", name, found, target.description, place)
    *others, last = checkpoints = [checkpoint for _, checkpoint in inputs]
    made = None if others else target.reshard(last, conversion)
    made = made or target.plan(transformed(checkpoints, conversion, target), conversion)
    return replace(made, home=last.save.home, other_inputs=[*made.other_inputs, *(one.save.home for one in others)])


def transformed(checkpoints: Sequence[Checkpoint], conversion: Conversion, target: Target) -> TrainedModel:
    if len(checkpoints) == 1:
        model = _applied(FOR_EACH_INPUT, sources.read(checkpoints[0], conversion, target.is_served), conversion)
    else:
        model, conversion = _averaged(checkpoints, conversion, target)
    return _applied(FOR_THE_OUTPUT, model, conversion)


def _applied(transforms: Sequence[Transform], model: TrainedModel, conversion: Conversion) -> TrainedModel:
    for transform in transforms:
        model = transform(model, conversion)
    return model


def _averaged(
    checkpoints: Sequence[Checkpoint], conversion: Conversion, target: Target
) -> tuple[TrainedModel, Conversion]:
    """Merged and dequantised weights enter the sum unrounded. By default they then get the origin's dtypes."""
    unrounded = conversion.for_averaging()
    models: list[TrainedModel] = []
    for checkpoint in checkpoints:
        model = sources.read(checkpoint, unrounded, target.is_served, models[-1].opened_origin if models else None)
        models.append(_applied(FOR_EACH_INPUT, model, unrounded))
    is_widened = conversion.lora or any(model.run.model and model.run.model.quantized for model in models)
    if not conversion.dtype and (is_widened or (models[-1].filled and models[-1].origin.packed)):
        conversion = conversion.model_copy(update={"dtype": "origin"})
    return average.combine(models, conversion), conversion


def _require_suitable(
    conversion: Conversion, among: Sequence[Trainer], trainer: Trainer, checkpoint: Checkpoint, target: Target
) -> None:
    job = trainer.job_for(checkpoint.save)
    if job != "convert":
        cause = f"this checkpoint is {trainer.name}'s, and we know no Hugging Face names for its model"
        raise Refusal(checkpoint.save.folder, cause, f"Use `ckptjobs {job}`.")
    suitable = target.options.union(*(one.options for one in among))
    for_others = {name for other in registry.TRAINERS for name in other.options} - suitable
    fix = "Leave it out. --target-prefix is for the output's names." if conversion.prefix else "Leave it out."
    conversion.refuse_any_of(sorted(for_others), f"the input is {trainer.name}'s", fix)
