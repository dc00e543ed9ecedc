"""Convert an FSDP or DCP checkpoint to a Hugging Face folder."""

from ckptjobs.core.options import Folder, ModelName
from ckptjobs.core.patterns import Patterns
from ckptjobs.engine.plan import Plan
from ckptjobs.jobs.options import Exporting, FromStateDict
from ckptjobs.pipeline.export import export, origin_for
from ckptjobs.targets import huggingface
from ckptjobs.trainers import runs
from ckptjobs.trainers.fsdp.trainer import FSDP
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.torch_save import TORCH_SAVE
from ckptjobs.trainers.trainer import Selection


class Options(FromStateDict, Exporting):
    example = "--input-dir runs/dense --origin-hf-dir Qwen/Qwen3-8B --output-dir hf/dense"

    input_dir: Folder
    """The checkpoint: a DCP folder, an iteration's folder, or a run's root."""
    origin_hf_dir: ModelName
    """The model that training began from: a folder or a Hub id. Its config and tokenizer go into the output."""
    output_dir: Folder
    """Where the Hugging Face folder goes."""


def plan(options: Options) -> Plan:
    _, checkpoint = runs.open_for_job(options.input_dir, options.iteration, [FSDP, HUGGING_FACE, TORCH_SAVE])
    selection = Selection(options.prefix, Patterns(options.drop), tokenizer=options.tokenizer)
    lora = options.lora_choice()
    origin = origin_for(
        checkpoint, options.origin_hf_dir, options.trust_remote_code, options.vocab_size, selection, lora
    )
    model = export(checkpoint, origin, selection, options.changes(lora))
    return huggingface.plan(model, options.max_shard_size, options.allow_missing_weights)
