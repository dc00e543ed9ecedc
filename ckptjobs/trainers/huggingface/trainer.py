"""A Hugging Face folder as an input: a whole model, or a peft adapter."""

import re

from ckptjobs.formats import dcp_safetensors, safetensors_file, torch_file
from ckptjobs.hf import compare_configs, file_names, folder
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.quantization import dequantizing
from ckptjobs.hf.weights import matching
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models.training.state import State, Tensors
from ckptjobs.trainers.huggingface import adapter_folder
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.trainer import Checkpoint, Description, Selection, Trainer

_WEIGHT_FILE = re.compile(r".*\.safetensors|(pytorch_model.*|adapter_model)\.bin")
_SHARD = re.compile(r"(pytorch_)?model-[0-9]+-of-[0-9]+\.(safetensors|bin)")


class ModelCheckpoint(Checkpoint):
    def __init__(self, save: Save, headers: Tensors | None = None) -> None:
        """`headers` stand for weights that are not at hand, and can only be described."""
        self._model = folder.ModelFolder(save.folder)
        super().__init__(save, "hf", State(headers or self._model.require_tensors("there is nothing to read")))

    def describe(self) -> Description:
        return Description(self.format, self.state.weights, family=compare_configs.model_type(self.surroundings))

    def find_model(self, origin: Origin, selection: Selection) -> Found:
        state = self.selected(selection)
        is_the_origin = origin.folder == self.save.folder
        if file_names.CONFIG in self.save.names:
            own = origin if is_the_origin else Origin(self._model, origin.trust_remote_code)
            if selection.dequantize or not origin.model.quantized or dequantizing.is_quantized_otherwise(own, origin):
                state = State(dequantizing.dequantized(state.weights, own, selection.dtype))
        if is_the_origin:
            return Found(state)
        return matching.find(state, origin, selection.prefix, self.save.folder)


class HuggingFace(Trainer):
    name = "Hugging Face"
    tensor_files = (r".*\.(safetensors|bin)",)
    index_files = (r".*(config|\.index)\.json",)
    side_files = (file_names.NEEDED.pattern,)
    part_folders = (r"huggingface|\.hf_metadata|tokenizer",)

    def weight_files(self, save: Save) -> list[str]:
        return self.files_at_the_top(save) or self._named_adapters(save)

    def files_at_the_top(self, save: Save) -> list[str]:
        return list(filter(_WEIGHT_FILE.fullmatch, save.names))

    def _named_adapters(self, save: Save) -> list[str]:
        """The subfolders of a run, and those of another trainer's save, are something else."""
        if any(adapter_folder.is_save_name(name, save) for name in save.names):
            return []
        if any(trainer.weight_files(save) for trainer in save.trainers if trainer is not self):
            return []
        return adapter_folder.named_files(save)

    def is_writing(self, save: Save) -> bool:
        """Files are written in place, and the index of several comes last."""
        if "trainer_state.json" in save.names or dcp_safetensors.shards_among(save.names):
            return False
        adapter = adapter_folder.file_among(save.names)
        if adapter and not folder.has_weights(save.names):
            is_cut_short = torch_file.is_cut_short if adapter.endswith(".bin") else safetensors_file.is_cut_short
            return is_cut_short(save.folder / adapter)
        if file_names.WEIGHTS in save.names:
            return safetensors_file.is_cut_short(save.folder / file_names.WEIGHTS)
        if file_names.PICKLED_WEIGHTS in save.names:
            return torch_file.is_cut_short(save.folder / file_names.PICKLED_WEIGHTS)
        return any(map(_SHARD.fullmatch, save.names)) and not folder.has_weights(save.names)

    def recognises(self, save: Save) -> bool:
        if save.is_file:
            return save.folder.name in adapter_folder.FILES
        return bool(
            folder.has_weights(save.names) or adapter_folder.file_among(save.names) or self._named_adapters(save)
        )

    def read(self, save: Save) -> Checkpoint:
        if folder.has_weights(save.names):
            base = ModelCheckpoint(save)
            return adapter_folder.AdapterFolder(save, base) if adapter_folder.file_among(save.names) else base
        return adapter_folder.AdapterFolder(save, None) if self.recognises(save) else ModelCheckpoint(save)


HUGGING_FACE = HuggingFace()
