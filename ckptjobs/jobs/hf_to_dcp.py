"""Convert a Hugging Face folder to a DCP checkpoint, under the names that the model has in memory."""

from ckptjobs.core.options import Folder
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert, sources
from ckptjobs.pipeline.options import Conversion, FromHuggingFace
from ckptjobs.targets.dcp import DCP
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE


class Options(FromHuggingFace):
    example = "--input-dir base/dense --output-dir start --prefix model."

    output_dir: Folder
    """Where the DCP folder goes."""
    prefix: str = ""
    """What to put before each name: `model.` for `dcp.load({"model": state_dict}, ...)`."""


def plan(options: Options) -> Plan:
    conversion = Conversion.of_job(options, prefix=None, target_prefix=options.prefix)
    return convert.plan([sources.open_input(conversion, [HUGGING_FACE])], conversion, DCP)
