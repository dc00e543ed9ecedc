"""Finding a Hugging Face model by what the user called it."""

import re
from pathlib import Path

from ckptjobs.core.errors import Refusal
from ckptjobs.trainers.huggingface.folder import CONFIG, Model


def open_model(name: str | Path) -> Model:
    """A folder, or else a Hub id."""
    if Path(name).is_dir():
        return Model(Path(name))
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(name).exists():
        from ckptjobs.trainers.huggingface.hub import HubModel

        return HubModel(name)
    cause = "this is a file" if Path(name).exists() else "there is no such folder"
    raise Refusal(name, cause, f"Name the folder that holds the model's {CONFIG}.")
