"""Convert a Megatron checkpoint to a Hugging Face folder. Megatron's own flags are accepted too, and checked."""

from typing import Annotated

from pydantic import model_validator
from typing_extensions import Self

from ckptjobs.core.options import Flags, Folder, IterationOption, ModelName
from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline import convert, sources
from ckptjobs.pipeline.options import Conversion, Exporting, FromMegatron
from ckptjobs.targets.huggingface import HUGGING_FACE_FOLDER
from ckptjobs.trainers.megatron.trainer import MEGATRON


class Options(FromMegatron, Exporting):
    example = "--input-dir runs/dense --origin-hf-dir Qwen/Qwen3-8B --output-dir hf/dense"

    input_dir: Annotated[Folder, Flags(("--load",))]
    """The checkpoint: a run's folder, where the tracker decides, or one iteration's."""
    origin_hf_dir: Annotated[ModelName | None, Flags(("--hf-checkpoint",))] = None
    """The model that training began from: a folder or a Hub id. Its config and tokenizer go into the output.
    Without one, the config is worked out from the run's own arguments."""
    output_dir: Folder | None = None
    """Where the Hugging Face folder goes. Only --check-same can do without."""
    iteration: Annotated[IterationOption | None, Flags(("--ckpt-step",))] = None
    """Which iteration of a run to take. The default is the one that its tracker names."""
    check_same: bool = False
    """Compare with the origin's weights first. If any differ, list them, write nothing and exit with 1."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.output_dir is None and not self.check_same:
            raise ValueError("--output-dir is required, unless --check-same is all that you want")
        return self


def plan(options: Options) -> Plan:
    conversion = Conversion.of_job(options)
    return convert.plan([sources.open_input(conversion, [MEGATRON])], conversion, HUGGING_FACE_FOLDER)
