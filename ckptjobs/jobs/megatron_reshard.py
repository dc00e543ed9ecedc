"""Rewrite a Megatron checkpoint's weights at other parallel degrees, or in its other format."""

from ckptjobs.core.errors import Refusal, in_units
from ckptjobs.core.options import Folder
from ckptjobs.core.plan import Plan
from ckptjobs.jobs.options import Everyday, ToMegatron, WithoutOrigin
from ckptjobs.trainers import runs
from ckptjobs.trainers.megatron import output
from ckptjobs.trainers.megatron.checkpoint import Format
from ckptjobs.trainers.megatron.trainer import MEGATRON


class Options(ToMegatron, WithoutOrigin, Everyday):
    example = "--input-dir runs/dense --output-dir small --format legacy --target-tp 2 --drop-optimizer"

    input_dir: Folder
    """The checkpoint: a run's folder, where the tracker decides, or one iteration's."""
    output_dir: Folder
    """Where the checkpoint goes: the folder to give to Megatron's --load."""
    format: Format | None = None
    """torch_dist or legacy. The default is legacy for a legacy source, and else torch_dist."""
    drop_optimizer: bool = False
    """Go on although the checkpoint has optimizer state, which the output will lack."""


def plan(options: Options) -> Plan:
    options.mention_unused_origin()
    save = runs.choose_for(MEGATRON, options.input_dir, options.iteration)
    checkpoint = MEGATRON.read(save)
    optimizer_bytes = 0 if options.drop_optimizer else checkpoint.files.optimizer_bytes()
    if optimizer_bytes:
        cause = f"it holds {in_units(optimizer_bytes)} of optimizer state, and only weights can be resharded"
        fix = "Pass --drop-optimizer to leave it out. Training then starts its optimizer anew."
        raise Refusal(save.folder, cause, fix)
    return output.reshard(checkpoint, options.megatron_layout(options.output_dir, options.format))
