"""The trainers that we know. Nothing else tells formats apart."""

from collections.abc import Sequence

from ckptjobs.core.errors import Refusal, some
from ckptjobs.trainers import entry_points
from ckptjobs.trainers.deepspeed.trainer import DEEPSPEED
from ckptjobs.trainers.fsdp.trainer import FSDP
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.megatron.trainer import MEGATRON
from ckptjobs.trainers.megatron_llm.trainer import MEGATRON_LLM
from ckptjobs.trainers.sat.trainer import SAT
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.torch_checkpointing.trainer import TORCH_CHECKPOINTING
from ckptjobs.trainers.torch_save import TORCH_SAVE
from ckptjobs.trainers.trainer import Trainer

TRAINERS: list[Trainer] = [
    *entry_points.installed(),
    *(DEEPSPEED, SAT, MEGATRON, MEGATRON_LLM, FSDP),
    *(HUGGING_FACE, TORCH_CHECKPOINTING, TORCH_SAVE),
]
"""The first that recognises a save has it. Other trainers leave files like the last three's beside their own."""


def detect(save: Save) -> Trainer | None:
    return next((trainer for trainer in TRAINERS if trainer.recognises(save)), None)


def trainer_of(save: Save, accepted: Sequence[Trainer] = ()) -> Trainer:
    """The trainer that saved this. A job that reads only the `accepted` ones refuses others, and names their job."""
    for trainer in accepted:
        if trainer.recognises(save):
            return trainer
    found = detect(save)
    if found and accepted:
        cause = f"this checkpoint is {found.name}'s, and this job reads {accepted[0].name}'s"
        raise Refusal(save.folder, cause, f"Use `ckptjobs {found.job_for(save)}`.")
    if found:
        return found
    if accepted:
        return accepted[0]  # its reader says best what is missing
    raise unknown(save)


def unknown(save: Save) -> Refusal:
    cause = f"this is no checkpoint that we know: it holds {some(save.names, 8) or 'nothing'}"
    known = ", ".join(trainer.name for trainer in TRAINERS)
    return Refusal(save.folder, cause, f"Name a run's folder or one finished save. We read those of {known}.")
