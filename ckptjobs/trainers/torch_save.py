"""A whole checkpoint in one file: a bare state dict, or Lightning's, Composer's or accelerate's."""

from ckptjobs.core.errors import Refusal
from ckptjobs.formats import safetensors_file, torch_file
from ckptjobs.hf.weights import prefixes
from ckptjobs.models.training.state import State
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import dotted
from ckptjobs.trainers.fsdp.conventions import require_one_model
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.trainer import Checkpoint, Description, Trainer

_ACCELERATE_FILE = "pytorch_model_fsdp.bin"


def _file_of(save: Save) -> Location:
    return save.folder if save.is_file else save.folder / _ACCELERATE_FILE


class _OneFile(Checkpoint):
    def __init__(self, save: Save, format: str, state: State) -> None:
        super().__init__(save, format, state)
        if save.is_file and save.folder.suffix in (".safetensors", ".bin"):  # as the files inside a save are named
            self.surroundings = list(dict.fromkeys([save.folder, save.folder.parent, *save.surroundings]))

    def describe(self) -> Description:
        optimizer_bytes = prefixes.optimizer_bytes(self.state.weights)
        return Description(self.format, super().describe().model, optimizer_bytes=optimizer_bytes)


class TorchSave(Trainer):
    name = "torch.save"
    tensor_files = (r".*\.(pt|pth|ckpt)",)

    def weight_files(self, save: Save) -> list[str]:
        return [name for name in save.names if name == _ACCELERATE_FILE]

    def recognises(self, save: Save) -> bool:
        return save.is_file or _ACCELERATE_FILE in save.names

    def is_writing(self, save: Save) -> bool:
        reader = safetensors_file if save.folder.suffix == ".safetensors" else torch_file
        return self.recognises(save) and reader.is_cut_short(_file_of(save))

    def read(self, save: Save) -> Checkpoint:
        """Nested keys are joined by dots, as DCP joins them."""
        require_one_model(save)
        path, tensors = _file_of(save), dict[str, Lazy]()
        if path.suffix == ".safetensors":
            return _OneFile(save, "safetensors", State(safetensors_file.read(path).tensors))
        for keys, value in torch_file.leaves(torch_file.read(path).tree, path):
            name = dotted(keys)
            if isinstance(value, Lazy) and tensors.setdefault(name, value) is not value:
                raise Refusal(path, f"it holds two tensors under the name {name}", "Save the model's state dict alone.")
            if torch_file.subclass_of(value) and not prefixes.is_trainer_state(name):
                raise torch_file.unknown_class(path, name, value)
        if not tensors:
            raise Refusal(path, "it holds no state dict", "Save `model.state_dict()`, not the model itself.")
        return _OneFile(save, "torch", State(tensors))


TORCH_SAVE = TorchSave()
