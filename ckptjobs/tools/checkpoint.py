"""`open_checkpoint`: a checkpoint's tensors by name, read on demand."""

import operator
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ckptjobs.core.options import location
from ckptjobs.pipeline.sources import as_found, named_origin, open_any
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader

if TYPE_CHECKING:
    import torch


def _expand_ellipsis(picks: tuple[Any, ...], ndim: int) -> list[Any]:
    """One integer or slice for each axis."""
    at = next((place for place, pick in enumerate(picks) if pick is ...), len(picks))
    before, after = picks[:at], picks[at + 1 :]
    if len(before) + len(after) > ndim:
        raise IndexError(f"too many indices for a tensor of {ndim} axes")
    return [*before, *[slice(None)] * (ndim - len(before) - len(after)), *after]


def _picked(tensor: Lazy, axis: int, pick: Any) -> Lazy:
    rows = range(tensor.shape[axis])
    if not isinstance(pick, slice):
        return tensor.select(rows[operator.index(pick)], axis)
    rows = rows[pick]
    return tensor.narrow(axis, rows.start, len(rows)) if rows.step == 1 else tensor.take(rows, axis)


class Tensor:
    """A tensor on disk. Indexing it with integers, slices and `...` reads that part into a CPU `torch.Tensor`."""

    def __init__(self, source: Lazy) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<{self._source} on disk>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self._source.dtype.name)
        return dtype

    def __getitem__(self, index: Any) -> "torch.Tensor":
        import torch

        part = self._source
        picks = _expand_ellipsis(index if isinstance(index, tuple) else (index,), part.ndim)
        for axis, pick in reversed(list(enumerate(picks))):
            part = _picked(part, axis, pick)
        result = torch.empty(part.shape, dtype=self.dtype, device="cpu")
        if result.numel():
            out = np.ndarray(part.shape, part.dtype.raw, result.reshape(-1).view(torch.uint8).numpy())
            with Reader(finishing=False) as reader:
                part.fill((0,) * part.ndim, out, reader)
        return result


class _Tensors(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Lazy]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def open_checkpoint(
    path: str | os.PathLike[str],
    *,
    iteration: int | Literal["release", "best", "final"] | None = None,
    origin_hf_dir: str | os.PathLike[str] | None = None,
) -> Mapping[str, Tensor]:
    """The whole tensors of a checkpoint in any format, under its own names, or under those of `origin_hf_dir`.

    Only headers are read here, and no file is kept open. `tensors[name][...]` reads one tensor, `tensors[name][2:4]`
    a part of it. Raises `Refusal` on a checkpoint that is damaged or unfinished.
    """
    _, checkpoint = open_any(location(path), iteration)
    if origin_hf_dir is None:
        return _Tensors(checkpoint.state.weights)
    return _Tensors(as_found(checkpoint, named_origin(checkpoint, os.fspath(origin_hf_dir))))
