"""Convert an FSDP or DCP checkpoint to a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.options import Folder, Origin
from ckptjobs.core.plan import Plan, alone
from ckptjobs.models import lora
from ckptjobs.trainers import runs
from ckptjobs.trainers.fsdp import trainer as fsdp
from ckptjobs.trainers.huggingface import adapters as fsdp_lora
from ckptjobs.trainers.huggingface import fitting as hf_output
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.huggingface import matching as fsdp_model
from ckptjobs.trainers.huggingface import origins
from ckptjobs.trainers.huggingface.expected import Target


class Options(hf_output.HfOutputOptions):
    input_dir: Folder
    """The checkpoint: a DCP folder, an iteration's folder, or a run's root."""
    origin_hf_dir: Origin
    """The model that training began from: a folder or a Hub id. Its config and tokenizer go into the output."""
    output_dir: Folder
    """Where the Hugging Face folder goes."""
    prefix: str | None = None
    """What the model's names begin with in the checkpoint. The default is the prefix that matches the origin."""
    lora: Literal["adapter", "merge"] | None = None
    """Write LoRA weights as an `adapter` that peft loads, or `merge` them. The default refuses them."""
    lora_alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """LoRA's alpha, for a scale of alpha / rank, where no adapter_config.json lies beside the checkpoint."""
    lora_config: Folder | None = None
    """The trainer's adapter_config.json. Needed for rsLoRA and for alphas that differ by module."""


def _require_lora_choice(options: Options, adapters: list[str], where: Path) -> None:
    if adapters and not options.lora:
        cause = f"it holds unmerged LoRA weights, and the base alone is not the trained model: {some(adapters, 2)}"
        raise Refusal(where, cause, "Pass --lora merge or --lora adapter.")
    if not adapters and (options.lora or options.lora_alpha or options.lora_config):
        raise Refusal(where, "it holds no LoRA weights", "Leave out the --lora options.")


def plan(options: Options) -> Plan:
    save = runs.choose(options.input_dir, options.iteration)
    source, where = save.source(), save.folder
    saved = fsdp.read(save).tensors
    origin = origins.open_model(options.origin_hf_dir)
    target = Target(origin, options.trust_remote_code)

    found = fsdp_model.find(saved, target, options.prefix, where)
    if beside := [name for name in found.match.beside if not options.drops(name)]:
        cause = f"the model is under {found.match.prefix!r}, but these weights lie outside that: {some(beside)}"
        fix = f"{hf_output.RIGHT_ORIGIN} If they are no part of the model, pass --prefix {found.match.prefix!r}."
        raise Refusal(where, cause, fix)
    dropped = [*found.match.beside, *filter(options.drops, found.tensors)]
    tensors = {name: tensor for name, tensor in found.tensors.items() if not options.drops(name)}
    native = set(target.origin.headers) | set(() if found.on_disk else target.require_architecture().in_memory)
    _require_lora_choice(options, lora.found_in(name for name in tensors if name not in native), where)

    filled: list[str] = []
    if options.lora:
        adapted = lora.split(tensors, where)
        settings = fsdp_lora.settings(save, options.lora_alpha, options.lora_config, adapted)
        if options.lora == "adapter":
            fsdp_lora.require_frozen_base(fsdp_model.to_disk(found, adapted.base, target), target, where)
            weights = hf_output.with_dtype(lora.adapter_tensors(adapted), origin, options.dtype)
            files = fsdp_lora.adapter_files(adapted, weights, settings, target)
            return Plan(source, alone(files), hf.FILES, [origin.folder], {"dropped": dropped})

        def frozen(name: str) -> Lazy:
            filled.append(stored := target.require_architecture().disk_name(name))
            if not options.fills(stored):
                fix = "If the trainer saved the adapter alone, add --fill-from-origin '*'"
                raise Refusal(where, f"it lacks {name}, which LoRA factors are to be merged into", fix)
            return hf_output.from_origin([stored], origin, adapted.base, keep_fp8=False)[stored]

        tensors = fsdp_lora.merge(adapted, settings, target, frozen, where)
    fitted = hf_output.fit(
        fsdp_model.to_disk(found, tensors, target), target, options, where, dropped=dropped, filled=filled
    )
    return hf_output.plan(
        replace(fitted, details={"prefix": found.match.prefix} | fitted.details), origin, options, source
    )
