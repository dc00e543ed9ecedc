"""The functions that a family's formulas may call. Several give a list with a 1 or a 0 for each layer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from math import isclose, isqrt, log
from typing import Any

Marks = list[int]


class Unfit(Exception):
    """A value or a formula is not of the kind that is wanted."""


@dataclass(frozen=True)
class Function:
    forwards: Callable[..., Any]
    backwards: Callable[..., Any] | None = None
    """A first argument that gives this result, from the result and the other arguments."""
    needs: tuple[str, ...] = ()
    """Names whose values `forwards` takes before the arguments."""


def equal(one: object, other: object) -> bool:
    """Floats may have been rounded on their way, and a list equals a tuple. Any other object equals nothing."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(equal, one, other))
    if not (isinstance(one, int | float) and isinstance(other, int | float)):
        return isinstance(one, str) and one == other
    if isinstance(one, float) or isinstance(other, float):
        return max(abs(one), abs(other)) < 1e300 and isclose(one, other, rel_tol=1e-6)
    return one == other


def _count(value: Any, most: int = 1 << 31) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise Unfit(f"a count of up to {most}")
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e30:
        raise Unfit("a positive number")
    return float(value)


def _unchanged(result: Any, *others: Any) -> Any:
    return result


def _occurs(names: Collection[str], text: str) -> bool:
    return any(text in name for name in names)


def _marks(layers: int, kinds: Any, marked: Any, other: Any) -> Marks | None:
    """`marks(['sparse', 'dense'], 'sparse', 'dense')` is `[1, 0]`."""
    if kinds is None:
        return None
    if not isinstance(kinds, list) or len(kinds) < layers:
        raise Unfit(f"a list for {layers} layers")
    return [1 if kind == marked else 0 for kind in kinds[:layers]]


def _kinds(marks: Marks, marked: Any, other: Any) -> list[Any]:
    """`kinds([1, 0], 'sparse', 'dense')` is `['sparse', 'dense']`."""
    return [marked if mark else other for mark in marks]


def _from_layer(layers: int, first: int) -> Marks:
    """`from_layer(1)` is `[0, 1, 1, ...]`."""
    return [1 if layer >= first else 0 for layer in range(layers)]


def _first_marked(marks: Marks) -> int:
    return next((layer for layer, mark in enumerate(marks) if mark), len(marks))


def _all_but(layers: int, unmarked: Collection[int]) -> Marks:
    """`all_but([1])` is `[1, 0, 1, ...]`."""
    return [0 if layer in unmarked else 1 for layer in range(layers)]


def _unmarked(marks: Marks) -> list[int]:
    return [layer for layer, mark in enumerate(marks) if not mark]


def _every(layers: int, step: int) -> Marks:
    """`every(2)` is `[0, 1, 0, 1, ...]`."""
    return [0 if (layer + 1) % _count(step) else 1 for layer in range(layers)]


def _flipped(marks: Marks) -> Marks:
    return [0 if mark else 1 for mark in marks]


def _both(one: Marks, other: Marks) -> Marks:
    return [min(pair) for pair in zip(one, other, strict=True)]


def _looked_up(kinds: Any, table: Mapping[str, Any]) -> list[Any] | None:
    """`looked_up(['mlp', 'moe'], {'mlp': 0, 'moe': 4})` is `[0, 4]`."""
    if kinds is None:
        return None
    if not isinstance(kinds, list) or not all(kind in table for kind in kinds):
        raise Unfit(f"a list of {', '.join(table)}")
    return [table[kind] for kind in kinds]


def _keys_of(values: Sequence[Any], table: Mapping[str, Any]) -> list[str]:
    first_key = {value: key for key, value in reversed(list(table.items()))}
    return [first_key[value] for value in values]


def _spelt(kinds: Any, letters: Mapping[str, str]) -> str | None:
    """`spelt(['mlp', 'moe'], {'mlp': '-', 'moe': 'E'})` is `'-E'`."""
    found = _looked_up(kinds, letters)
    return None if found is None else "".join(letter[0] for letter in found)


def _overridden(by_layer: Any, key: str) -> Any:
    """`overridden({'5': {'head_dim': 512}}, 'head_dim')` is 512, the value in the first layer that has its own."""
    layers = by_layer.values() if isinstance(by_layer, dict) else ()
    return next((layer[key] for layer in layers if key in layer), None)


def _primes(least: int, skipped: int, wanted: int) -> list[int]:
    """`primes(10, 1, 2)` is `[13, 17]`: of the primes from 10 on, two after the first."""
    numbers = count(max(_count(least), 2))
    primes = (number for number in numbers if all(number % factor for factor in range(2, isqrt(number) + 1)))
    return list(islice(primes, skipped, _count(skipped + wanted, 4096)))


def _is_yarns(scale: float, factor: float) -> bool:
    """Whether this is the scale of attention that YaRN gives to a factor by itself."""
    return equal(scale, 0.1 * log(max(factor, 1)) + 1)


FUNCTIONS = {
    "count": Function(_count, _unchanged),
    "number": Function(_number, float),
    "int": Function(int, _unchanged),
    "bool": Function(bool, bool),
    "len": Function(len),
    "sum": Function(sum),
    "index": Function(list.index),
    "primes": Function(_primes),
    "is_yarns": Function(_is_yarns),
    "any": Function(any),
    "all": Function(all),
    "in_megatron": Function(_occurs, needs=("megatron_names",)),
    "in_hf": Function(_occurs, needs=("hf_names",)),
    "in_args": Function(_occurs, needs=("argument_names",)),
    "marks": Function(_marks, _kinds, ("layers",)),
    "kinds": Function(_kinds),
    "from_layer": Function(_from_layer, _first_marked, ("layers",)),
    "all_but": Function(_all_but, _unmarked, ("layers",)),
    "every": Function(_every, needs=("layers",)),
    "flipped": Function(_flipped, _flipped),
    "both": Function(_both, _unchanged),
    "looked_up": Function(_looked_up, _keys_of),
    "spelt": Function(_spelt, _keys_of),
    "overridden": Function(_overridden),
}
