"""What ranks really pickle: FSDP1's shards, strided shards, torchao's wrappers, and copies that must be equal."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, on_ranks, save_dcp
from tests.pipeline.test_match_origin import convert, converted
from tests.trainers.fsdp.trainers import saved_pair


def _save_rank(state, folder):
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")


def _chunk_sharded(tensor):
    """As FSDP1's sharded state dict cuts a parameter."""
    rank, chunks = dist.get_rank(), tensor.chunk(dist.get_world_size())
    offsets = [len(chunks[0]) * rank, *[0] * (tensor.ndim - 1)]
    own = [LocalShard.from_tensor_and_offsets(chunks[rank].clone(), offsets, rank)] if rank < len(chunks) else []
    return init_from_local_shards(own, tensor.shape)


def _save_every_way(root):
    def load():
        return AutoModelForCausalLM.from_pretrained(root / "trained", dtype="auto")

    _save_rank({name: _chunk_sharded(tensor) for name, tensor in load().state_dict().items()}, root / "sharded")

    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), load()
    for layer in model.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, mesh["tp"], plan)
    state = fully_shard(model, mesh=mesh["dp"]).state_dict()
    assert "_StridedShard" in repr([type(p) for p in state["model.layers.0.mlp.up_proj.weight"].placements])
    _save_rank(state, root / "strided")

    state["model.norm.weight"] = DTensor.from_local(torch.ones(24), mesh["tp"], [Partial()])
    _save_rank(state, root / "partial")

    for name, drift in (("equal", 0), ("unequal", dist.get_rank() == 3)):
        state = {key: tensor.clone() for key, tensor in load().state_dict().items()}
        state["model.norm.weight"][5] += drift
        _save_rank(state, root / name)
        state["rng_state"] = torch.tensor([dist.get_rank()])
        dcp.save(state, checkpoint_id=root / f"{name} dcp", use_collectives=False)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    saved_pair(root, intermediate_size=42)  # 21 rows for each TP rank, which FSDP cuts unevenly
    on_ranks(4, _save_every_way, root)
    return root


@pytest.mark.parametrize("way", ["sharded", "strided", "equal", "equal dcp"])
def test_each_kind_of_shard_gives_the_trained_weights(root, tmp_path, way):
    ok("convert", root / way, tmp_path / "out", origin_hf_dir=root / "origin")
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(root / "trained"))


@pytest.mark.parametrize(("way", "mention"), [("unequal", "differ"), ("unequal dcp", "differ"), ("partial", "Partial")])
def test_copies_that_differ_and_unknown_placements_are_refused_by_name(root, tmp_path, way, mention):
    result = cli("convert", root / way, tmp_path / "out", origin_hf_dir=root / "origin")
    assert_refused(result, "model.norm.weight", mention)
    assert "damaged" not in result.err


def torchao_state(model, wrap):
    return {name: wrap(tensor) if "_proj" in name else tensor for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("container", ["dcp", "rank file"])
@pytest.mark.slow
def test_torchaos_float8_wrapper_holds_the_weight_at_full_precision(tmp_path, container):
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Wrapper

    model, want = saved_pair(tmp_path)
    scale = torch.tensor(3.0)
    state = torchao_state(model, lambda tensor: Wrapper(tensor, LinearMMConfig(), torch.float8_e4m3fn, scale))
    if container == "dcp":
        save_dcp(state, tmp_path / "in")
    else:
        (tmp_path / "in").mkdir()
        torch.save(state, tmp_path / "in" / "model_world_size_1_rank_0.pt")
    assert_same_tensors(converted(tmp_path), want)


@pytest.mark.slow
def test_a_tensor_class_that_we_do_not_know_is_named_and_not_called_damaged(tmp_path):
    from torchao.prototype.quantized_training.int8 import Int8QuantizedTrainingLinearWeight as Int8

    model, _ = saved_pair(tmp_path)
    (tmp_path / "in").mkdir()
    torch.save(torchao_state(model, Int8.from_float), tmp_path / "in" / "model_world_size_1_rank_0.pt")
    result = convert(tmp_path)
    assert_refused(result, "Int8QuantizedTrainingLinearWeight", "_proj")
    assert "damaged" not in result.err
