"""What stands in for the origin of a run that has none: a config that was worked out."""

from collections.abc import Mapping
from typing import Any

from ckptjobs.engine.plan import File, json_file
from ckptjobs.hf.file_names import CONFIG
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.tokenizer import TOKEN_IDS, Tokenizer
from ckptjobs.hf.version_4_keys import in_version_4
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy


class DerivedModel(ModelFolder):
    def __init__(
        self, config: Mapping[str, Any], headers: Mapping[str, Lazy], tokenizer: Tokenizer | None, save: Location
    ) -> None:
        """`headers` are the tensors that the config calls for. A class's own token ids would be wrong, so none stay."""
        super().__init__(tokenizer.folder if tokenizer else save / "tokenizer", is_saved_by_trainer=True)
        self.name = f"the config that was worked out for {save}"
        ids = tokenizer.special_ids() if tokenizer else dict.fromkeys(TOKEN_IDS)
        ids = {name: config.get(name, token) for name, token in ids.items()}
        self.config = {**config, **in_version_4(config), **ids}
        self.headers = headers
        self.tensors = {}

    def config_file(self) -> File:
        return json_file(CONFIG, self.config)

    def side_files(self) -> dict[str, Location]:
        return {}
