"""Convert a Hugging Face model to a Megatron checkpoint, and print the flags to train it with."""

from ckptjobs.core.options import Folder, Texts
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert, sources
from ckptjobs.pipeline.options import Conversion, FromHuggingFace, PrintingFlags, ToMegatron
from ckptjobs.targets.megatron.target import MEGATRON_CHECKPOINT
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.megatron.checkpoint import Format


class Options(ToMegatron, PrintingFlags, FromHuggingFace):
    example = "--input-dir base/dense --output-dir start --target-tp 4 --target-pp 2"

    output_dir: Folder
    """Where the checkpoint goes: the folder to give to Megatron's --load."""
    format: Format = "torch_dist"
    """torch_dist, which Megatron loads at any degrees, or legacy, which it calls torch."""
    drop: Texts = ()
    """Leave out the tensors that match this shell pattern, such as a vision tower's. Repeatable."""


def plan(options: Options) -> Plan:
    conversion = Conversion.of_job(options)
    return convert.plan([sources.open_input(conversion, [HUGGING_FACE])], conversion, MEGATRON_CHECKPOINT)
