"""One module for each job: an `Options` class, and `plan(options)`.

A job whose work is not a plan of files has `run(options, context)` instead.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptjobs.core.options import JobOptions
    from ckptjobs.engine.execute import Context
    from ckptjobs.engine.receipt import Receipt

JOBS = {
    "convert": "any checkpoint to Hugging Face, Megatron or DCP; the input is recognised",
    "average": "the weighted mean of several checkpoints, or of a run's last saves",
    "migrate": "a run with its optimizer to other degrees or another trainer",
    "fsdp-to-hf": "an FSDP or DCP checkpoint to a Hugging Face folder",
    "deepspeed-to-hf": "a DeepSpeed checkpoint to a Hugging Face folder",
    "megatron-to-hf": "a Megatron checkpoint to a Hugging Face folder",
    "hf-to-megatron": "a Hugging Face folder to a Megatron checkpoint",
    "hf-to-dcp": "a Hugging Face folder to a DCP checkpoint",
    "megatron-reshard": "a Megatron checkpoint to other parallel degrees or its other format",
    "sat-reshard": "a SAT checkpoint to another tensor-parallel degree",
    "permute-qkv": "a Megatron-LLM checkpoint to the other rotary layout",
    "broadcast-load": "load a DCP checkpoint on rank 0 and hand each rank its shard",
}


def module_name(job: str) -> str:
    return f"{__name__}.{job.replace('-', '_')}"


def options_of(job: str) -> "type[JobOptions]":
    options: type[JobOptions] = import_module(module_name(job)).Options
    return options


def run(job: str, options: "JobOptions", context: "Context | None" = None) -> "Receipt | None":
    from ckptjobs.engine.execute import Context, execute

    module, context = import_module(module_name(job)), context or Context()
    if hasattr(module, "run"):
        receipt: Receipt | None = module.run(options, context)
        return receipt
    return execute(job, options, lambda: module.plan(options), context)
