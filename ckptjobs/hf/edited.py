"""An origin whose config a run has changed without saving it, as peft's runs do."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ckptjobs.engine.plan import File, json_file
from ckptjobs.hf.file_names import CONFIG
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy


class EditedModel(ModelFolder):
    def __init__(self, model: ModelFolder, config: dict[str, Any], names: Mapping[str, str] | None = None) -> None:
        """`names` has each tensor that stays, with its new name. By default all stay."""
        super().__init__(model.folder, model.name, is_saved_by_trainer=model.is_saved_by_trainer)
        self.address, self.commit, self.config = model.address, model.commit, config
        self._model, self._names = model, names

    def _renamed(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        if self._names is None:
            return dict(tensors)
        return {new: tensors[old] for old, new in self._names.items() if old in tensors}

    @cached_property
    def headers(self) -> Mapping[str, Lazy]:
        return self._renamed(self._model.headers)

    @cached_property
    def tensors(self) -> dict[str, Lazy]:
        return self._renamed(self._model.tensors)

    def config_file(self) -> File:
        return json_file(CONFIG, self.config)

    def side_files(self) -> dict[str, Location]:
        return self._model.side_files()
