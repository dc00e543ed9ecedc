"""Convert any checkpoint that we know to Hugging Face's, Megatron's or DCP's layout, in one pass."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import model_validator
from typing_extensions import Self

from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import Flags, Folder, IterationOption, ModelName
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert, sources
from ckptjobs.pipeline.options import Conversion, ToAnyTarget
from ckptjobs.targets.registry import TARGETS, ModelTarget, require_suitable


class Options(ToAnyTarget):
    example = "runs/dense hf/dense --origin-hf-dir Qwen/Qwen3-8B --dtype bfloat16"
    short_form = ("input_dir", "output_dir")

    input_dir: Annotated[Folder, Flags(("--load",))]
    """The checkpoint: a run's folder, one save, or a model's Hub id."""
    output_dir: Folder
    """Where the result goes."""
    origin_hf_dir: Annotated[ModelName | None, Flags(("--hf-checkpoint",))] = None
    """The Hugging Face model that training began from: a folder or a Hub id. It gives the names, config and tokenizer.
    The default is the config that the trainer saved beside the weights."""
    to: ModelTarget = "hf"
    """What to write: hf, megatron or dcp."""
    iteration: Annotated[IterationOption | None, Flags(("--ckpt-step",))] = None
    """Which iteration of a run to take, or the Trainer's `best` or `final` model. The default is the one that the
    run's tracker names, else the newest finished one."""

    @classmethod
    def takes_target_tp(cls, given: Mapping[str, object]) -> bool:
        return str(given.get("to")).lower() == "megatron"

    @model_validator(mode="after")
    def _suits_the_target(self) -> Self:
        require_suitable(self, TARGETS[self.to])
        if self.lora == "adapter" and not TARGETS[self.to].is_served:
            raise Refusal("--lora", "an adapter can be written only for Hugging Face", "Pass --lora merge.")
        return self


def plan(options: Options) -> Plan:
    conversion = Conversion.of_job(options)
    return convert.plan([sources.open_input(conversion)], conversion, TARGETS[options.to])
