"""Load one DCP checkpoint into an FSDP2 model on gloo ranks in three ways, with rank 0 alone reading it.

Each load runs in new processes, the checkpoint is in the page cache, rounds are interleaved, and the best counts.
Time includes reading. Memory is rank 0's peak beyond its imports and its shard. Every load is checked. Linux only.
Exits with 1 if, at the most ranks, ckptjobs is not --min-speedup times as fast as both others, or passes --max-mib.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptjobs import rank0_load_and_broadcast_weights

HIDDEN, INNER, KEYS, VOCABULARY, SAVED_ON = 2048, 8192, 512, 32000, 8
LAYER = {"q": (HIDDEN, HIDDEN), "k": (KEYS, HIDDEN), "v": (KEYS, HIDDEN), "o": (HIDDEN, HIDDEN), "norm": (HIDDEN,)}
LAYER |= {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
OUTER = {"embedding": (VOCABULARY, HIDDEN), "head": (VOCABULARY, HIDDEN)}


def size_of(shapes: dict[str, Any]) -> int:
    return sum(2 * torch.Size(shape).numel() for shape in shapes.values())


class Weights(nn.Module):
    def __init__(self, shapes: dict[str, Any]) -> None:
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device="meta")))


class State:
    """A Llama's shapes under FSDP2, with every page of the shard touched."""

    def __init__(self, layers: int) -> None:
        self.model = nn.Sequential(Weights(OUTER), *(Weights(LAYER) for _ in range(layers)))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.model.to_empty(device="cpu")
        for tensor in self.state_dict().values():
            tensor.to_local().zero_()

    def state_dict(self) -> dict[str, Any]:
        return get_model_state_dict(self.model)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_model_state_dict(self.model, state)


def own_values(name: str, tensor: Any) -> torch.Tensor:
    """This rank's rows. Each element depends on the tensor's name, its row and its column."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, columns = (torch.randint(0x1F00, (n,), generator=generator).short() for n in (len(tensor), tensor.shape[-1]))
    rows = rows.chunk(dist.get_world_size())[dist.get_rank()]
    return (rows[:, None] + columns if tensor.ndim == 2 else rows).view(torch.bfloat16)


def read_whole(tensors: dict[str, Any], folder: Path) -> dict[str, Any]:
    wholes = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    if dist.get_rank() == 0:
        dcp.load({"model": wholes}, checkpoint_id=folder, no_dist=True)
    return wholes


def ckptjobs(state: State, folder: Path) -> None:
    rank0_load_and_broadcast_weights({"model": state}, dcp.FileSystemReader(folder), strict=True)


def whole_tensor_broadcast(state: State, folder: Path) -> None:
    """Rank 0 reads a layer at a time, every rank gets every tensor, and each keeps its own rows."""
    tensors = state.state_dict()
    for layer in range(len(state.model)):
        for name, whole in read_whole({n: t for n, t in tensors.items() if n.startswith(f"{layer}.")}, folder).items():
            dist.broadcast(whole, 0)
            tensors[name].to_local().copy_(whole.chunk(dist.get_world_size())[dist.get_rank()])


def set_model_state_dict_from_rank0(state: State, folder: Path) -> None:
    wholes = read_whole(state.state_dict(), folder) if dist.get_rank() == 0 else {}
    set_model_state_dict(state.model, wholes, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))


WAYS = (ckptjobs, whole_tensor_broadcast, set_model_state_dict_from_rank0)


def counter(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*([0-9]+)", Path("/proc/self", file).read_text())[0])


def save(state: State, folder: Path) -> None:
    for name, tensor in state.state_dict().items():
        tensor.to_local().copy_(own_values(name, tensor))
    dcp.save({"model": state}, checkpoint_id=folder)


def on_a_rank(rank: int, ranks: int, way: Callable[[State, Path], None], layers: int, scratch: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(scratch / "meeting").as_uri(), rank=rank, world_size=ranks)
    state = State(layers)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    resident, written = counter("status", "VmRSS"), counter("io", "wchar")
    dist.barrier()
    began = time.perf_counter()
    with torch.no_grad():
        way(state, scratch / "checkpoint")
    dist.barrier()
    seconds, extra = time.perf_counter() - began, counter("status", "VmHWM") - resident
    sent = torch.tensor(counter("io", "wchar") - written)
    dist.all_reduce(sent)
    for name, tensor in state.state_dict().items():
        assert torch.equal(tensor.to_local(), own_values(name, tensor)), f"{name} is wrong on rank {rank}"
    if rank == 0:
        (scratch / "figures").write_text(json.dumps([seconds, extra / 1024, sent.item() / 1e9]))
    dist.barrier()
    os._exit(0)


def measure(ranks: int, way: Callable[[State, Path], None], layers: int, scratch: Path) -> Any:
    """Seconds, MiB, and GB that all ranks together sent."""
    (scratch / "meeting").unlink(missing_ok=True)
    torch.multiprocessing.start_processes(on_a_rank, (ranks, way, layers, scratch), ranks, start_method="forkserver")
    return json.loads((scratch / "figures").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], choices=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--min-speedup", type=float, default=1.5)
    parser.add_argument("--max-mib", type=float, default=512)
    parser.add_argument("--dir", help="where to put the checkpoint")
    options = parser.parse_args()
    layers = max(1, -int((size_of(OUTER) - options.gb * 1e9) // size_of(LAYER)))
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "ckptjobs.live.broadcast"])
    print(f"{(size_of(OUTER) + layers * size_of(LAYER)) / 1e9:.2f} GB, saved on {SAVED_ON} ranks")
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        measure(SAVED_ON, save, layers, Path(scratch))
        for ranks in sorted(options.ranks):
            rounds = [[measure(ranks, way, layers, Path(scratch)) for way in WAYS] for _ in range(options.rounds)]
            best = [
                (min(s), max(mib), max(gb))
                for s, mib, gb in (zip(*own, strict=True) for own in zip(*rounds, strict=True))
            ]
            for way, (seconds, mib, sent) in zip(WAYS, best, strict=True):
                print(f"{ranks} ranks  {way.__name__:32} {seconds:6.2f} s {mib:6.0f} MiB {sent:6.2f} GB sent")
            speedup = min(seconds for seconds, _, _ in best[1:]) / best[0][0]
            print(f"{ranks} ranks  ckptjobs is {speedup:.2f} times as fast as the better of the others", flush=True)
    return int(speedup < options.min_speedup or best[0][1] > options.max_mib)


if __name__ == "__main__":
    sys.exit(main())
