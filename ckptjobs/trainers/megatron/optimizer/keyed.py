"""The forms in which each slot has the model's own keys, as in `optimizer.state.exp_avg.output_layer.weight`."""

import re
from collections.abc import Iterable
from itertools import product
from math import prod

from ckptjobs.core import limits
from ckptjobs.models.training.adam import SLOTS, require_adams_state
from ckptjobs.models.training.masters import mismatch
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.tiles import assemble
from ckptjobs.trainers.megatron.dist import Distributed

_KEY = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.state\.(\w+)\.(.+)")
_MASTERS = ("param", "fp32_param")


def is_among(keys: Iterable[str]) -> bool:
    return any(map(_KEY.fullmatch, keys))


def read(files: Distributed) -> dict[str, Tensors]:
    """Each slot under the canonical names. A float32 weight may have no master but itself."""
    stored = files.stored
    keys: dict[str, dict[str, str]] = {}
    for found in filter(None, map(_KEY.fullmatch, stored)):
        keys.setdefault("master" if found[1] in _MASTERS else found[1], {})[found[2]] = found[0]
    require_adams_state(keys.keys() - {"master"}, files.folder)
    slots: dict[str, Tensors] = {}
    for slot in SLOTS:
        by_key = {}
        for key, own in keys.get(slot, {}).items():
            if key not in stored:
                raise mismatch(files.folder, f"it has {own}, and no such weight")
            by_key[key] = _unflattened(stored[own], stored.header(key).shape, own, files.folder)
        slots[slot] = files.canonical(by_key)
    return slots


def _unflattened(saved: Lazy, shape: Shape, key: str, where: Location) -> Lazy:
    """`fully_sharded_model_space` stores the grid of the ranks' chunks, with each chunk flat along a last axis."""
    if saved.shape == shape:
        return saved
    grid = saved.shape[:-1]
    fits = len(grid) == len(shape) and prod(saved.shape) == prod(shape) and 0 < prod(grid) <= limits.CHUNKS
    if not fits or any(size % count for size, count in zip(shape, grid, strict=True)):
        raise mismatch(where, f"{key} is {saved}, and its weight {list(shape)}")
    chunk = tuple(size // count for size, count in zip(shape, grid, strict=True))
    tiles = []
    for cell in product(*map(range, grid)):
        flat = saved.crop((*cell, 0), (*[1] * len(grid), saved.shape[-1])).permute(len(grid))
        start = tuple(index * size for index, size in zip(cell, chunk, strict=True))
        tiles.append((start, flat.reshape(*chunk)))
    return assemble(saved.dtype, shape, tiles, where, key)
