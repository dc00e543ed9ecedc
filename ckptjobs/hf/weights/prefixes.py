"""Finding a model among a trainer's names: the prefix that it is saved under, and what wrappers add inside."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from operator import methodcaller

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.formats.dcp import Header
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_offload_wrapped_module", "module"}
_TRAINER_STATE = re.compile(
    r"optim(izer)?s?(_states?(_dict)?)?|(lr_)?schedulers?(_state(_dict)?)?|(grad_)?scaler|(train_)?data_?loader(_state)?"
    r"|train(er|ing)?_state|extra_state|(\w+_)?(rng|random)(_states?)?|(global_)?step|epoch|iteration"
    r"|ema_params"
)
_ADAPTER = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)|\.lora_.*")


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


def optimizer_bytes(tensors: Mapping[str, Lazy | Header]) -> int:
    return sum(tensor.nbytes for name, tensor in tensors.items() if "optim" in name and is_trainer_state(name))


class _Names:
    """A checkpoint's names, seen with the words that the wanted ones use. A model may have a module called `step`."""

    def __init__(self, names: Iterable[str], wanted: Collection[str]) -> None:
        self._wanted, saved = wanted, [name for name in names if not name.endswith("._extra_state")]
        own_words = _words(wanted)
        foreign_words = _words(saved) - own_words
        self._wrappers = _WRAPPERS - own_words
        self.state_words = set(filter(_TRAINER_STATE.fullmatch, foreign_words))
        is_wrapped = not foreign_words.isdisjoint(_WRAPPERS)
        self.plain = dict(zip(saved, map(self.unwrapped, saved) if is_wrapped else saved, strict=True))

    def unwrapped(self, name: str) -> str:
        return ".".join([word for word in name.split(".") if word not in self._wrappers])

    def is_state(self, name: str) -> bool:
        return not self.state_words.isdisjoint(name.split("."))

    def by_prefix(self) -> dict[str, set[str]]:
        """Each prefix under which wanted names are found, with those names. The prefix with the most comes first."""
        modules = cache(lambda: {name.rpartition(".")[0] for name in self._wanted})
        first_words = {name.partition(".")[0] for name in self._wanted}
        found: dict[str, set[str]] = defaultdict(set)
        for name, plain in self.plain.items():
            text, start = _ADAPTER.sub("", plain), 0
            known = modules() if ".lora_" in plain and plain not in self._wanted else self._wanted
            for word in text.split("."):
                if word in first_words and (text[start:] in known or plain[start:] in self._wanted):
                    found[text[:start]].add(name)
                start += len(word) + 1
        ranked = sorted(found, key=lambda prefix: (-len(found[prefix]), len(prefix), prefix))
        return {prefix: found[prefix] for prefix in ranked if not self.is_state(prefix)}


def _words(names: Iterable[str]) -> set[str]:
    return set(chain.from_iterable(map(methodcaller("split", "."), names)))


def _best_prefix(names: _Names, wanted: Collection[str], where: Location) -> str:
    found = names.by_prefix()
    if not found:
        seen = f"it has {some(names.plain, 3)}, and the origin {some(wanted, 3)}"
        cause = f"we do not know its names, and under no prefix does it have the origin's tensors: {seen}"
        fix = "Name the origin that this model was trained from, or add the trainer as docs/adding-a-trainer.md shows."
        raise Refusal(where, cause, fix)
    best, *others = found
    if rivals := [prefix for prefix in others if 2 * len(found[prefix] - found[best]) >= len(found[best])]:
        cause = f"it holds several models, under {some(map(repr, [best, *rivals]))}"
        raise Refusal(where, cause, "Choose one with --prefix.")
    return best


def _given_prefix(names: _Names, prefix: str, where: Location) -> tuple[str, dict[str, str]]:
    """The prefix without wrappers, and the names that it is to be looked for in."""
    spelt = prefix.removesuffix(".") + "."
    chosen = names.unwrapped(spelt).removeprefix(".")
    # `module.` tells two models apart, though it is a wrapper.
    plain = {name: text for name, text in names.plain.items() if name.startswith(spelt)} or names.plain
    if not any(text.startswith(chosen) for text in plain.values()):
        found = names.by_prefix()
        hint = f"The model is under {some(map(repr, found))}." if found else "Leave out --prefix."
        raise Refusal(where, f"no tensor's name begins with {prefix!r}", hint)
    return chosen, plain


def match(saved: Iterable[str], wanted: Collection[str], prefix: str | None, where: Location) -> Match:
    """Choose the prefix under which most of the `wanted` names are found, unless one is given."""
    names = _Names(saved, wanted)
    if prefix is None:
        chosen, plain = _best_prefix(names, wanted, where), names.plain
    else:
        chosen, plain = _given_prefix(names, prefix, where)
    inside: dict[str, str] = {}
    beside = []
    for name, text in plain.items():
        short = text.removeprefix(chosen)
        if not text.startswith(chosen):
            if prefix is None and text.endswith((".weight", ".bias")) and not names.is_state(text):
                beside.append(name)
        elif short.partition(".")[0] not in names.state_words and inside.setdefault(short, name) != name:
            raise Refusal(where, f"{inside[short]} and {name} are both {short}", "Choose one with --prefix.")
    return Match(chosen, inside, sorted(beside, key=natural))
