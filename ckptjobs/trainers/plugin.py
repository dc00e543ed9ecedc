"""All that a package needs to add a trainer, and all that it may rely on. See docs/adding-a-trainer.md."""

from collections.abc import Mapping
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.formats import safetensors_file, torch_file
from ckptjobs.models.training.state import State
from ckptjobs.storage import read_bytes
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy, join
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.trainer import Checkpoint, Trainer

__all__ = ["Checkpoint", "Refusal", "Save", "State", "Trainer", "join", "read_bytes", "read_safetensors", "read_torch"]


def read_safetensors(path: Location) -> Mapping[str, Lazy]:
    """The file's tensors, from its header alone."""
    return safetensors_file.read(path).tensors


def read_torch(path: Location) -> Any:
    """What `torch.save` wrote, with lazy tensors. None of its code runs."""
    return torch_file.read(path).tree
