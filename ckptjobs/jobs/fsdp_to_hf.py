"""Convert an FSDP or DCP checkpoint to a Hugging Face folder."""

from ckptjobs.core.options import Folder, ModelName
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert, sources
from ckptjobs.pipeline.options import Conversion, Exporting, FromStateDict
from ckptjobs.targets.huggingface import HUGGING_FACE_FOLDER
from ckptjobs.trainers.fsdp.trainer import FSDP
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.torch_save import TORCH_SAVE


class Options(FromStateDict, Exporting):
    example = "--input-dir runs/dense --origin-hf-dir Qwen/Qwen3-8B --output-dir hf/dense"

    input_dir: Folder
    """The checkpoint: a DCP folder, an iteration's folder, or a run's root."""
    origin_hf_dir: ModelName
    """The model that training began from: a folder or a Hub id. Its config and tokenizer go into the output."""
    output_dir: Folder
    """Where the Hugging Face folder goes."""


def plan(options: Options) -> Plan:
    conversion = Conversion.of_job(options)
    source = sources.open_input(conversion, [FSDP, HUGGING_FACE, TORCH_SAVE])
    return convert.plan([source], conversion, HUGGING_FACE_FOLDER)
