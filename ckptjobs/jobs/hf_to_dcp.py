"""Convert a Hugging Face folder to a DCP checkpoint, under the names that the model has in memory."""

from ckptjobs.core.options import Folder
from ckptjobs.engine.plan import Plan
from ckptjobs.jobs.options import FromHuggingFace
from ckptjobs.pipeline.export import Changes, export, origin_for
from ckptjobs.targets import dcp
from ckptjobs.trainers import runs
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.trainer import Selection


class Options(FromHuggingFace):
    example = "--input-dir base/dense --output-dir start --prefix model."

    output_dir: Folder
    """Where the DCP folder goes."""
    prefix: str = ""
    """What to put before each name: `model.` for `dcp.load({"model": state_dict}, ...)`."""
    trust_remote_code: bool = False
    """Let the model's own Python code run, where only that can say which tensors it has."""


def plan(options: Options) -> Plan:
    _, checkpoint = runs.open_for_job(options.input_dir, options.iteration, [HUGGING_FACE])
    origin = origin_for(checkpoint, options.origin_hf_dir, options.trust_remote_code)
    model = export(
        checkpoint,
        origin,
        Selection(dequantize=True),
        Changes(allow_mismatch=options.allow_origin_mismatch, beside=options.beside()),
    )
    return dcp.plan(model, options.prefix)
