"""FSDP's saves: a DCP folder, DCP as safetensors, or a `torch.save` file for each rank."""

import re

from ckptjobs import storage
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.receipt import Iteration
from ckptjobs.formats import dcp, dcp_safetensors
from ckptjobs.hf import compare_configs
from ckptjobs.hf.weights import prefixes
from ckptjobs.models.training.adam import Optimizer
from ckptjobs.models.training.state import Replica, State
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.trainers.fsdp import optimizer, rank_files
from ckptjobs.trainers.fsdp.conventions import CONVENTIONS, lightning_step, require_one_model
from ckptjobs.trainers.megatron.trainer import MEGATRON
from ckptjobs.trainers.save import TRACKER, Save
from ckptjobs.trainers.trainer import Checkpoint, Description, Selection, Trainer


class FsdpCheckpoint(Checkpoint):
    """Its state has the optimizer's tensors too, where they share a folder with the model's."""

    def __init__(self, save: Save, format: str, state: State, ranks: int) -> None:
        super().__init__(save, format, state)
        self.ranks = ranks

    def describe(self) -> Description:
        weights, save = self.state.weights, self.save
        headers = weights.headers() if isinstance(weights, dcp.Contents) else weights
        beside = [save.folder / name for name in save.names if name.startswith("optim_world_size_")]
        beside += [save.home / name for name in save.names_at_home if name == "optim" or name.startswith("optimizer")]
        return Description(
            self.format,
            {name: header for name, header in headers.items() if not prefixes.is_trainer_state(name)},
            ranks=self.ranks,
            family=compare_configs.model_type(self.surroundings),
            optimizer_bytes=prefixes.optimizer_bytes(headers) + sum(map(storage.size_under, beside)),
        )

    def read_optimizer(self) -> Optimizer:
        return optimizer.read(self.state.weights, self.save, prefix=None)[1]

    def selected(self, selection: Selection) -> State:
        if not selection.optimizer:
            return self.state
        weights, adam = optimizer.read(self.state.weights, self.save, selection.prefix)
        return State(weights, self.state.replicas, adam)


class Fsdp(Trainer):
    name = "FSDP"
    save_names = tuple(convention.pattern for convention in CONVENTIONS)
    model_folders = tuple(dict.fromkeys(filter(None, (convention.model_folder for convention in CONVENTIONS))))
    trackers = (TRACKER,)
    links = tuple(convention.link for convention in CONVENTIONS if convention.link)
    tensor_files = (r".*\.distcp",)
    index_files = (r".*(\.metadata|metadata\.json)",)
    side_files = tuple(re.escape(convention.last_file) for convention in CONVENTIONS if convention.last_file)
    part_folders = (r"optim|optimizer(_[0-9]+)?",)

    def weight_files(self, save: Save) -> list[str]:
        return rank_files.among(save.names) + dcp_safetensors.shards_among(save.names)

    def is_writing(self, save: Save) -> bool:
        if rank_files.some_are_missing(save.names):
            return True
        return any(convention.is_writing(save) for convention in CONVENTIONS)

    def iteration_inside(self, home: Location) -> Iteration | None:
        """Lightning's users name their saves after any metric, and `last.ckpt` may be the newest."""
        return lightning_step(home)

    def recognises(self, save: Save) -> bool:
        return bool(self.weight_files(save)) or (dcp.is_among(save.names) and not MEGATRON.recognises(save))

    def read(self, save: Save) -> Checkpoint:
        folder = save.folder
        if markers := [convention.marker for convention in CONVENTIONS if convention.marker in save.names_at_home]:
            raise Refusal(save.home, f"it still holds {markers[0]}, so the save did not finish", RESTORE)
        require_one_model(save)
        if rank_files.among(save.names):
            state, ranks = rank_files.read(folder, save.names)
            return FsdpCheckpoint(save, "verl", state, ranks)
        if dcp_safetensors.shards_among(save.names) and not dcp.index_names(save.names):
            tensors, replicas = dcp_safetensors.read(folder, save.names)
            state = State(tensors, [Replica(*replica) for replica in replicas])
            return FsdpCheckpoint(save, "dcp-safetensors", state, dcp_safetensors.rank_count(save.names))
        contents = dcp.Contents(folder)
        state = State(contents, [Replica(*replica) for replica in contents.replicas()])
        return FsdpCheckpoint(save, "dcp", state, contents.writers)


FSDP = Fsdp()
