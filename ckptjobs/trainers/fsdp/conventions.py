"""The trainers that save transformers' own names, and differ only in what they call their saves.

Each may save through DCP, as safetensors or as one `torch.save` file, and under any prefix.
"""

import re
from dataclasses import dataclass

from ckptjobs.core import storage
from ckptjobs.trainers.save import Save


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
    Convention("Lightning", r"(?:.*[-_])?step=#(?:[-_].*)?\.ckpt", last_file="meta.pt"),
    Convention("Composer", r"ep[0-9]+-ba#(?:-rank0\.pt)?"),
    Convention("NeMo Automodel", "epoch_[0-9]+_step_#", "model", marker=".incomplete"),
)
