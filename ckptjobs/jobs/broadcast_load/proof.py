"""What every rank of `broadcast-load` does: build its shard of the model, load it, and prove its bytes."""

import errno
import resource
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from xxhash import xxh3_128

from ckptjobs.core.errors import Difference, in_units, some
from ckptjobs.hf.modeling.architecture import meta_model
from ckptjobs.hf.origin import open_model
from ckptjobs.jobs.broadcast_load.plan import Orders, fsdp_boxes
from ckptjobs.live.broadcast import rank0_load_and_broadcast_weights
from ckptjobs.live.ranks import Ranks
from ckptjobs.live.shards import local_of
from ckptjobs.live.storage import LocationReader
from ckptjobs.tensors.dtypes import Array
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import BLOCK, Reader
from ckptjobs.tensors.values import blocks


def _make_scalars_buffers(model: torch.nn.Module) -> None:
    """FSDP2 cannot shard them, and torch 2.6 cannot be told to ignore a parameter."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.ndim:
                delattr(module, name)
                module.register_buffer(name, parameter.data)


def _empty_shards(
    origin: str, trust_remote_code: bool, orders: Orders, team: Ranks, mesh: Any
) -> dict[str, torch.Tensor]:
    """The model's tensors in the checkpoint's dtypes, so that loading casts nothing."""
    model = meta_model(open_model(origin), trust_remote_code).requires_grad_(False)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in orders.tensors:
            tensor.data = tensor.data.to(getattr(torch, orders.tensors[name][1]))
    _make_scalars_buffers(model)
    fully_shard(model, mesh=mesh)
    try:
        model.to_empty(device=team.device)
    except RuntimeError as error:
        raise OSError(errno.ENOMEM, f"rank {team.rank} has no room for its shard; use more ranks") from error
    return {name: tensor for name, tensor in model.state_dict().items() if name in orders.tensors}


def _digest(pieces: Iterable[Array]) -> bytes:
    digest = xxh3_128()
    for piece in pieces:
        digest.update(piece.tobytes())
    return digest.digest()


def _held(tensor: torch.Tensor) -> bytes:
    data = local_of(tensor).detach().flatten().view(torch.uint8)
    return _digest(piece.cpu().numpy() for piece in data.split(BLOCK))


def prove(team: Ranks, state: Mapping[str, torch.Tensor], saved: Mapping[str, Lazy]) -> None:
    """Rank 0 reads the checkpoint again, cuts it by its own arithmetic, and compares checksums with every rank's."""
    held = team.gather(team.each(lambda: {name: _held(tensor) for name, tensor in state.items()}))
    wrong: list[str] = []

    def compare(name: str) -> None:
        boxes = fsdp_boxes(saved[name].shape, isinstance(state[name], DTensor), team.size)
        right = [_digest(blocks(saved[name].crop(*box), reader)) for box in boxes]
        wrong.extend(f"{name} on rank {rank}" for rank, own in enumerate(held) if own[name] != right[rank % len(right)])

    def judge() -> None:
        if wrong:
            raise Difference(f"after loading, these differ from the checkpoint: {some(wrong)}")

    with Reader() as reader:
        for name in state:  # a step for each, so that no rank waits long enough to time out
            team.each(lambda: None if team.rank else compare(name))  # noqa: B023
    team.each(judge)


def load_and_prove(origin: str, trust_remote_code: bool, orders: Orders, saved: Mapping[str, Lazy], team: Ranks) -> str:
    """`saved` matters on rank 0 alone, which gives the report."""
    mesh = init_device_mesh(team.device.type, (team.size,))
    state = team.each(lambda: _empty_shards(origin, trust_remote_code, orders, team, mesh))
    began = time.monotonic()
    by_key = {orders.tensors[name][0]: tensor for name, tensor in state.items()}
    rank0_load_and_broadcast_weights(by_key, LocationReader(orders.folder), strict=True)
    loaded = time.monotonic()
    prove(team, state, saved)
    peaks = team.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    if team.rank:
        return ""
    size, shard = sum(t.nbytes for t in saved.values()), sum(local_of(t).nbytes for t in state.values())
    others = f", and at most {in_units(max(peaks[1:]))} on the others" if peaks[1:] else ""
    return (
        f"loaded {len(state)} tensors ({in_units(size)}) on {team.size} ranks in {loaded - began:.2f} s\n"
        f"every rank holds the checkpoint's bytes, proved in {time.monotonic() - loaded:.2f} s\n"
        f"peak memory: {in_units(peaks[0])} on rank 0, whose shard is {in_units(shard)}{others}"
    )
