"""Convert a DeepSpeed checkpoint to a Hugging Face folder, from its float32 masters. --dtype casts them."""

from ckptjobs.core.options import Folder, ModelName
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert, sources
from ckptjobs.pipeline.options import Conversion, Exporting, FromDeepSpeed, FromStateDict
from ckptjobs.targets.huggingface import HUGGING_FACE_FOLDER
from ckptjobs.trainers.deepspeed.trainer import DEEPSPEED


class Options(FromDeepSpeed, FromStateDict, Exporting):
    example = "--input-dir runs/sft --origin-hf-dir Qwen/Qwen3-8B --output-dir hf/sft --dtype bfloat16"

    input_dir: Folder
    """The checkpoint: a tag's folder, the folder that holds `latest`, or a save or run of the Trainer or Lightning."""
    origin_hf_dir: ModelName | None = None
    """The model that training began from: a folder or a Hub id. Its config and tokenizer go into the output. The
    default is the config that the trainer saved beside the tag."""
    output_dir: Folder
    """Where the Hugging Face folder goes."""


def plan(options: Options) -> Plan:
    conversion = Conversion.of_job(options)
    return convert.plan([sources.open_input(conversion, [DEEPSPEED])], conversion, HUGGING_FACE_FOLDER)
