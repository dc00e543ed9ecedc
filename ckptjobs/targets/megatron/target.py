"""Megatron's entry among the targets."""

from dataclasses import replace

from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.target import Target
from ckptjobs.targets.megatron import plans
from ckptjobs.targets.megatron.plans import Layout
from ckptjobs.trainers.megatron.trainer import MegatronCheckpoint
from ckptjobs.trainers.trainer import Checkpoint

_NEED_AN_ORIGIN = (
    *("dtype", "fill_from_origin", "drop", "vocab_size", "megatron_flags", "allow_origin_mismatch"),
    *("model_type", "tokenizer", "lora", "lora_alpha"),
)


class Megatron(Target):
    name = "megatron"
    description = "a Megatron checkpoint"
    options = frozenset(
        {"target_tp", "target_pp", "target_ep", "format", "family", "transformer_impl"}
        | {"consumed_samples", "allow_incomplete_flags"}
    )
    takes_optimizer = True

    def reshard(self, checkpoint: Checkpoint, conversion: Conversion) -> Plan | None:
        """No name changes, so the padded vocabulary and the run's args arrive too."""
        if not isinstance(checkpoint, MegatronCheckpoint) or checkpoint.has_lora:
            return None
        if conversion.optimizer:
            return self._with_optimizer(checkpoint, conversion)
        if conversion.origin_hf_dir:
            return None
        conversion.refuse_any_of(_NEED_AN_ORIGIN, "the weights are only resharded", "Pass --origin-hf-dir too.")
        return plans.reshard(checkpoint, Layout(conversion))

    def _with_optimizer(self, checkpoint: MegatronCheckpoint, conversion: Conversion) -> Plan:
        """An origin is only compared with the run."""
        conversion.refuse_any_of(("consumed_samples", "vocab_size"), "a Megatron run keeps its own", "Leave it out.")
        if not conversion.origin_hf_dir:
            return plans.reshard_with_optimizer(checkpoint, Layout(conversion))
        model = convert.transformed([checkpoint], conversion.model_copy(update={"optimizer": False}), self)
        made = plans.reshard_with_optimizer(checkpoint, Layout(conversion))
        return replace(made, other_inputs=[model.origin.folder], details={**model.details, **made.details})

    def plan(self, model: TrainedModel, conversion: Conversion) -> Plan:
        return (plans.plan_with_optimizer if conversion.optimizer else plans.plan)(model, Layout(conversion))


MEGATRON_CHECKPOINT = Megatron()
