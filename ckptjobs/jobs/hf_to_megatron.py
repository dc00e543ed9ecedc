"""Convert a Hugging Face model to a Megatron checkpoint, and print the flags to train it with."""

from dataclasses import replace

from ckptjobs.core.options import Folder, Texts
from ckptjobs.core.patterns import Patterns
from ckptjobs.engine.plan import Plan
from ckptjobs.jobs.options import FromHuggingFace, ToMegatron
from ckptjobs.pipeline.export import Changes, export, origin_for
from ckptjobs.targets.megatron import target
from ckptjobs.trainers import runs
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.megatron.checkpoint import Format
from ckptjobs.trainers.trainer import Selection


class Options(ToMegatron, FromHuggingFace):
    example = "--input-dir base/dense --output-dir start --target-tp 4 --target-pp 2"

    output_dir: Folder
    """Where the checkpoint goes: the folder to give to Megatron's --load."""
    format: Format = "torch_dist"
    """torch_dist, which Megatron loads at any degrees, or legacy, which it calls torch."""
    drop: Texts = ()
    """Leave out the tensors that match this shell pattern, such as a vision tower's. Repeatable."""
    allow_incomplete_flags: bool = False
    """Go on although Megatron's flags alone do not build this model. The receipt lists what they lack."""


def plan(options: Options) -> Plan:
    _, checkpoint = runs.open_for_job(options.input_dir, options.iteration, [HUGGING_FACE])
    origin = origin_for(checkpoint, options.origin_hf_dir)
    selection = Selection(drop=Patterns(options.drop), dequantize=True)
    model = export(
        checkpoint, origin, selection, Changes(allow_mismatch=options.allow_origin_mismatch, beside=options.beside())
    )
    layout = options.megatron_layout(options.output_dir, options.format)
    return target.plan(model, replace(layout, allow_incomplete_flags=options.allow_incomplete_flags))
