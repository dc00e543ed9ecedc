"""The formats that `--to` can name."""

from typing import Annotated

from pydantic import AfterValidator

from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import JobOptions, flag
from ckptjobs.pipeline.target import Target
from ckptjobs.targets.dcp import DCP
from ckptjobs.targets.deepspeed import UNIVERSAL_CHECKPOINT
from ckptjobs.targets.huggingface import HUGGING_FACE_FOLDER
from ckptjobs.targets.megatron.target import MEGATRON_CHECKPOINT
from ckptjobs.trainers.registry import TRAINERS

TARGETS: dict[str, Target] = {
    target.name: target for target in (HUGGING_FACE_FOLDER, MEGATRON_CHECKPOINT, DCP, UNIVERSAL_CHECKPOINT)
}


def _one_of(name: str, *, with_optimizer: bool) -> str:
    names = [
        key
        for key, target in TARGETS.items()
        if (target.takes_optimizer if with_optimizer else target.takes_weights_alone)
    ]
    if name.lower() not in names:
        raise ValueError(f"the targets are {', '.join(names)}")
    return name.lower()


ModelTarget = Annotated[str, AfterValidator(lambda name: _one_of(name, with_optimizer=False))]
RunTarget = Annotated[str, AfterValidator(lambda name: _one_of(name, with_optimizer=True))]


def require_suitable(options: JobOptions, target: Target) -> None:
    """Refuse another target's options. Those that a source may need too are checked once it is known."""
    allowed = target.options.union(*(trainer.options for trainer in TRAINERS))
    for other in TARGETS.values():
        for name in options.given(sorted(other.options - allowed, reverse=True)):
            cause = f"this option is for --to {other.name}, and the output is {target.description}"
            raise Refusal(flag(name), cause, f"Leave it out, or pass --to {other.name}.")
