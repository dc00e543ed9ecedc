"""A Hugging Face folder as an input: a whole model, or a peft adapter."""

import re

from ckptjobs.formats import dcp_safetensors, safetensors_file, torch_file
from ckptjobs.trainers.huggingface import folder, matching, precision, run_settings
from ckptjobs.trainers.huggingface.matching import Found
from ckptjobs.trainers.huggingface.origin import Origin
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.state import State
from ckptjobs.trainers.trainer import Checkpoint, Description, Selection, Trainer

_WEIGHT_FILE = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_SHARD = re.compile(r"(pytorch_)?model-[0-9]+-of-[0-9]+\.(safetensors|bin)")


class ModelFolder(Checkpoint):
    def __init__(self, save: Save) -> None:
        self._model = folder.Model(save.folder)
        super().__init__(save, "hf", State(self._model.require_tensors("there is nothing to read")))

    def describe(self) -> Description:
        return Description(self.format, self.state.weights, family=run_settings.model_type(self.surroundings))

    def find_model(self, origin: Origin, selection: Selection) -> Found:
        state = self.selected(selection)
        if selection.dequantize and folder.CONFIG in self.save.names:
            state = State(precision.dequantized(state.weights, self._model))
        if origin.folder == self.save.folder:
            return Found(state)
        return matching.find(state, origin, selection.prefix, self.save.folder)


class HuggingFace(Trainer):
    name = "Hugging Face"

    def weight_files(self, save: Save) -> list[str]:
        return list(filter(_WEIGHT_FILE.fullmatch, save.names))

    def is_writing(self, save: Save) -> bool:
        """Files are written in place, and the index of several comes last."""
        if "trainer_state.json" in save.names or dcp_safetensors.shards_among(save.names):
            return False
        if folder.WEIGHTS in save.names:
            return safetensors_file.is_cut_short(save.folder / folder.WEIGHTS)
        if folder.PICKLED_WEIGHTS in save.names:
            return torch_file.is_cut_short(save.folder / folder.PICKLED_WEIGHTS)
        return any(map(_SHARD.fullmatch, save.names)) and not folder.has_weights(save.names)

    def recognises(self, save: Save) -> bool:
        return folder.has_weights(save.names) or folder.ADAPTER_WEIGHTS in save.names

    def read(self, save: Save) -> Checkpoint:
        if folder.ADAPTER_WEIGHTS in save.names and not folder.has_weights(save.names):
            return Checkpoint(save, "peft", State(safetensors_file.read(save.folder / folder.ADAPTER_WEIGHTS).tensors))
        return ModelFolder(save)


HUGGING_FACE = HuggingFace()
