"""A universal checkpoint, which `ds_to_universal` writes: a folder for each parameter, with a file for each slot."""

from collections.abc import Mapping
from math import prod
from typing import Any

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, some
from ckptjobs.formats import torch_file
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE, named_by
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import section
from ckptjobs.trainers.deepspeed.model_file import ModelFile
from ckptjobs.trainers.deepspeed.source import MASTER, OptimizerSource, is_master_of
from ckptjobs.trainers.deepspeed.tags import UNIVERSAL, Tag
from ckptjobs.trainers.deepspeed.zero import steps_in


class Universal(OptimizerSource):
    def __init__(self, tag: Tag, model: ModelFile) -> None:
        self._folder, self._model, self._is_stage_3 = tag.folder / UNIVERSAL, model, tag.is_stage_3
        self._shapes = {name: shape for group in model.groups() for name, shape in group.items()}
        self._folders = model.saved_names()

    def _path(self, name: str, slot: str) -> Location:
        return named_by(self._model.path, f"{UNIVERSAL}/{self._folders[name]}/{slot}.pt")

    def _tensor(self, name: str, slot: str) -> Lazy:
        path, shape = self._path(name, slot), self._shapes[name]
        tree = torch_file.read(path).tree
        tensor = tree.get("param") if isinstance(tree, dict) else tree
        count = prod(shape)
        if isinstance(tensor, Lazy) and tensor.shape == shape:
            return tensor
        # From stage 3 it is flat, and older releases leave some of the ranks' padding at its end.
        if isinstance(tensor, Lazy) and tensor.ndim == 1 and 0 <= tensor.shape[0] - count < self._model.ranks:
            return tensor.narrow(0, 0, count).reshape(*shape)
        raise Refusal(path, f"it holds no tensor of the shape {list(shape)}, which {name} has", RESTORE)

    def tensors(self, slot: str) -> dict[str, Lazy]:
        found = dict(zip(self._shapes, overlapped(lambda name: self._tensor(name, slot), self._shapes), strict=True))
        if slot == MASTER and not self._is_stage_3:
            self._require_own_masters(found)
        return found

    def _require_own_masters(self, masters: Mapping[str, Lazy]) -> None:
        weights = self._model.tensors("module")
        foreign = [
            f"{name}/{MASTER}.pt"
            for name, master in masters.items()
            if name in weights and not is_master_of(master, weights[name], range(prod(master.shape)))
        ]
        if foreign:
            cause = f"the masters in {some(foreign, 3)} do not match the weights in {self._model.path.name}"
            raise Refusal(self._folder, cause, "Convert the checkpoint that ds_to_universal was given.")

    def torch_state_dict(self) -> Mapping[Any, Any]:
        """From stage 3 the file is all that rank 0 saved, and else it has `param_groups` alone."""
        tree = torch_file.read(self._folder / "optimizer_state.pt").tree
        return section(tree, "optimizer_state_dict") if self._is_stage_3 else section(tree)

    def steps(self) -> list[object]:
        paths = filter(storage.exists, (self._path(name, "step") for name in self._shapes))
        return [torch_file.read(path).tree for path in paths] or steps_in(self.torch_state_dict())

    def size(self) -> int:
        return storage.size_under(self._folder)
