"""Which boxes of a whole tensor this rank holds, for any kind of tensor, mesh and placement."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Shard

from ckptjobs.core.errors import Refusal
from ckptjobs.formats.sharded_tensors import boxes, shard_of
from ckptjobs.tensors.boxes import Shape

# Under a pending reduction one rank gets the value and the others its neutral element, so the result is exact.
_NEUTRAL = {"sum": -0.0, "product": 1.0, "bxor": 0.0}
_OTHER_LAYOUT = "Load into a tensor that is replicated or sharded, and redistribute it afterwards."


class Part(NamedTuple):
    corner: Shape
    """Where it is in the whole tensor."""
    local: torch.Tensor


def window(tensor: torch.Tensor, start: Shape, shape: Shape) -> torch.Tensor:
    return tensor[tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))]


def _placed(tensor: DTensor) -> Iterator[tuple[Any, int, int]]:
    """Each placement, with the size of its mesh axis and this rank's place on it."""
    return zip(tensor.placements, tensor.device_mesh.shape, tensor.device_mesh.get_coordinate() or (), strict=False)


def neutral_value(tensor: torch.Tensor) -> float | None:
    """What this rank is to hold throughout, if another rank holds the values of a `Partial` tensor."""
    for placement, _, place in _placed(tensor) if isinstance(tensor, DTensor) else ():
        if type(placement) is Partial and place and placement.reduce_op in _NEUTRAL:
            return _NEUTRAL[placement.reduce_op]
    return None


def _distributed_parts(tensor: DTensor, name: str) -> list[Part]:
    if tensor.device_mesh.get_coordinate() is None:
        return []
    axes = [[range(size)] for size in tensor.shape]
    for placement, count, place in _placed(tensor):
        if isinstance(placement, Shard) or hasattr(placement, "split_factor"):
            split_factor = int(getattr(placement, "split_factor", 1))
            axes[placement.dim] = shard_of(axes[placement.dim], count, place, split_factor)
        elif not placement.is_replicate() and type(placement) is not Partial:
            raise Refusal(name, f"its placement {placement!r} does not say which values a rank holds", _OTHER_LAYOUT)
    local, shape = tensor.to_local(), tuple(sum(map(len, runs)) for runs in axes)
    if local.shape != shape and (local.numel() or 0 not in shape):
        cause = f"this rank holds {list(local.shape)} of it, where {tensor.placements} gives it {list(shape)}"
        raise Refusal(name, cause, _OTHER_LAYOUT)
    if neutral_value(tensor) is not None:
        return []
    return [Part(start, window(local, inner, size)) for start, inner, size in boxes(axes)]


def parts(tensor: torch.Tensor, name: str) -> list[Part]:
    """Views of what this rank holds. Call this under `no_grad`."""
    holder: Any = local_of(tensor)
    if hasattr(holder, "local_shards") and not isinstance(tensor, DTensor):  # FSDP1's ShardedTensor
        found = [Part(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in holder.local_shards()]
    elif hasattr(holder, "local_shards"):  # a DTensor of several chunks
        found = list(map(Part, map(tuple, holder.local_offsets()), holder.local_shards()))
    else:
        found = _distributed_parts(tensor, name) if isinstance(tensor, DTensor) else [Part((0,) * tensor.ndim, tensor)]
    return [Part(corner, local.detach()) for corner, local in found if local.numel()]


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for two names of one tensor, on the meta device too."""
    local = local_of(tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout != torch.strided:
        return id(tensor)
    if not local.numel() and not local.is_meta:  # empty shards of different tensors may be one view of a flat buffer
        return id(tensor)
    return local.untyped_storage(), local.storage_offset(), local.stride(), local.shape, tensor.shape, tensor.dtype
