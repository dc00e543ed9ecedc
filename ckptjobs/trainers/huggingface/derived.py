"""What stands in for the origin of a run that has none: a config that was worked out, and any tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptjobs.core import storage
from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.plan import File, json_file
from ckptjobs.core.sources import read_json
from ckptjobs.core.stored import whole_file
from ckptjobs.trainers.huggingface import run_settings
from ckptjobs.trainers.huggingface.folder import CONFIG, Model
from ckptjobs.trainers.huggingface.spellings import in_version_4

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names = run_settings.tokenizer_names(folder)
        if not run_settings.has_vocabulary(self.names):
            fix = "Name the folder in which save_pretrained wrote it, with tokenizer.json or tokenizer.model."
            raise Refusal(folder, "it holds no tokenizer", fix)
        self.ids = self._ids()
        """By each token's text. Empty where only SentencePiece could read them."""

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if name in self.names else {}

    def _ids(self) -> dict[str, int]:
        fast = self._json("tokenizer.json")
        try:
            vocabulary = fast["model"]["vocab"] if fast else self._json("vocab.json")
            if isinstance(vocabulary, list):  # of [text, score], as Unigram has it
                vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
            added = {token["content"]: token["id"] for token in fast.get("added_tokens", ())}
            ids = {**vocabulary, **self._json("added_tokens.json"), **added} if vocabulary else {}
            return {text: int(number) for text, number in ids.items()}
        except (LookupError, TypeError, ValueError, OverflowError):
            cause = "its vocabulary is not a table of tokens and their ids"
            raise Refusal(self.folder, cause, "Save the tokenizer again with save_pretrained.") from None

    @property
    def size(self) -> int | None:
        return max(self.ids.values()) + 1 if self.ids else None

    def special_ids(self) -> dict[str, int | None]:
        """As a config has them, such as `eos_token_id`."""
        settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        found = {}
        for name in _SPECIAL_TOKENS:
            token = settings.get(name)
            text = token.get("content") if isinstance(token, dict) else token
            found[f"{name}_id"] = self.ids.get(text) if isinstance(text, str) else None
        return found


class DerivedModel(Model):
    def __init__(
        self, config: Mapping[str, Any], headers: Mapping[str, Lazy], tokenizer: Tokenizer | None, save: Path
    ) -> None:
        """`headers` are the tensors that the config calls for. A class's own token ids would be wrong, so none stay."""
        super().__init__(tokenizer.folder if tokenizer else save / "tokenizer", is_saved_by_trainer=True)
        self.name = f"the config that was worked out for {save}"
        self._tokenizer = tokenizer
        ids = tokenizer.special_ids() if tokenizer else {f"{name}_id": None for name in _SPECIAL_TOKENS}
        ids = {name: config.get(name, token) for name, token in ids.items()}
        self.config = {**config, **in_version_4(config), **ids}
        self.headers = headers
        self.tensors = {}

    def config_file(self) -> File:
        return json_file(CONFIG, self.config)

    def side_files(self) -> list[File]:
        if self._tokenizer is None:
            log.warning("the output has no tokenizer, as the checkpoint holds none. --tokenizer would add one")
            return []
        names = [name for name in self._tokenizer.names if storage.is_file(self.folder / name)]
        return [File(name, [whole_file(self.folder / name)]) for name in names]
