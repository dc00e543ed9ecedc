"""Megatron's command line: reading the flags that users' scripts carry, and writing the ones to train with."""

import difflib
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from itertools import filterfalse
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import flag
from ckptjobs.trainers.megatron.arguments import FLAG_FOR_FALSE, KNOWN

# Flags of Megatron and slime that are nearly ours, or nearly one that we check, and yet no misspelling.
_LOOKALIKES = {"vocab_file", "pad_vocab_size", "num_workers", "ref_ckpt_step", "grpo_iterations", "opd_type"}
_WITHOUT_FLAG = {"beta_fast": 32, "beta_slow": 1}
"""Arguments for which Megatron has no flag, and their defaults."""
_LATE_FLAGS = {"original_max_position_embeddings": 4096}
"""Arguments for which Megatron had no flag up to 0.19, and their defaults."""
_WHOLE_NUMBERS = ("rotary_seq_len_interpolation_factor",)
_NUMBER = re.compile(r"-?[0-9.]{1,30}(e[-+]?[0-9]{1,3})?", re.IGNORECASE)
_PAIR = re.compile(r"-?[0-9]{1,9},-?[0-9]{1,9}")
_RUN = re.compile(r"\[([0-9]{1,9}(?:,[0-9]{1,9}){0,999})\](?:\*([0-9]{1,3}))?")


def _listed(word: str) -> list[int] | None:
    """The numbers of `127,0`, or of `[0]*3+[1]*58`, which is how Megatron takes a list."""
    if _PAIR.fullmatch(word):
        return list(map(int, word.split(",")))
    runs = [_RUN.fullmatch(run) for run in word.strip("()").split("+")[:100]]
    if not all(runs):
        return None
    return [int(number) for run in runs if run for number in run[1].split(",") * int(run[2] or 1)]


def _value(words: list[str]) -> object:
    if len(words) == 1 and _listed(words[0]):
        return _listed(words[0])
    if len(words) != 1:
        return " ".join(words) or True
    if not _NUMBER.fullmatch(words[0]) or words[0].count(".") > 1 or not re.match(r"-?\.?[0-9]", words[0]):
        return {"true": True, "false": False, "none": None}.get(words[0].lower(), words[0])
    return int(words[0]) if words[0].lstrip("-").isdigit() else float(words[0])


def _refuse_misspelling(name: str, ours: Collection[str]) -> None:
    if name in KNOWN or name in _LOOKALIKES:
        return
    squeezed = name.replace("_", "").lower()
    near = [own for own in ours if own.replace("_", "").startswith(squeezed)]
    near = difflib.get_close_matches(name, ours, 1, 0.75) or near or difflib.get_close_matches(name, KNOWN, 1, 0.93)
    if near:
        raise Refusal(flag(name), "there is no such option", f"Did you mean {flag(near[0])}?")


def parse(texts: Iterable[str], ours: Collection[str]) -> dict[str, Any]:
    """Values by Megatron's argument names. Forks add flags, so any passes that is not nearly one of `ours`."""
    found = _split(texts)
    for name in found:
        _refuse_misspelling(name, ours)
    return {name: _value(values) for name, values in found.items()}


def only_checked(texts: Iterable[str]) -> list[str]:
    """The same texts without the flags that say nothing of the model."""
    kept = (shlex.join([flag(name), *values]) for name, values in _split(texts).items() if name in KNOWN)
    return list(filter(None, [" ".join(kept)]))


def require_checked(texts: Iterable[str], ours: Collection[str]) -> None:
    """Where the input is not Megatron's, a flag that we do not know is no fork's."""
    for name in filterfalse(KNOWN.__contains__, _split(texts)):
        nearest = difflib.get_close_matches(name, ours, 1, 0)[0]
        raise Refusal(flag(name), "there is no such option", f"The nearest is {flag(nearest)}.")


def _split(texts: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    values: list[str] | None = None
    try:
        words = [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise Refusal("--megatron-flags", str(error).lower(), "Write the flags as in a shell.") from None
    for word in words:
        if word.startswith("--"):
            spelt, equals, value = word[2:].partition("=")
            values = found[spelt.replace("-", "_")] = [value] if equals else []
        elif values is None or (word.startswith("-") and not _NUMBER.fullmatch(word)):
            raise Refusal(word, "unexpected argument", "Put quotes around a value that has spaces.")
        else:
            values.append(word)
    return found


def _has_no_flag(name: str, value: object) -> bool:
    return name in _WITHOUT_FLAG or (name in _WHOLE_NUMBERS and isinstance(value, float) and not value.is_integer())


def gaps(args: Mapping[str, Any]) -> list[str]:
    """The arguments that some Megatron's command line cannot take."""
    found = []
    for name, value in args.items():
        if _has_no_flag(name, value) and value != _WITHOUT_FLAG.get(name):
            found.append(f"no flag gives {name} the value {value}")
        elif name in _LATE_FLAGS and value != _LATE_FLAGS[name]:
            found.append(f"Megatron 0.19 and earlier reject {flag(name)} {value}")
    return found


def _words(name: str, value: object) -> list[str]:
    """What gives Megatron this argument. Nothing, if that is its default."""
    if name in FLAG_FOR_FALSE:
        return [flag(FLAG_FOR_FALSE[name])] if value is False else []
    if value is None or value is False or value == _LATE_FLAGS.get(name) or _has_no_flag(name, value):
        return []
    if value is True:
        return [flag(name)]
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [flag(name), *map(str, value)]
    if isinstance(value, list | tuple):
        return [flag(name), str(value).replace(" ", "").strip("()")]
    return [flag(name), str(value)]


def command_line(args: Mapping[str, Any]) -> str:
    """The flags that give Megatron these arguments, a few to a line."""
    lines = [" "]
    for name, value in args.items():
        text = shlex.join(_words(name, value))
        if not text:
            continue
        if len(lines[-1]) + len(text) > 100:
            lines.append(" ")
        lines[-1] += " " + text
    return " \\\n".join(lines)
