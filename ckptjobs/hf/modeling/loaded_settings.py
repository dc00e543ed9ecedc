"""What a config and a tokenizer mean to transformers, however they are spelt. Importing this takes seconds."""

import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, some
from ckptjobs.hf.config import sections
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.local_files import on_disk
from ckptjobs.hf.modeling.architecture import load_config, refusing
from ckptjobs.storage.location import Location

_PROBE = " Checkpoints aren't  PORTABLE:\t1234567.89 é e\u0301 ﬁ 检查点 🙂\n\n    def f(x): return x\r\n"
"""Shows a difference in normalising, splitting, or the tokens put around a text."""
_TOKENIZER_SETTINGS = ("bos_token", "eos_token", "pad_token", "padding_side", "truncation_side", "model_max_length")


def with_defaults(models: Sequence[ModelFolder], trust_remote_code: bool) -> list[dict[str, Any]]:
    """Each config with all that its class assumes. If transformers does not know the class, as they are written."""
    try:
        with refusing(models[0].name, "transformers cannot read them", ""):
            loaded = [load_config(model, trust_remote_code) for model in models]
            return [json.loads(config.to_json_string(use_diff=False)) for config in loaded]
    except Refusal:
        return [model.config for model in models]


def model_source(config: dict[str, Any]) -> list[Location]:
    """The files in which transformers defines this model and its towers. None if it does not know the model."""
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        return []
    types = {str(section.get("model_type")) for section in sections(config)} & set(transformers.CONFIG_MAPPING.keys())
    folders = {Path(inspect.getfile(transformers.CONFIG_MAPPING[name])).parent for name in types}
    return [one / name for one in sorted(folders) for name in storage.names(one) if name.startswith("modeling_")]


def _meaning(folder: Location, config: Any, trust_remote_code: bool) -> dict[str, Any]:
    with refusing(str(folder), "transformers cannot load this tokenizer", ""), on_disk(folder) as stored:
        load = transformers.AutoTokenizer.from_pretrained
        tokenizer: Any = load(stored, config=config, trust_remote_code=trust_remote_code)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        steps = json.loads(backend.to_str()) if backend else {}
        encoded = tokenizer.encode(_PROBE)
        return {
            "vocabulary": tokenizer.get_vocab(),
            "merges": steps.get("model", {}).get("merges"),
            "splitting of a text": [steps.get(key) for key in ("normalizer", "pre_tokenizer", "added_tokens")],
            "encoding of a text": [encoded, tokenizer.decode(encoded)],
            "special tokens": sorted(tokenizer.all_special_tokens),
            **{name: getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS},
        }


def tokenizer_differences(saved: Location, origin: Location, trust_remote_code: bool) -> list[str]:
    config = None  # a config helps to choose a tokenizer's class, so both get the origin's
    with suppress(Refusal), refusing(str(origin), "", ""), on_disk(origin) as stored:
        config = transformers.AutoConfig.from_pretrained(stored, trust_remote_code=trust_remote_code)
    try:
        run, theirs = (_meaning(folder, config, trust_remote_code) for folder in (saved, origin))
    except Refusal:
        return ["its files, which transformers cannot load"]
    if changed := run["vocabulary"].items() ^ theirs["vocabulary"].items():
        tokens = some(sorted({repr(token) for token, _ in changed}))
        return [f"the tokens {tokens}", *(name for name in _TOKENIZER_SETTINGS if run[name] != theirs[name])]
    return [what for what in run if run[what] != theirs[what]]
