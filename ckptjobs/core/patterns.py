"""Shell patterns over tensors' names, as `--drop` and `--fill-from-origin` take them."""

import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ckptjobs.core.errors import natural

_MOST_SUGGESTED = 8


class Patterns(tuple[str, ...]):
    def match(self, name: str) -> bool:
        return bool(self) and any(fnmatchcase(name, pattern) for pattern in self)

    def unused(self, names: Iterable[str]) -> list[str]:
        """The patterns that match none of the names."""
        listed = list(names)
        return [pattern for pattern in self if not any(fnmatchcase(name, pattern) for name in listed)]


def _stems(name: str) -> list[str]:
    return [name[: at + 1] for at, letter in enumerate(name) if letter == "."]


def as_flags(flag: str, names: Iterable[str], others: Iterable[str]) -> str:
    """The flags with the shortest patterns that match `names` and none of `others`, such as `--drop 'mtp.*'`."""
    shared = {stem for name in others for stem in _stems(name)}

    def pattern(name: str) -> str:
        return next((f"{stem}*" for stem in _stems(name) if stem not in shared), name)

    patterns = sorted(set(map(pattern, names)), key=natural)
    flags = [f"{flag} {shlex.quote(text)}" for text in patterns[:_MOST_SUGGESTED]]
    if len(patterns) > _MOST_SUGGESTED:
        flags.append("...")
    return " ".join(flags)
