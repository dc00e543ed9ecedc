"""Rewrite a Megatron checkpoint, with its optimizer, at other parallel degrees, or in its other format."""

from ckptjobs.core.errors import Refusal, in_units, log
from ckptjobs.core.options import Folder
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert
from ckptjobs.pipeline.options import Conversion, Everyday, ToMegatron, WithoutOrigin
from ckptjobs.targets.megatron.target import MEGATRON_CHECKPOINT
from ckptjobs.trainers import runs
from ckptjobs.trainers.megatron.checkpoint import Format
from ckptjobs.trainers.megatron.interleaving import GluRows
from ckptjobs.trainers.megatron.trainer import MEGATRON


class Options(ToMegatron, WithoutOrigin, Everyday):
    example = "--input-dir runs/dense --output-dir wide --target-tp 4 --target-pp 2"

    input_dir: Folder
    """The checkpoint: a run's folder, where the tracker decides, or one iteration's."""
    output_dir: Folder
    """Where the checkpoint goes: the folder to give to Megatron's --load."""
    format: Format | None = None
    """torch_dist or legacy. The default is torch_dist, or legacy for a legacy source whose weights go alone."""
    drop_optimizer: bool = False
    """Write the weights alone, so that training starts its optimizer anew."""
    glu_rows: GluRows | None = None
    """For a run with --moe-mlp-glu-interleave-size: halves or interleaved, as its rows were saved."""
    allow_hyperparameter_changes: bool = False
    """Go on although experts would lose a rate or a decay of their own. The receipt lists the changes."""


def plan(options: Options) -> Plan:
    options.mention_unused_origin()
    save = runs.choose_for(MEGATRON, options.input_dir, options.iteration)
    checkpoint = MEGATRON.read(save)
    optimizer_bytes = 0 if options.drop_optimizer else checkpoint.files.optimizer_bytes()
    if optimizer_bytes and options.format == "legacy":
        cause = f"it holds {in_units(optimizer_bytes)} of optimizer state, which we write only as torch_dist"
        raise Refusal(save.folder, cause, "Leave out --format legacy to keep it, or pass --drop-optimizer.")
    if optimizer_bytes and checkpoint.format == "legacy" and not options.format:
        log.info("the output is torch_dist, as the optimizer is kept")
    conversion = Conversion.of_job(options, origin_hf_dir=None, optimizer=bool(optimizer_bytes))
    return convert.plan([(MEGATRON, checkpoint)], conversion, MEGATRON_CHECKPOINT)
