"""Sound inputs for each parser, from the real writers, and the files around them."""

import argparse
import io
import json
import sys
import zipfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.helpers import on_ranks


def _saved(tree, **options):
    torch.save(tree, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def _weights():
    return {"a.weight": torch.arange(12.0).view(3, 4), "b.weight": torch.ones(2, 2).bfloat16()}


def _on_a_rank(home):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {name: distribute_tensor(t, mesh, [Shard(axis)]) for axis, (name, t) in enumerate(_weights().items())}
    dcp.save({"model": state, "step": 3}, checkpoint_id=home / "dcp")
    return _saved({"a.weight": distribute_tensor(torch.ones(1, 4), mesh, [Shard(0)])})


def make(home):
    """Parser -> its seeds."""
    rank_file = on_ranks(2, _on_a_rank, home)[0]
    (home / "origin").mkdir()
    (home / "origin" / "config.json").write_text('{"model_type": "none"}')
    save_file(_weights(), home / "origin" / "model.safetensors")
    tensors = {
        "t": torch.ones(2, 3).t(),
        "p": torch.nn.Parameter(torch.ones(2)),
        "f": torch.ones(2).to(torch.float8_e5m2),
    }
    tree = {"model": tensors, "args": argparse.Namespace(dtype=torch.half, size=torch.Size([2]), raw=b"\xff", tags={1})}
    archives = [_saved(tree), _saved(tree, pickle_protocol=4), rank_file]
    places = {"DCP_SHARDING_INFO": json.dumps({"a": {"saved_offsets": [0, 0]}, "b": {"saved_offsets": [0]}})}
    return {
        "zip_records": [*archives, _saved(tensors["t"]), _saved(tree, _use_new_zipfile_serialization=False)],
        "pickles": [zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl") for data in archives],
        "dcp_metadata": [(home / "dcp" / ".metadata").read_bytes()],
        "safetensors_headers": [save({"a": torch.ones(2, 4), "b": torch.ones(4).half()}, places)[8:-40]],
        "manifest": [path.read_bytes() for path in sorted((Path(__file__).parents[2] / "jobs").glob("*.yaml"))],
    }


def write_corpus(home, name):
    (home / "corpus").mkdir()
    for number, seed in enumerate(make(home)[name]):
        (home / "corpus" / str(number)).write_bytes(seed)


if __name__ == "__main__":
    from tests.fuzz import seeds  # so that the ranks can import what they are sent

    seeds.write_corpus(Path(sys.argv[1]), sys.argv[2])
