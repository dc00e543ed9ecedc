"""A tokenizer's and a chat template's files, read as JSON and text."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal
from ckptjobs.hf.file_names import TEMPLATE, TOKENIZER, VOCABULARY
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile, read_json

SETTINGS = "tokenizer_config.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def is_among(names: list[str]) -> bool:
    return any(map(VOCABULARY.fullmatch, names))


class Tokenizer:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.names = list(filter(TOKENIZER.fullmatch, storage.names(folder)))
        if not is_among(self.names):
            fix = "Name the folder in which save_pretrained wrote it, with tokenizer.json or tokenizer.model."
            raise Refusal(folder, "it holds no tokenizer", fix)

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if name in self.names else {}

    @cached_property
    def ids(self) -> dict[str, int]:
        """By each token's text. Where only SentencePiece could read the vocabulary, of the added tokens alone."""
        fast = self._json("tokenizer.json")
        try:
            vocabulary = fast["model"]["vocab"] if fast else self._json("vocab.json")
            if isinstance(vocabulary, list):  # of [text, score], as Unigram has it
                vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
            self._has_all_ids = bool(vocabulary)
            listed = self._json(SETTINGS).get("added_tokens_decoder") or {}
            added = {token["content"]: number for number, token in listed.items()} | self._json("added_tokens.json")
            added |= {token["content"]: token["id"] for token in fast.get("added_tokens", ())}
            return {text: int(number) for text, number in {**vocabulary, **added}.items()}
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError):
            cause = "its vocabulary is not a table of tokens and their ids"
            raise Refusal(self.folder, cause, "Save the tokenizer again with save_pretrained.") from None

    @property
    def least_size(self) -> int:
        """One more than the highest id that is known."""
        return max(self.ids.values(), default=-1) + 1

    @property
    def size(self) -> int | None:
        size = self.least_size
        return size if self._has_all_ids else None

    def special_ids(self) -> dict[str, int | None]:
        """As a config has them, such as `eos_token_id`."""
        settings = self._json("special_tokens_map.json") | self._json(SETTINGS)
        found = {}
        for key in TOKEN_IDS:
            token = settings.get(key.removesuffix("_id"))
            text = token.get("content") if isinstance(token, dict) else token
            found[key] = self.ids.get(text) if isinstance(text, str) else None
        return found


def templates(files: Mapping[str, Location]) -> dict[tuple[str, str], str]:
    """Each chat template in these files, by its file and its name."""
    found = {}
    for file, path in files.items():
        if TEMPLATE.fullmatch(file) and path.suffix == ".jinja":
            text = SourceFile(path).whole(limits.JSON_BYTES).decode(errors="replace")
            found[file, path.stem if "/" in file else "default"] = text
        elif TEMPLATE.fullmatch(file) or file == SETTINGS:
            stated = read_json(path).get("chat_template")
            for one in stated if isinstance(stated, list) else [{"name": "default", "template": stated}]:
                if isinstance(one, dict) and isinstance(one.get("template"), str):
                    found[file, str(one.get("name"))] = one["template"]
    if ("chat_template.jinja", "default") in found:  # transformers then ignores those in the settings
        return {key: text for key, text in found.items() if key[0] != SETTINGS}
    return found
