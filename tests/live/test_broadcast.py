"""Starting ranks is slow, so each test runs several loads in one group."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from ckptjobs import Refusal
from ckptjobs import rank0_load_and_broadcast_weights as load
from tests.helpers import assert_same_bits, assert_same_tensors, on_ranks, save_dcp
from tests.live.models import ModelState, Net, OptimizerState, device, spread, whole
from tests.trainers.megatron_llm.comparing import assert_same_trees


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


def from_rank0(folder):
    return dcp.FileSystemReader(folder if dist.get_rank() == 0 else folder / "not mounted here")


def resume_in_each_layout(folder, want):
    for layout in ("plain", "fsdp", "hsdp", "fsdp over tp"):
        model = spread(Net(seed=2), layout)
        state = {"model": ModelState(model, copies=layout == "hsdp"), "optimizer": OptimizerState(model, seed=2)}
        result = load(state, from_rank0(folder), strict=True)
        assert_same_trees({key: whole(part.state_dict()) for key, part in state.items()}, want, layout)
        assert (result.missing, result.unused) == ([], ["step"])

    model = spread(Net(seed=2).to("meta"), "fsdp")
    state = {"model": ModelState(model), "optimizer": OptimizerState(model, seed=2)}
    load(state, from_rank0(folder))
    assert_same_trees({key: whole(part.state_dict()) for key, part in state.items()}, want, "meta")


def test_a_model_and_its_optimizer_come_back_in_every_layout(tmp_path, backend):
    model = Net(seed=1)
    state = {"model": ModelState(model), "optimizer": OptimizerState(model, seed=1)}
    state["optimizer"].step()
    save_dcp(state | {"step": 1}, tmp_path)
    on_ranks(
        4,
        resume_in_each_layout,
        tmp_path,
        {key: whole(part.state_dict()) for key, part in state.items()},
        backend=backend,
    )


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


SHAPES = {"uneven": (13, 7, 5), "thin": (1, 3, 2), "large": (9, 700, 1801)}


def place_in_every_way(folder):
    line, grid = init_device_mesh(device(), (4,)), init_device_mesh(device(), (2, 2))
    aside, backwards = DeviceMesh(device(), [1, 3]), DeviceMesh(device(), [[3, 1], [2, 0]])
    wholes = {name: noise(*shape) for name, shape in SHAPES.items()}
    ways = [(line, [Shard(axis)]) for axis in range(3)] + [(line, [Replicate()]), (aside, [Shard(1)])]
    ways += [(grid, [Shard(0), Shard(0)]), (grid, [Replicate(), Shard(2)]), (backwards, [Shard(1), Shard(0)])]
    ways += [(aside, [Replicate()]), (line, [_StridedShard(1, split_factor=3)])]
    for mesh, placements in ways:
        want = {name: distribute_tensor(t, mesh, placements, src_data_rank=None) for name, t in wholes.items()}
        state = {
            name: distribute_tensor(torch.zeros_like(t), mesh, placements, src_data_rank=None)
            for name, t in wholes.items()
        }
        load(state, from_rank0(folder), strict=True)
        for name in state:
            assert_same_bits(state[name].to_local(), want[name].to_local(), (name, placements))

    for operation in ("sum", "max", "product"):
        state = {"uneven": DTensor.from_local(torch.ones(13, 7, 5), grid, [Partial(operation), Partial(operation)])}
        load(state, from_rank0(folder))
        assert_same_bits(state["uneven"].full_tensor(), wholes["uneven"], operation)

    places = [f"rank:{n}/{f'cuda:{n % torch.cuda.device_count()}' if device() == 'cuda' else 'cpu'}" for n in range(4)]
    state = {"uneven": sharded_tensor.zeros(ChunkShardingSpec(1, places), 13, 7, 5)}
    load(state, from_rank0(folder))
    assert_same_bits(state["uneven"].local_tensor(), wholes["uneven"].chunk(4, 1)[dist.get_rank()])

    # Shards in a flat buffer: where they are empty, two tensors look like one. A real tie is still seen.
    rows = int(dist.get_rank() == 0)
    views = [torch.zeros(2, 3, 2, device=device())[:rows] for _ in range(2)]
    views = views if rows else (views[0], views[0])
    state = {
        name: DTensor.from_local(view, line, [Shard(0)], shape=SHAPES["thin"], stride=(6, 2, 1))
        for name, view in zip(["thin", "other thin"], views, strict=True)
    }
    load(state | {"tied to thin": state["thin"].detach()}, from_rank0(folder), strict=True)
    assert_same_bits(state["other thin"].full_tensor(), -wholes["thin"])

    # Pipeline stages: ranks want different keys, in dtypes of their own, and rank 0 wants nothing.
    names, dtype = (
        [[], ["thin"], ["large"], ["large", "uneven"]][dist.get_rank()],
        [torch.half, torch.float][dist.get_rank() % 2],
    )
    state = {name: torch.zeros(SHAPES[name], dtype=dtype) for name in names}
    assert load(state, from_rank0(folder)).loaded == sorted(SHAPES)
    assert_same_tensors(state, {name: wholes[name].to(dtype) for name in names})


def test_each_rank_gets_its_part_on_any_mesh_and_placement(tmp_path, backend):
    save_dcp({name: noise(*shape) for name, shape in SHAPES.items()} | {"other thin": -noise(1, 3, 2)}, tmp_path)
    on_ranks(4, place_in_every_way, tmp_path, backend=backend)


def count_traffic(folder):
    counts = []
    for mesh, placements in [((4,), [Shard(0)]), ((2, 2), [Replicate(), Shard(0)]), ((4,), [Replicate()])]:
        mesh = init_device_mesh(device(), mesh)
        state = {f"w{n}": distribute_tensor(torch.zeros(8, 4), mesh, placements) for n in range(100)}
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy:
            load(state, from_rank0(folder))
        messages = [one for call in spy.call_args_list for one in call.args[0]]
        own = [one.tensor.nbytes for one in messages if one.op is (dist.irecv if dist.get_rank() else dist.isend)]
        counts.append((len(own), sum(own)))
    return counts


def test_ranks_receive_only_what_they_hold_in_one_message_and_rank_0_sends_no_byte_twice(tmp_path, backend):
    save_dcp({f"w{n}": noise(8, 4) for n in range(100)}, tmp_path)
    sent, *received = on_ranks(4, count_traffic, tmp_path, backend=backend)
    assert sent == [(3, 9600), (2, 12800), (1, 12800)]
    assert received == [[(1, 3200), (1, 6400), (1, 12800)]] * 3


def load_from_meta(folder, saved):
    want = saved.to(device())().detach()
    for layout, copies in [("fsdp", False), ("fsdp", True), ("plain", False)]:
        with torch.device("meta"):
            model = Net(seed=2, tied=True)
        spread(model, layout, 3)
        state = {"model": ModelState(model, copies)}
        with pytest.raises(Refusal, match=r"model\.table"):
            load(state, from_rank0(folder), strict=True)
        assert model.embed.weight.is_meta

        assert load(state, from_rank0(folder)).missing == ["model.table"]

        assert model.table.is_meta and model.head.weight is model.embed.weight
        assert_same_bits(model().detach(), want)
        OptimizerState(model, seed=1).step()


def test_a_model_on_the_meta_device_gets_memory_and_computes_what_was_saved(tmp_path, backend):
    model = Net(seed=1, tied=True)
    on_ranks(3, load_from_meta, save_dcp({"model": model}, tmp_path), model, backend=backend)


class Unwilling(ModelState):
    def state_dict(self):
        if self.copies == "state_dict":
            raise KeyError("gone")
        return self.model.state_dict()

    def load_state_dict(self, state):
        if self.copies == "load_state_dict":
            raise KeyError("gone")


class FailingReader(dcp.FileSystemReader):
    def read_data(self, plan, planner):
        raise OSError(5, "Input/output error", "__0_0.distcp")


def fail_in_each_way(folder):
    last, good = dist.get_rank() == 2, folder / "good"
    for method in ("state_dict", "load_state_dict"):
        with pytest.raises(KeyError if last else RuntimeError, match="gone" if last else "rank 2.*gone"):
            load({"model": Unwilling(Net(seed=2), last and method)}, from_rank0(good))
    with pytest.raises(Refusal, match=r"large is \[9, 700, 1801\] there, and \[9\] here"):
        load({"large": torch.zeros(9 if last else SHAPES["large"])}, from_rank0(good))
    with pytest.raises(RuntimeError, match="more than one element"):  # the copy fails, with rounds still to come
        load(
            {"large": torch.zeros(1).expand(SHAPES["large"]) if last else torch.zeros(SHAPES["large"])},
            from_rank0(good),
        )
    state = {"large": torch.zeros(SHAPES["large"])}
    with pytest.raises(OSError, match=r"__0_0\.distcp"):
        load(state, FailingReader(good))
    for name, word in [("flipped", "CRC"), ("short", "cut short"), ("absent", r"\.metadata")]:
        with pytest.raises(Refusal, match=word):
            load(state, from_rank0(folder / name))

    load(state, from_rank0(good))
    assert_same_bits(state["large"], noise(*SHAPES["large"]))


def test_an_error_on_any_rank_raises_on_all_and_leaves_the_group_usable(tmp_path, backend):
    for name in ("good", "flipped", "short"):
        save_dcp({"model": Net(seed=1), "large": noise(*SHAPES["large"])}, tmp_path / name)
    os.truncate(tmp_path / "short/__0_0.distcp", 40_000_000)
    with open(tmp_path / "flipped/__0_0.distcp", "r+b") as file:
        file.seek(40_000_000)
        file.write(b"flip")
    on_ranks(3, fail_in_each_way, tmp_path, seconds=200, backend=backend)
