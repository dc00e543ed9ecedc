"""SwissArmyTransformer's entry in the registry."""

from ckptjobs import storage
from ckptjobs.formats import torch_file
from ckptjobs.models.training.state import State
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.deepspeed.model_file import is_deepspeeds
from ckptjobs.trainers.sat import files, model
from ckptjobs.trainers.save import LATEST, Save
from ckptjobs.trainers.trainer import Description, OwnNamesOnly, Trainer


class SatCheckpoint(OwnNamesOnly):
    def __init__(self, save: Save) -> None:
        super().__init__(save, "sat")
        self.files, self.layout = model.read(save)

    def _read_state(self) -> State:
        return model.state(self.layout, self.save.folder)

    def describe(self) -> Description:
        folder = self.save.folder
        inside = torch_file.leaves([tree.get("optimizer") for tree in self.files.trees], folder)
        beside = [folder / name for name in self.save.names if name.endswith("_optim_states.pt")]
        size = sum(leaf.nbytes for _, leaf in inside if isinstance(leaf, Lazy)) + sum(map(storage.size_under, beside))
        layout = self.layout
        return Description(self.format, self.state.weights, layout.tp, pp=1, family=layout.family, optimizer_bytes=size)


class Sat(Trainer):
    name = "SAT"
    save_names = ("([0-9]{1,18})",)
    trackers = (LATEST,)
    needs_tracker = True

    def job_for(self, save: Save, has_origin: bool = True) -> str:
        return "sat-reshard"

    def weight_files(self, save: Save) -> list[str]:
        return list(filter(files.RANK_FILE.fullmatch, save.names))

    def recognises(self, save: Save) -> bool:
        """DeepSpeed gives any model's file this name."""
        names = self.weight_files(save)
        if not names:
            return False
        tree = torch_file.read(save.folder / names[0]).tree
        return not is_deepspeeds(tree) or files.has_sats_names(tree)

    def read(self, save: Save) -> SatCheckpoint:
        return SatCheckpoint(save)


SAT = Sat()
