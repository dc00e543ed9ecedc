"""The ways in which one tensor of a trainer's holds transformers' tensors. Each gives those, in a rule's order."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ckptjobs.tensors.lazy import Lazy, join


class Heads(NamedTuple):
    queries: int
    keys: int


class Misfit(Exception):
    """A tensor's shape does not allow its layout. The text says what was expected."""


def _by_key_head(tensor: Lazy, parts: int, heads: Heads) -> list[Lazy]:
    """For each key head in turn: its query heads, its key and its value."""
    if not tensor.ndim or heads.queries % heads.keys or tensor.shape[0] % (heads.queries + 2 * heads.keys):
        raise Misfit(f"{heads.queries} query heads with {heads.keys} key and value heads")
    rows = np.arange(tensor.shape[0]).reshape(heads.keys, heads.queries // heads.keys + 2, -1)
    return [tensor.take(part.ravel()) for part in (rows[:, :-2], rows[:, -2], rows[:, -1])]


def _stacked(tensor: Lazy, parts: int, heads: Heads) -> list[Lazy]:
    if tensor.ndim < 2 or tensor.shape[0] != parts:
        raise Misfit(f"a stack of {parts} tensors")
    return tensor.unstack()


def _end_to_end(tensor: Lazy, parts: int, heads: Heads) -> list[Lazy]:
    if not tensor.ndim or tensor.shape[0] % parts:
        raise Misfit(f"{parts} equal runs of rows")
    return tensor.chunk(parts)


def _transposed(tensor: Lazy, parts: int, heads: Heads) -> list[Lazy]:
    if tensor.ndim != 3:
        raise Misfit("a matrix for each expert")
    return [tensor.permute(0, 2, 1)]


def _interleaved(tensor: Lazy, parts: int, heads: Heads) -> list[Lazy]:
    """Each expert has its gate and its up rows stacked. In transformers they take turns along the last axis."""
    if tensor.ndim not in (3, 4) or tensor.shape[1] != 2:
        raise Misfit("a gate and an up projection for each expert")
    halves = join([tensor.select(half, axis=1) for half in (0, 1)], axis=1)
    in_turns = halves.take(np.arange(halves.shape[1]).reshape(2, -1).T.ravel(), axis=1)
    return _transposed(in_turns, parts, heads) if in_turns.ndim == 3 else [in_turns]


LAYOUTS: Mapping[str, Callable[[Lazy, int, Heads], list[Lazy]]] = {
    "same": lambda tensor, parts, heads: [tensor],
    "by_key_head": _by_key_head,
    "stacked": _stacked,
    "end_to_end": _end_to_end,
    "transposed": _transposed,
    "interleaved": _interleaved,
}


def evens_then_odds(tensor: Lazy, heads: int) -> Lazy:
    """From rotary pairs of neighbours to transformers' halves."""
    if not tensor.ndim or not tensor.nbytes or tensor.shape[0] % (2 * heads):
        raise Misfit(f"{heads} heads of an even size")
    return tensor.take(np.arange(tensor.shape[0]).reshape(heads, -1, 2).transpose(0, 2, 1).ravel())
