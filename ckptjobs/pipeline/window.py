"""Which saves of a run are averaged, and with which weights."""

import math
from collections.abc import Sequence
from itertools import pairwise

from ckptjobs.core.errors import Refusal, some
from ckptjobs.storage.location import Location
from ckptjobs.trainers.save import Save, order

MOST_INPUTS = 256


def window(saves: Sequence[Save], end: Save, last: int, every: int | None) -> list[Save]:
    """Up to `last` saves that end with `end`, oldest first, each at least `every` iterations before the next."""
    chosen = [end]
    for save in reversed(saves):
        if len(chosen) == last:
            break
        if 0 <= order(save.iteration) <= order(chosen[-1].iteration) - (every or 1) and save.has_weights:
            chosen.append(save)  # one that is cut short is refused when it is read
    return chosen[::-1]


def same_part(save: Save, end: Save) -> Location:
    """Where `end` is a part of an iteration, such as its `ema/`, that part of another iteration."""
    return save.home / end.home.name if end.is_part else save.home


def require_full(chosen: Sequence[Save], saves: Sequence[Save], last: int, every: int | None) -> None:
    end = chosen[-1]
    numbers = [save.iteration for save in saves if isinstance(save.iteration, int)]
    gap = min((later - earlier for earlier, later in pairwise(numbers)), default=1)
    if every and 1 < every < gap:
        cause = f"it counts iterations, and the saves of {end.root} are at least {gap} apart"
        raise Refusal("--every", cause, f"To take one save in {every}, pass --every {every * gap}.")
    if len(chosen) < last:
        found = some(save.iteration for save in chosen)
        cause = f"--last asks for {last} saves, but up to iteration {end.iteration} it has {len(chosen)}: {found}"
        raise Refusal(end.root or end.home, cause, "Name a run's folder, wait for more saves, or lower --last.")


def weights(text: str | None, count: int) -> list[float]:
    """For the inputs in their order, which in a window is the oldest first."""
    if text is None:
        return [1.0] * count
    if text.lower() == "minus-sqrt":
        return [math.sqrt((number + 1) / count) - math.sqrt(number / count) for number in range(count)]
    is_ema = text.lower().startswith("ema:")
    numbers = _numbers(text[4:] if is_ema else text)
    if is_ema:
        if len(numbers) != 1 or not 0 < numbers[0] <= 1:
            raise Refusal("--weights", f"the decay in {text!r} is not above 0 and at most 1", "Write it as ema:0.9.")
        return [numbers[0] ** age for age in reversed(range(count))]
    if len(numbers) != count:
        raise Refusal("--weights", f"it has {len(numbers)} numbers for {count} inputs", "Give one for each input.")
    if abs(math.fsum(numbers)) <= 1e-6 * max(map(abs, numbers)):
        raise Refusal("--weights", "they sum to zero, and the result is divided by their sum", "Change one of them.")
    return numbers


def _numbers(text: str) -> list[float]:
    fix = "Write numbers with commas between them, as in 3,-1,5, or minus-sqrt, or ema:0.9."
    try:
        numbers = [float(word) for word in text.split(",")]
    except ValueError:
        raise Refusal("--weights", f"{text!r:.100} is no list of numbers", fix) from None
    if not all(number == 0 or 1e-12 <= abs(number) <= 1e12 for number in numbers):
        raise Refusal("--weights", "each must be 0, or between 1e-12 and 1e12 in size", fix)
    return numbers
