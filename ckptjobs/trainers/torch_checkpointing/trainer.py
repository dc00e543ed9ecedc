"""`torch_checkpointing`'s entry in the registry."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, some
from ckptjobs.formats import safetensors_file, torch_file
from ckptjobs.hf import compare_configs
from ckptjobs.hf.weights import prefixes
from ckptjobs.models.training.adam import Optimizer
from ckptjobs.models.training.state import State
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.fsdp import optimizer
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.torch_checkpointing import metadata
from ckptjobs.trainers.torch_checkpointing.items import Items
from ckptjobs.trainers.torch_checkpointing.metadata import SAFETENSORS, TORCH, ItemFile, Metadata
from ckptjobs.trainers.trainer import Checkpoint, Description, Selection, Trainer

_UNFINISHED = "tmp_"
_DEFAULT_NAME = re.compile(r"([\w-]+)_(0|[1-9][0-9]{0,5})\.pt")
_MODEL_FILE = re.compile(r"model_[0-9]{1,6}\.(pt|safetensors)")


def _files(save: Save, listed: Metadata | None) -> list[ItemFile]:
    """Those that hold tensors. An item that had no resharder is known by its files' default names."""
    files = listed.files() if listed else []
    items, names = {file.item for file in files}, {file.name for file in files}
    for default in filter(None, map(_DEFAULT_NAME.fullmatch, save.names)):
        if default[1] not in items and default[0] not in names:
            files.append(ItemFile(default[1], int(default[2]), default[0]))
    return sorted(file for file in files if file.serialization in (TORCH, SAFETENSORS))


def _missing(folder: Location, files: Sequence[ItemFile]) -> list[str]:
    found = overlapped(storage.exists, [folder / file.name for file in files])
    return [file.name for file, exists in zip(files, found, strict=True) if not exists]


def _is_cut_short(folder: Location, file: ItemFile) -> bool:
    if file.serialization == SAFETENSORS:
        return safetensors_file.is_cut_short(folder / file.name)
    return torch_file.is_cut_short(folder / file.name)


class ItemsCheckpoint(Checkpoint):
    def __init__(self, save: Save) -> None:
        super().__init__(save, "torch_checkpointing")
        self._metadata = Metadata(save.folder) if metadata.FILE in save.names else None
        self._files = _files(save, self._metadata)
        self._of_models = [file for file in self._files if not prefixes.is_trainer_state(file.item)]
        self._of_optimizers = [file for file in self._files if file.item.startswith("optim")]
        self.own_entries = {file.name.partition("/")[0] for file in self._files}
        if missing := _missing(save.folder, self._files):
            raise Refusal(save.folder, f"{metadata.FILE} names files that are missing: {some(missing)}", RESTORE)
        if not self._of_models:
            cause = f"no {metadata.FILE} lists its model, and so nothing says how the ranks' shards fit together"
            raise Refusal(save.folder, cause, "Wait for the save to finish. Or give the model's item a resharder.")

    def _read_state(self) -> State:
        items = Items(self.save.folder, self._of_models, self._metadata)
        return State(items, items.replicas)

    def _with_optimizer(self, prefix: str | None) -> State:
        stored = Items(self.save.folder, self._of_optimizers, self._metadata)
        _, found = optimizer.of_stored(self.state.weights, stored, prefix, self.save.folder)
        return replace(self.state, optimizer=found)

    def read_optimizer(self) -> Optimizer:
        found = self._with_optimizer(prefix=None).optimizer
        assert found is not None
        return found

    def selected(self, selection: Selection) -> State:
        return self._with_optimizer(selection.prefix) if selection.optimizer else self.state

    def describe(self) -> Description:
        return replace(
            super().describe(),
            ranks=self._metadata.ranks if self._metadata else len({file.rank for file in self._files}),
            family=compare_configs.model_type(self.surroundings),
            optimizer_bytes=sum(storage.size_under(self.save.folder / file.name) for file in self._of_optimizers),
        )


class TorchCheckpointing(Trainer):
    name = "torch_checkpointing"

    def weight_files(self, save: Save) -> list[str]:
        """Rank 0 writes the metadata anew with each save, after its own files."""
        models = list(filter(_MODEL_FILE.fullmatch, save.names))
        if metadata.FILE in save.names and (models or metadata.is_in(save.folder)):  # scripts leave such a file too
            return [metadata.FILE, *models]
        return models if "model_0.pt" in models or save.home.name.startswith(_UNFINISHED) else []

    def is_writing(self, save: Save) -> bool:
        """The writer renames the folder once all ranks are done. Without a barrier it writes in place."""
        if not self.recognises(save):
            return False
        if save.home.name.startswith(_UNFINISHED):
            return True
        if metadata.FILE not in save.names and save.previous and storage.exists(save.previous / metadata.FILE):
            return True
        try:
            files = _files(save, Metadata(save.folder) if metadata.FILE in save.names else None)
        except Refusal:
            return True
        models = [file for file in files if not prefixes.is_trainer_state(file.item)]
        if _missing(save.folder, files):
            return True
        return any(overlapped(lambda file: _is_cut_short(save.folder, file), models))

    def read(self, save: Save) -> Checkpoint:
        if save.home.name.startswith(_UNFINISHED):
            raise Refusal(save.home, f"its name still begins with {_UNFINISHED}, so the save did not finish", RESTORE)
        return ItemsCheckpoint(save)


TORCH_CHECKPOINTING = TorchCheckpointing()
