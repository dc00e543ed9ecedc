"""Whatever an FSDP trainer saved, told apart by its files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ckptjobs.core.lazy import Lazy
from ckptjobs.formats import dcp, dcp_safetensors
from ckptjobs.trainers.fsdp import rank_files as verl
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.runs import Save


@dataclass(frozen=True)
class Checkpoint:
    format: str
    ranks: int
    tensors: Mapping[str, Lazy]
    """Under the trainer's names, with its optimizer's where they share a folder."""
    copies: Mapping[str, list[Lazy]] = field(default_factory=dict)

    @cached_property
    def headers(self) -> Mapping[str, Lazy | dcp.Header]:
        """Dtypes and shapes, without looking at any chunk."""
        saved = self.tensors
        return {name: saved.header(name) for name in saved} if isinstance(saved, dcp.Checkpoint) else saved


def read(save: Save) -> Checkpoint:
    folder = save.folder
    if verl.world_sizes(save.names):
        found = verl.read(folder, save.names)
        return Checkpoint("verl", found.ranks, found.tensors, found.copies)
    if not dcp.index_files(folder):
        if ranks := dcp_safetensors.ranks_in(save.names):
            return Checkpoint("dcp-safetensors", max(ranks), dcp_safetensors.read(folder, save.names))
        if consolidated := hf.read_weights(folder):
            return Checkpoint("safetensors", 1, consolidated)
    tensors = dcp.Checkpoint(folder)
    return Checkpoint("dcp", tensors.writers, tensors)
