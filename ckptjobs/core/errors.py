"""The ways in which a job ends other than well, and the words for them."""

import errno
import logging
import os
import re
from collections.abc import Iterable
from functools import lru_cache

from ckptjobs.core.url import Url

log = logging.getLogger("ckptjobs")

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_NUMBER = re.compile(r"(0*)([0-9]+)")


class Refusal(Exception):
    """Bad input or options. Nothing was written, and the command exits with status 2."""

    def __init__(self, where: str | os.PathLike[str] | Url, cause: str, fix: str) -> None:
        self.where = str(where) if isinstance(where, Url) else os.fspath(where)
        self.cause, self.fix = cause, fix
        super().__init__(self.where, cause, fix)

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}.\n{self.fix}"


class Corrupt(Refusal):
    """Bytes are not the ones that their writer summed, or copies that must be equal are not."""


class Busy(Refusal):
    """Another live process holds what this one needs. The same call may succeed later."""


class Difference(Exception):
    """A comparison found a difference. The command exits with status 1."""


class Stopped(BaseException):
    """A signal asked the process to stop."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@lru_cache(1 << 12)
def _with_counted_numbers(word: str) -> str:
    """Each number lies between the count of its digits and that of its leading zeros."""

    def counted(number: re.Match[str]) -> str:
        zeros, digits = number.groups()
        return f"\0{chr(min(len(digits), 99))}{digits}{chr(min(len(zeros), 99))}"

    return _NUMBER.sub(counted, word)


def natural(name: str) -> str:
    """A sort key under which layer 2 comes before layer 10."""
    return ".".join(map(_with_counted_numbers, name.split(".")))


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def in_units(count: float) -> str:
    """A number of bytes as people read it."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} TB"
