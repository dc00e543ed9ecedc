"""The functions that a family's formulas may call. Several give a list with a 1 or a 0 for each layer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

Marks = list[int]


class Unfit(Exception):
    """A value or a formula is not of the kind that is wanted."""


@dataclass(frozen=True)
class Function:
    forwards: Callable[..., Any]
    needs: tuple[str, ...] = ()
    """Names whose values go before the arguments."""


def _count(value: Any, most: int = 1 << 31) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise Unfit(f"a count of up to {most}")
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e30:
        raise Unfit("a positive number")
    return float(value)


def _occurs(names: Collection[str], text: str) -> bool:
    return any(text in name for name in names)


def _marks(layers: int, kinds: Any, marked: Any, other: Any) -> Marks | None:
    """`marks(['sparse', 'dense'], 'sparse', 'dense')` is `[1, 0]`."""
    if kinds is None:
        return None
    if not isinstance(kinds, list) or len(kinds) < layers:
        raise Unfit(f"a list for {layers} layers")
    return [1 if kind == marked else 0 for kind in kinds[:layers]]


def _from_layer(layers: int, first: int) -> Marks:
    """`from_layer(1)` is `[0, 1, 1, ...]`."""
    return [1 if layer >= first else 0 for layer in range(layers)]


def _all_but(layers: int, unmarked: Collection[int]) -> Marks:
    """`all_but([1])` is `[1, 0, 1, ...]`."""
    return [0 if layer in unmarked else 1 for layer in range(layers)]


def _every(layers: int, step: int) -> Marks:
    """`every(2)` is `[0, 1, 0, 1, ...]`."""
    return [0 if (layer + 1) % _count(step) else 1 for layer in range(layers)]


def _flipped(marks: Marks) -> Marks:
    return [0 if mark else 1 for mark in marks]


def _both(one: Marks, other: Marks) -> Marks:
    return [min(pair) for pair in zip(one, other, strict=True)]


def _spelt(kinds: Any, letters: Mapping[str, str]) -> str | None:
    """`spelt(['mlp', 'moe'], {'mlp': '-', 'moe': 'E'})` is `'-E'`."""
    if kinds is None:
        return None
    if not isinstance(kinds, list) or not all(kind in letters for kind in kinds):
        raise Unfit(f"a list of {', '.join(letters)}")
    return "".join(letters[kind][0] for kind in kinds)


FUNCTIONS = {
    "count": Function(_count),
    "number": Function(_number),
    "int": Function(int),
    "bool": Function(bool),
    "len": Function(len),
    "any": Function(any),
    "all": Function(all),
    "in_megatron": Function(_occurs, ("megatron_names",)),
    "in_hf": Function(_occurs, ("hf_names",)),
    "marks": Function(_marks, ("layers",)),
    "from_layer": Function(_from_layer, ("layers",)),
    "all_but": Function(_all_but, ("layers",)),
    "every": Function(_every, ("layers",)),
    "flipped": Function(_flipped),
    "both": Function(_both),
    "spelt": Function(_spelt),
}
