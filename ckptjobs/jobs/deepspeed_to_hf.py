"""Convert a DeepSpeed checkpoint to a Hugging Face folder, from its float32 masters. --dtype casts them."""

from ckptjobs.core.options import Folder, ModelName
from ckptjobs.core.patterns import Patterns
from ckptjobs.engine.plan import Plan
from ckptjobs.jobs.options import Exporting, FromDeepSpeed, FromStateDict
from ckptjobs.pipeline.export import export, origin_for
from ckptjobs.targets import huggingface
from ckptjobs.trainers import runs
from ckptjobs.trainers.deepspeed.trainer import DEEPSPEED
from ckptjobs.trainers.trainer import Selection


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
    _, checkpoint = runs.open_for_job(options.tagged(options.input_dir), options.iteration, [DEEPSPEED])
    selection = Selection(options.prefix, Patterns(options.drop), tokenizer=options.tokenizer)
    lora = options.lora_choice()
    origin = origin_for(
        checkpoint, options.origin_hf_dir, options.trust_remote_code, options.vocab_size, selection, lora
    )
    model = export(checkpoint, origin, selection, options.changes(lora))
    return huggingface.plan(model, options.max_shard_size, options.allow_missing_weights)
