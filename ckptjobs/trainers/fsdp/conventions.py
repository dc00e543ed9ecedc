"""The trainers that save a plain state dict, and differ only in what they call their saves.

Each may save through DCP, as safetensors or as one `torch.save` file, and under any prefix.
"""

import re
from dataclasses import dataclass

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, some
from ckptjobs.formats import torch_file
from ckptjobs.storage.location import Location
from ckptjobs.trainers.agreement import section
from ckptjobs.trainers.save import Save

_META = "meta.pt"
_STEP_KEYS = ("global_step", "step", "step_count", "iteration", "iter_num")  # all but the first are Fabric's users'
_ACCELERATES_MODEL = re.compile(r"pytorch_model_fsdp(_[0-9]+|(_[0-9]+)?\.bin)")


@dataclass(frozen=True)
class Convention:
    trainer: str
    save_name: str
    """A regular expression, in which `#` is the iteration."""
    model_folder: str = ""
    last_file: str = ""
    """Written once all else is. Scripts of users' own have the same folder names and never write it, so a save that
    lacks it is unfinished only if the save before has it, or if it has `early_file`."""
    early_file: str = ""
    marker: str = ""
    """A file that is there while the save is being written."""
    link: str = ""
    """A link in the run's folder, which the trainer points at each save once that is finished."""

    @property
    def pattern(self) -> str:
        return self.save_name.replace("#", "([0-9]{1,18})")

    def is_writing(self, save: Save) -> bool:
        names = save.names_at_home
        if self.marker in names:
            return True
        if not self.last_file or self.last_file in names or not re.fullmatch(self.pattern, save.home.name):
            return False
        if self.early_file in names:
            return True
        return bool(names) and save.previous is not None and storage.exists(save.previous / self.last_file)


CONVENTIONS = (
    Convention("slime and MindSpeed-MM", "iter_#", "model"),
    Convention("verl", "global_step_#", "actor"),
    Convention("torchtitan", "step[-_]#"),
    Convention("transformers", "checkpoint-#", "pytorch_model_fsdp_0", "trainer_state.json", "training_args.bin"),
    Convention("accelerate", "checkpoint_#", "pytorch_model_fsdp_0", "random_states_0.pkl"),
    Convention("Lightning", r"(?:.*[-_])?step=#(?:[-_].*)?\.ckpt", last_file=_META, early_file=".metadata"),
    Convention("Composer", r"ep[0-9]+-ba#(?:-rank0\.pt)?", link="latest-rank0.pt"),
    Convention("NeMo Automodel", "epoch_[0-9]+_step_#", "model", marker=".incomplete", link="LATEST"),
    Convention("OLMo-core", "step#", "model_and_optim", ".metadata.json", "train"),
    Convention("torchtune", "dist_epoch_#"),
)


def lightning_step(home: Location) -> int | None:
    """The step that a save of Lightning's states, be it one file or a folder. A save of Fabric's has any name."""
    path = home if home.suffix == ".ckpt" and storage.is_file(home) else home / _META
    if not storage.is_file(path):
        return None
    try:
        saved = section(torch_file.read(path).tree)
    except Refusal:  # it is being written, or is not Lightning's
        return None
    steps = (saved.get(key) for key in _STEP_KEYS)
    return next((step for step in steps if type(step) is int and 0 <= step < 10**18), None)


def require_one_model(save: Save) -> None:
    """accelerate numbers the models that it was given, such as a policy and its reference."""
    models = list(filter(_ACCELERATES_MODEL.fullmatch, save.names_at_home))
    if len(models) > 1:
        raise Refusal(save.home, f"it holds several models: {some(models)}", "Name one of them as the input.")
