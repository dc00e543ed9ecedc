"""Finding a model among a trainer's names: the prefix that it is saved under, and what wrappers add inside."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from ckptjobs.core.errors import Refusal, natural, some

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_offload_wrapped_module", "module"}
_TRAINER_STATE = re.compile(
    r"optim(izer)?s?(_state(_dict)?)?|(lr_)?schedulers?(_state(_dict)?)?|(grad_)?scaler|(train_)?data_?loader(_state)?"
    r"|train(er|ing)?_state|extra_state|(\w+_)?(rng|random)(_states?)?|(global_)?step|epoch|iteration"
)
_ADAPTER = re.compile(r"\.(base_layer|original_module|(lora_[AB]|modules_to_save)\.[^.]+)(?=\.(weight|bias)$)")


@dataclass(frozen=True)
class Match:
    prefix: str
    names: dict[str, str]
    """The model's name -> the checkpoint's, for all under the prefix but the trainer's own state."""
    beside: list[str]
    """Weights outside a prefix that was found and not given. They may be a part of the model, such as a value head."""


def is_trainer_state(name: str) -> bool:
    """A guess from a name alone, for when there is no model to match against."""
    return any(map(_TRAINER_STATE.fullmatch, name.split(".")))


def match(names: Iterable[str], wanted: Collection[str], prefix: str | None, where: Path) -> Match:
    """Choose the prefix under which most of the `wanted` names are found, unless one is given."""
    own_words = {word for name in wanted for word in name.split(".")}

    def unwrapped(name: str) -> str:
        return ".".join(word for word in name.split(".") if word not in _WRAPPERS or word in own_words)

    def is_state(words: Iterable[str]) -> bool:
        return any(_TRAINER_STATE.fullmatch(word) and word not in own_words for word in words)

    plain = {name: unwrapped(name) for name in names if not name.endswith("._extra_state")}
    found: dict[str, set[str]] = defaultdict(set)
    for name, text in plain.items():
        text, start = _ADAPTER.sub("", text), 0
        while True:
            if text[start:] in wanted:
                found[text[:start]].add(name)
            if not (start := text.find(".", start) + 1):
                break
    ranked = sorted((p for p in found if not is_state(p.split("."))), key=lambda p: (-len(found[p]), len(p), p))

    if prefix is None:
        chosen = ranked[0] if ranked else ""
        if not ranked:
            cause = f"under no prefix does it have the origin's tensors: it has {some(plain, 3)}, and the origin"
            raise Refusal(where, f"{cause} {some(wanted, 3)}", "Name the origin that this model was trained from.")
        if rivals := [p for p in ranked[1:] if 2 * len(found[p] - found[chosen]) >= len(found[chosen])]:
            cause = f"it holds several models, under {some(map(repr, [chosen, *rivals]))}"
            raise Refusal(where, cause, "Choose one with --prefix.")
    else:
        chosen = unwrapped(prefix.removesuffix(".") + ".").removeprefix(".")
        spelt = prefix.removesuffix(".") + "."
        if any(name.startswith(spelt) for name in plain):  # `module.` tells two models apart, though it is a wrapper
            plain = {name: text for name, text in plain.items() if name.startswith(spelt)}
        if not any(text.startswith(chosen) for text in plain.values()):
            hint = f"The model is under {some(map(repr, ranked))}." if ranked else "Leave out --prefix."
            raise Refusal(where, f"no tensor's name begins with {prefix!r}", hint)

    inside: dict[str, str] = {}
    beside = []
    for name, text in plain.items():
        short = text.removeprefix(chosen)
        if not text.startswith(chosen):
            if prefix is None and text.endswith((".weight", ".bias")) and not is_state(text.split(".")):
                beside.append(name)
        elif not is_state(short.split(".")[:1]) and inside.setdefault(short, name) != name:
            raise Refusal(where, f"{inside[short]} and {name} are both {short}", "Choose one with --prefix.")
    return Match(chosen, inside, sorted(beside, key=natural))
