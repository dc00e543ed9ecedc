"""A torch tensor with no data that applies what is done to it to a lazy tensor.

transformers states each change of layout as torch code. Running that code on these gives the same change lazily, so
its rules need not be written again here.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from ckptjobs.tensors import lazy
from ckptjobs.tensors.lazy import Lazy


class Traced(torch.Tensor):
    source: Lazy

    def __new__(cls, source: Lazy) -> "Traced":
        dtype = getattr(torch, source.dtype.name)
        self: Traced = torch.Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=torch.device("cpu"))
        self.source = source
        return self

    def __init__(self, source: Lazy) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.source)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name not in _MOVES:
            raise NotImplementedError(f"{name} computes new values")
        result = _MOVES[name](*map(_unwrapped, args), **(kwargs or {}))
        return [Traced(part) for part in result] if isinstance(result, list) else Traced(result)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unwrapped(item) for item in value]
    return value.source if isinstance(value, Traced) else value


def _reshape(tensor: Lazy, shape: Sequence[int]) -> Lazy:
    return tensor.reshape(*torch.empty(tensor.shape, device="meta").reshape(shape).shape)


def _transpose(tensor: Lazy, one: int = 0, other: int = -1) -> Lazy:
    order = list(range(tensor.ndim))
    order[one], order[other] = order[other], order[one]
    return tensor.permute(*order)


def _slice(tensor: Lazy, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Lazy:
    rows = range(tensor.shape[dim])[start:end:step]
    return tensor.narrow(dim, rows.start, len(rows)) if step == 1 else tensor.take(rows, dim)


def _split(tensor: Lazy, sizes: int | Sequence[int], dim: int = 0) -> list[Lazy]:
    edges = [*range(0, tensor.shape[dim], sizes), None] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    return [_slice(tensor, dim, edges[index], edges[index + 1]) for index in range(len(edges) - 1)]


def _squeeze(tensor: Lazy, dim: int | Sequence[int] | None = None) -> Lazy:
    axes = range(tensor.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    gone = {axis % tensor.ndim for axis in axes if tensor.shape[axis] == 1}
    return tensor.permute(*(axis for axis in range(tensor.ndim) if axis not in gone))


def _same(tensor: Lazy, **_: object) -> Lazy:
    return tensor


_MOVES: dict[str, Callable[..., Lazy | list[Lazy]]] = {
    **dict.fromkeys(("alias", "clone", "detach"), _same),
    **dict.fromkeys(("view", "_unsafe_view"), _reshape),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("t", "transpose"), _transpose),
    "permute": lambda tensor, order: tensor.permute(*(axis % tensor.ndim for axis in order)),
    "slice": _slice,
    "select": lambda tensor, dim, index: tensor.select(index % tensor.shape[dim], dim),
    "unbind": lambda tensor, dim=0: [tensor.select(index, dim) for index in range(tensor.shape[dim])],
    "index_select": lambda tensor, dim, index: tensor.take(index.numpy(), dim),
    "squeeze": _squeeze,
    "unsqueeze": Lazy.unsqueeze,
    "new_zeros": lambda tensor, shape, **_: lazy.zeros(tensor.dtype, tuple(shape)),
    "cat": lazy.join,
    "stack": lazy.stack,
}
