"""Move a training run with its optimizer to other parallel degrees, or between Megatron, FSDP and DeepSpeed."""

from collections.abc import Mapping

from pydantic import PositiveInt, model_validator
from typing_extensions import Self

from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import Folder, ModelName
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert, sources
from ckptjobs.pipeline.options import Conversion, MegatronDegrees, PrintingFlags, WithOptimizer, WithOrigin
from ckptjobs.targets.dcp import DCP
from ckptjobs.targets.megatron.target import MEGATRON_CHECKPOINT
from ckptjobs.targets.registry import TARGETS, RunTarget, require_suitable
from ckptjobs.trainers.megatron.interleaving import GluRows
from ckptjobs.trainers.megatron.trainer import MegatronCheckpoint


class Options(MegatronDegrees, PrintingFlags, WithOptimizer, WithOrigin):
    example = "runs/dense moved --origin-hf-dir Qwen/Qwen3-8B --to megatron --target-tp 4"
    short_form = ("input_dir", "output_dir")

    input_dir: Folder
    """The checkpoint, with its optimizer: a run's folder, or one save."""
    output_dir: Folder
    """Where the checkpoint goes that the run resumes from."""
    to: RunTarget | None = None
    """Which trainer will resume: megatron, deepspeed, or dcp for FSDP. The default is megatron for a Megatron run or
    with one of Megatron's options, and else dcp."""
    origin_hf_dir: ModelName | None = None
    """The Hugging Face model that training began from: a folder or a Hub id. The default is the config that the trainer
    saved beside the weights. Within Megatron or DeepSpeed none is needed."""
    prefix: str | None = None
    """What the model's names begin with in an FSDP checkpoint. The default is the prefix that matches the origin."""
    vocab_size: PositiveInt | None = None
    """Keep this many rows of Megatron's padded vocabulary. The default is the origin's."""
    glu_rows: GluRows | None = None
    """For a run with --moe-mlp-glu-interleave-size: halves or interleaved, as its rows were saved."""

    @classmethod
    def takes_target_tp(cls, given: Mapping[str, object]) -> bool:
        return str(given.get("to")).lower() not in ("dcp", "deepspeed")

    @model_validator(mode="after")
    def _suits_the_target(self) -> Self:
        if self.to:
            require_suitable(self, TARGETS[self.to])
        return self


def plan(options: Options) -> Plan:
    conversion = Conversion.of_job(options, optimizer=True)
    trainer, checkpoint = sources.open_input(conversion)
    if checkpoint.has_lora:
        fix = "Take the weights alone with `ckptjobs convert --lora`."
        raise Refusal(checkpoint.save.folder, "it trains LoRA weights, whose optimizer we do not move", fix)
    suits_megatron = isinstance(checkpoint, MegatronCheckpoint) or options.given(MEGATRON_CHECKPOINT.options)
    default = MEGATRON_CHECKPOINT if suits_megatron else DCP
    return convert.plan([(trainer, checkpoint)], conversion, TARGETS[options.to] if options.to else default)
