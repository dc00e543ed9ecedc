"""The one function that every conversion calls."""

from dataclasses import replace

from ckptjobs.core.errors import Refusal, log
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import sources
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.sources import Input
from ckptjobs.pipeline.target import Target
from ckptjobs.pipeline.transforms import TRANSFORMS
from ckptjobs.trainers import registry
from ckptjobs.trainers.trainer import Checkpoint, Trainer


def plan(source: Input, conversion: Conversion, target: Target) -> Plan:
    trainer, checkpoint = source
    _require_suitable(conversion, trainer, checkpoint, target)
    iteration = "" if checkpoint.save.iteration is None else f", iteration {checkpoint.save.iteration}"
    found = f"{trainer.name} checkpoint ({checkpoint.format}{iteration})"
    place = f" in {conversion.output_dir}" if conversion.output_dir else ""
    log.info("%s: %s -> %s%s", conversion.input_dir, found, target.description, place)
    made = target.reshard(checkpoint, conversion)
    made = made or target.plan(transformed(checkpoint, conversion, target), conversion)
    return replace(made, home=checkpoint.save.home)


def transformed(checkpoint: Checkpoint, conversion: Conversion, target: Target) -> TrainedModel:
    model = sources.read(checkpoint, conversion, target.is_served)
    for transform in TRANSFORMS:
        model = transform(model, conversion)
    return model


def _require_suitable(conversion: Conversion, trainer: Trainer, checkpoint: Checkpoint, target: Target) -> None:
    if trainer.job != "convert":
        cause = f"this checkpoint is {trainer.name}'s, which has no Hugging Face names to convert it through"
        raise Refusal(checkpoint.save.folder, cause, f"Use `ckptjobs {trainer.job}`.")
    for_others = {name for other in registry.TRAINERS for name in other.options} - trainer.options - target.options
    fix = "Leave it out. --target-prefix is for the output's names." if conversion.prefix else "Leave it out."
    conversion.refuse_any_of(sorted(for_others), f"the input is {trainer.name}'s", fix)
