"""A pickled `DTensor` or `ShardedTensor`: which boxes of the whole tensor one rank's file holds."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal
from ckptjobs.formats import torch_file
from ckptjobs.formats.pickles import attributes, name_of
from ckptjobs.storage.sources import SourceFile
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.stored import checked_shape
from ckptjobs.tensors.tiles import Tile

Runs = list[range]
"""The indices that a rank holds along one axis, in the order in which it holds them."""

_MOST_RUNS = 4096


class Held(NamedTuple):
    dtype: DType
    shape: Shape
    """Of the whole tensor."""
    tiles: list[Tile]


class Placement(NamedTuple):
    """How a tensor lies along one axis of a device mesh."""

    kind: str
    fields: Mapping[str, Any]
    ranks: int
    rank: int


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """What `torch.chunk` gives of the runs laid end to end. The last chunks are short or empty."""
    size = -(-sum(map(len, runs)) // count)
    first, stop = index * size, (index + 1) * size
    starts = accumulate(map(len, runs), initial=0)
    cut = [run[max(first - start, 0) : max(stop - start, 0)] for run, start in zip(runs, starts, strict=False)]
    return [run for run in cut if run]


def shard_of(runs: Runs, ranks: int, rank: int, split_factor: int = 1) -> Runs:
    """A strided shard, as FSDP2 puts over tensor parallelism, takes its chunk of each of `split_factor` stretches."""
    stretches = [_chunk(runs, split_factor, index) for index in range(split_factor)]
    return [run for stretch in stretches for run in _chunk(stretch, ranks, rank)]


def boxes(axes: Sequence[Runs]) -> Iterator[tuple[Shape, Shape, Shape]]:
    """For each box: where it starts in the whole tensor, where in the rank's own, and its shape."""
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)) for runs in axes]
    for box in product(*placed):
        runs = [run for run, _ in box]
        yield tuple(run.start for run in runs), tuple(local for _, local in box), tuple(map(len, runs))


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    """Before torch 2.9 a mesh keeps its ranks in a tensor of its shape, and since then in a layout."""
    if isinstance(mesh.get("mesh"), Lazy):
        return tuple(mesh["mesh"].shape)
    layout = attributes(mesh["_layout"])
    axes = [attributes(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return tuple(prod(axis) if isinstance(axis, tuple) else axis for axis in axes)


def _dtensor_tiles(state: Any, shape: Shape, name: str, file: SourceFile) -> list[Tile]:
    fields = state if isinstance(state, dict) else state[-1]
    local, spec = fields["_local_tensor"], attributes(fields["_spec"])
    if not isinstance(local, Lazy):
        raise torch_file.unknown_class(file.path, name, local)
    mesh = attributes(spec["mesh"])
    if mesh["_coordinate_on_dim"] is None:  # this rank is outside the mesh
        return []
    sizes = checked_shape(_mesh_shape(mesh), file, "shape")
    coordinates = checked_shape(mesh["_coordinate_on_dim"], file, "offsets")
    placements = [
        Placement(name_of(placement).removeprefix("_"), attributes(placement), ranks, rank)
        for placement, ranks, rank in zip(spec["placements"], sizes, coordinates, strict=True)
    ]
    return tiles_of(local, shape, placements, name, file)


def tiles_of(local: Lazy, shape: Shape, placements: Sequence[Placement], name: str, file: SourceFile) -> list[Tile]:
    """Where one rank's shard is in the whole tensor. Fields that make no sense raise what Python does for them."""
    axes = [[range(size)] for size in shape]
    for kind, fields, ranks, rank in placements:
        if kind in ("Shard", "StridedShard"):
            axis, split_factor = fields["dim"], fields.get("split_factor", 1)
            if not (0 < split_factor <= _MOST_RUNS and rank < ranks <= limits.RANKS):
                raise ValueError
            axes[axis] = shard_of(axes[axis], ranks, rank, split_factor)
        elif kind != "Replicate":
            cause = f"{name} has the placement {kind[:100]}, which we do not know"
            raise Refusal(file.path, cause, "Save the model with torch.distributed.checkpoint.")
        if prod(map(len, axes)) > _MOST_RUNS:
            raise ValueError
    expected = tuple(sum(map(len, runs)) for runs in axes)
    if local.shape != expected and (local.nbytes or prod(expected)):
        raise file.damaged(f"it holds {list(local.shape)} of {name}, where its placements give it {list(expected)}")
    return [(start, local.crop(inner, size)) for start, inner, size in boxes(axes) if prod(size)]


def _sharded_tensor_tiles(state: Any, name: str, file: SourceFile) -> list[Tile]:
    """FSDP1's shards state their own offsets."""
    tiles = []
    for shard in map(attributes, state[0]):
        if not isinstance(shard["tensor"], Lazy):
            raise torch_file.unknown_class(file.path, name, shard["tensor"])
        start = checked_shape(attributes(shard["metadata"])["shard_offsets"], file, "offsets")
        tiles.append((start, shard["tensor"]))
    return tiles


def held_in(value: Any, name: str, file: SourceFile) -> Held:
    """`value` is from a tree of `torch_file`. A plain tensor is held whole."""
    if isinstance(value, Lazy):
        return Held(value.dtype, value.shape, [((0,) * value.ndim, value)])
    kind = torch_file.subclass_of(value)
    if kind not in ("DTensor", "ShardedTensor"):
        raise torch_file.unknown_class(file.path, name, value)
    try:
        _, _, (_, dtype, shape, *_), state = value.args
        shape = checked_shape(shape, file, "shape")
        if kind == "DTensor":
            tiles = _dtensor_tiles(state, shape, name, file)
        else:
            tiles = _sharded_tensor_tiles(state, name, file)
    except (KeyError, IndexError, TypeError, ValueError):
        cause = f"{name} is a {kind} in a form that we do not know"
        raise Refusal(file.path, cause, "Save the model with torch.distributed.checkpoint.") from None
    return Held(torch_file.dtype_named(dtype, file), shape, tiles)
