"""Move a training run with Adam's state to other parallel degrees, or between Megatron, FSDP and DeepSpeed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator
from typing_extensions import Self

from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import Folder, ModelName, flag
from ckptjobs.core.plan import Plan
from ckptjobs.jobs.options import Fitting, MegatronDegrees
from ckptjobs.trainers import runs
from ckptjobs.trainers.fsdp import writer as dcp_writer
from ckptjobs.trainers.huggingface.export import Changes, Export, export, origin_for
from ckptjobs.trainers.megatron import output as megatron_output
from ckptjobs.trainers.megatron.interleaving import GluRows
from ckptjobs.trainers.megatron.output import Layout
from ckptjobs.trainers.megatron.trainer import MegatronCheckpoint
from ckptjobs.trainers.trainer import Checkpoint, Selection, Trainer

_ONLY_TO_MEGATRON = ("target_tp", "target_pp", "target_ep", "consumed_samples")


class Options(MegatronDegrees, Fitting):
    example = "runs/dense moved --origin-hf-dir Qwen/Qwen3-8B --to megatron --target-tp 4"
    short_form = ("input_dir", "output_dir")

    input_dir: Folder
    """The checkpoint, with its optimizer: a run's folder, or one save."""
    output_dir: Folder
    """Where the checkpoint goes that the run resumes from."""
    to: Literal["megatron", "dcp"] | None = None
    """Which trainer will resume: megatron, or dcp for FSDP. The default is megatron for a Megatron run or with one of
    Megatron's options, and else dcp."""
    origin_hf_dir: ModelName | None = None
    """The Hugging Face model that training began from: a folder or a Hub id. The default is the config that the trainer
    saved beside the weights. From Megatron to Megatron none is needed."""
    consumed_samples: NonNegativeInt | None = None
    """How many samples the run has trained on, for Megatron's schedule and data loader. The default is the source's
    count, which FSDP does not save."""
    prefix: str | None = None
    """What the model's names begin with in an FSDP checkpoint. The default is the prefix that matches the origin."""
    vocab_size: PositiveInt | None = None
    """Keep this many rows of Megatron's padded vocabulary. The default is the origin's."""
    glu_rows: GluRows | None = None
    """For a run with --moe-mlp-glu-interleave-size: halves or interleaved, as its rows were saved."""
    allow_origin_mismatch: bool = False
    """Go on with the origin's config, although the run was trained with another. The receipt lists the differences."""
    allow_hyperparameter_changes: bool = False
    """Go on although the target cannot hold a rate, a decay or what is frozen. The receipt lists the changes."""
    allow_incomplete_flags: bool = False
    """Go on although Megatron's flags alone do not build this model. The receipt lists what they lack."""
    trust_remote_code: bool = False
    """Let the origin's own Python code run, where only that can say which tensors the model has."""

    @classmethod
    def takes_target_tp(cls, given: Mapping[str, object]) -> bool:
        return str(given.get("to")).lower() != "dcp"

    @model_validator(mode="after")
    def _suits_the_target(self) -> Self:
        if self.to == "dcp" and (wrong := self.given(_ONLY_TO_MEGATRON)):
            cause = "this option is for --to megatron, and a DCP checkpoint loads on any number of ranks"
            raise Refusal(flag(wrong[0]), cause, "Leave it out, or pass --to megatron.")
        return self


def _require_suitable(options: Options, trainer: Trainer, checkpoint: Checkpoint) -> None:
    for name in options.given(sorted({"prefix", "glu_rows"} - trainer.options)):
        raise Refusal(flag(name), f"this option does not apply here, as the input is {trainer.name}'s", "Leave it out.")
    if trainer.job != "convert":
        cause = f"this checkpoint is {trainer.name}'s, whose optimizer has no Hugging Face names to move through"
        raise Refusal(checkpoint.save.folder, cause, f"Use `ckptjobs {trainer.job}`.")
    names = checkpoint.files.saved_names() if isinstance(checkpoint, MegatronCheckpoint) else checkpoint.state.weights
    if any(".lora_" in name for name in names):
        fix = "Take the weights alone with `ckptjobs convert --lora`."
        raise Refusal(checkpoint.save.folder, "it trains LoRA weights, whose optimizer we do not move", fix)


def _exported(options: Options, checkpoint: Checkpoint, optimizer: bool) -> Export:
    selection = Selection(options.prefix, optimizer=optimizer, family=options.own_family(), glu_rows=options.glu_rows)
    origin = origin_for(checkpoint, options.origin_hf_dir, options.trust_remote_code, options.vocab_size, selection)
    return export(
        checkpoint, origin, selection, Changes(allow_mismatch=options.allow_origin_mismatch, beside=options.beside())
    )


def _between_megatron_runs(options: Options, checkpoint: MegatronCheckpoint, layout: Layout) -> Plan:
    """No name changes, so the padded vocabulary and the run's args arrive too. An origin is only held against it."""
    for name in options.given(("consumed_samples", "vocab_size")):
        raise Refusal(flag(name), "this option does not apply here, as a Megatron run keeps its own", "Leave it out.")
    if not options.origin_hf_dir:
        return megatron_output.reshard_with_optimizer(checkpoint, layout)
    model = _exported(options, checkpoint, optimizer=False)
    made = megatron_output.reshard_with_optimizer(checkpoint, layout)
    return replace(made, other_inputs=[model.origin.folder], details={**model.details, **made.details})


def plan(options: Options) -> Plan:
    trainer, checkpoint = runs.open_for_job(options.input_dir, options.iteration)
    _require_suitable(options, trainer, checkpoint)
    degrees = options.target_tp, options.target_pp, options.target_ep
    layout = Layout(
        options.output_dir,
        "torch_dist",
        *degrees,
        family=options.own_family(),
        glu_rows=options.glu_rows,
        allow_incomplete_flags=options.allow_incomplete_flags,
        allow_hyperparameter_changes=options.allow_hyperparameter_changes,
    )
    suits_megatron = isinstance(checkpoint, MegatronCheckpoint) or options.given(_ONLY_TO_MEGATRON)
    target = options.to or ("megatron" if suits_megatron else "dcp")
    if isinstance(checkpoint, MegatronCheckpoint) and target == "megatron":
        return _between_megatron_runs(options, checkpoint, layout)
    model = _exported(options, checkpoint, optimizer=True)
    if target == "dcp":
        return dcp_writer.plan_with_optimizer(model, str(options.output_dir), options.allow_hyperparameter_changes)
    return megatron_output.plan_with_optimizer(model, layout, options.consumed_samples)
