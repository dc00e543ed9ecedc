"""What a config and a tokenizer mean to transformers, however they are spelt. Importing this takes seconds."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.trainers.huggingface.architecture import refusing
from ckptjobs.trainers.huggingface.folder import Model

_PROBE = " Checkpoints aren't  PORTABLE:\t1234567.89 é e\u0301 ﬁ 检查点 🙂\n\n    def f(x): return x\r\n"
"""Shows a difference in normalising, splitting, or the tokens put around a text."""


def with_defaults(models: Sequence[Model], trust_remote_code: bool) -> list[dict[str, Any]]:
    """Each config with all that its class assumes. If transformers does not know the class, as they are written."""
    try:
        with refusing(models[0].name, "transformers cannot read them", ""):
            loaded = [
                transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=trust_remote_code)
                for model in models
            ]
            return [json.loads(config.to_json_string(use_diff=False)) for config in loaded]
    except Refusal as refusal:
        log.warning("%s: keys that only one of the configs has are not compared, as %s", refusal.where, refusal.cause)
        return [model.config for model in models]


def _meaning(folder: Path, config: Any, trust_remote_code: bool) -> dict[str, Any]:
    """The padding token is left out: trainers set one where there is none, and no model's output depends on which."""
    with refusing(str(folder), "transformers cannot load this tokenizer", ""):
        load = transformers.AutoTokenizer.from_pretrained
        tokenizer: Any = load(folder, config=config, trust_remote_code=trust_remote_code)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        return {
            "vocabulary": tokenizer.get_vocab(),
            "merges": json.loads(backend.to_str())["model"].get("merges") if backend else None,
            "first token": tokenizer.bos_token,
            "end token": tokenizer.eos_token,
            "chat template": tokenizer.chat_template,
            "encoding of a text": tokenizer.encode(_PROBE),
        }


def tokenizer_differences(saved: Path, origin: Path, trust_remote_code: bool) -> list[str]:
    config = None  # a config helps to choose a tokenizer's class, so both get the origin's
    with suppress(Refusal), refusing(str(origin), "", ""):
        config = transformers.AutoConfig.from_pretrained(origin, trust_remote_code=trust_remote_code)
    try:
        run, theirs = (_meaning(folder, config, trust_remote_code) for folder in (saved, origin))
    except Refusal as refusal:
        return [f"the tokenizers' files differ, and what they mean is unknown, as {refusal.cause}"]
    found = []
    if changed := run["vocabulary"].items() ^ theirs["vocabulary"].items():
        tokens = sorted({token for token, _ in changed})
        found.append(f"the tokenizers do not agree on the tokens {some(map(repr, tokens))}")
    if not run["chat template"]:  # it may have been saved with a processor, or not at all
        del run["chat template"]
    del run["vocabulary"]
    return found + [f"the tokenizers differ in their {what}" for what in run if run[what] != theirs[what]]
