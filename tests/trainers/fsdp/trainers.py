"""Checkpoints written by real FSDP2 on gloo ranks, in each trainer's way."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from tests.helpers import hf_weights, randomized, tiny_model


def saved_pair(folder, model_type="llama", **overrides):
    """An origin with stale weights in `origin/`, the trained model, and what `save_pretrained` writes for that."""
    model = tiny_model(model_type, seed=1, **overrides)
    model.save_pretrained(folder / "origin")
    randomized(model, seed=2).save_pretrained(folder / "trained")
    return model, hf_weights(folder / "trained")


def sharded(folder, mesh_shape=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    shape = mesh_shape or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :])
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def save_every_way(trained, root, mesh_shape):
    model, rank, ranks = sharded(trained, mesh_shape), dist.get_rank(), dist.get_world_size()
    weights, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters(), lr=0))
    dcp.save({"model": weights, "optimizer": optimizer}, checkpoint_id=root / "dcp")
    dcp.save({"model": weights}, checkpoint_id=root / "own indexes", use_collectives=False)
    weights = {name: tensor.clone() for name, tensor in weights.items()}  # safetensors takes no shared memory
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(root / "safetensors"), save_distributed=True))
    (actor := root / "verl" / "global_step_5" / "actor").mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), actor / f"model_world_size_{ranks}_rank_{rank}.pt")


def save_iterations(trained, root, iterations):
    weights = get_model_state_dict(sharded(trained))
    for iteration in iterations:
        dcp.save({"model_state": {"model": weights}}, checkpoint_id=root / f"iter_{iteration:07d}" / "model")
    (root / "latest_checkpointed_iteration.txt").write_text(str(iterations[-1]))


def load_into(origin, folder, key):
    model = sharded(origin)
    weights = get_model_state_dict(model)
    dcp.load({key: weights} if key else weights, checkpoint_id=folder)
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
