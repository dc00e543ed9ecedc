"""A folder that peft saved: the adapter at its top or in a subfolder with its name, and perhaps the base beside it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.engine import receipt
from ckptjobs.formats import safetensors_file, torch_file
from ckptjobs.hf import file_names
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.weights import adapter_config, matching
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models.training.state import State
from ckptjobs.storage.location import Location, absolute
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.trainer import Checkpoint, Selection

FILES = (file_names.ADAPTER_WEIGHTS, "adapter_model.bin")
"""In peft's order of preference."""

_TRAINER_STATE = "trainer_state.json"
_OF_A_WHOLE_SAVE = {_TRAINER_STATE, "training_args.bin", "tokenizer_config.json"}


def file_among(names: Sequence[str]) -> str | None:
    return next((name for name in FILES if name in names), None)


def is_save_name(name: str, save: Save) -> bool:
    return any(re.fullmatch(pattern, name) for trainer in save.trainers for pattern in trainer.save_names)


def named_files(save: Save) -> list[str]:
    """Such as `sft/adapter_model.safetensors`. Other saves and our own outputs are no part of this one."""
    found = []
    for subfolder in sorted(save.names, key=natural):
        if "." not in subfolder and not is_save_name(subfolder, save):
            names = storage.names(save.folder / subfolder)
            file = file_among(names)
            if file and _TRAINER_STATE not in names and receipt.NAME not in names:
                found.append(f"{subfolder}/{file}")
    return found


def _only_file(save: Save) -> Location:
    if save.is_file:
        return save.folder
    at_the_top = file_among(save.names)
    files = [at_the_top, *named_files(save)] if at_the_top else named_files(save)
    if len(files) > 1:
        fix = f"Name the one to convert as the input, as in {save.folder / files[0]}"
        raise Refusal(save.folder, f"it holds several adapters: {some(files, 20)}", fix)
    return save.folder / files[0]


def _surroundings(file: Location, save: Save) -> list[Location]:
    """A named adapter's subfolder has its config alone. The run's tokenizer is in the folder above."""
    home = file.parent
    folders = [home, *(path for path in save.surroundings if path != file)]
    above = absolute(home).parent
    is_bare = {*storage.names(home)} <= {*FILES, file_names.ADAPTER_CONFIG} and not is_save_name(home.name, save)
    if (
        is_bare
        and above not in map(absolute, folders)
        and any(storage.exists(above / name) for name in _OF_A_WHOLE_SAVE)
    ):
        folders.append(above)
    return list(dict.fromkeys(folders))


def _read(path: Location) -> dict[str, Lazy]:
    if path.suffix == ".safetensors":
        return dict(safetensors_file.read(path).tensors)
    found = torch_file.read(path).tree
    if not isinstance(found, dict) or not all(type(k) is str and isinstance(t, Lazy) for k, t in found.items()):
        raise Refusal(path, "it is not a flat dict of tensors", "Save the adapter with peft's save_pretrained.")
    return found


class AdapterFolder(Checkpoint):
    def __init__(self, save: Save, base: Checkpoint | None) -> None:
        """`base` is the model in the same folder, which transformers loads with the adapter applied."""
        self.file = _only_file(save)
        self._adapter, self._base = _read(self.file), base
        if not self._adapter:
            fix = "Under DeepSpeed or FSDP, gather the weights before saving, or convert the trainer's own checkpoint."
            raise Refusal(self.file, "it holds no tensors", fix)
        super().__init__(save, "peft", State({**base.state.weights, **self._adapter} if base else self._adapter))
        self.surroundings = _surroundings(self.file, save)
        adapter_config.require_lora_in(self.file.parent)

    def find_model(self, origin: Origin, selection: Selection) -> Found:
        self.selected(selection)  # refuses to go without an optimizer that was asked for
        found = matching.find(State(self._adapter), origin, selection.prefix, self.save.folder)
        if self._base is None or storage.real(origin.folder) == storage.real(self.save.folder):
            return found
        base = self._base.find_model(origin, replace(selection, prefix=None, dequantize=True))
        return replace(found, base=base.to_disk(base.state, origin).weights, beside=[*found.beside, *base.beside])
