"""The jobs and tools on a GPU. `test_broadcast.py` has the layouts and the failures over NCCL."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptjobs
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, on_ranks, save_dcp, tiny_model
from tests.live.test_job import assert_saved, trained

pytestmark = pytest.mark.gpu


def test_the_job_takes_a_gpu_for_each_rank_or_refuses(tmp_path):
    flags, weights = trained(tmp_path)
    gpus = torch.cuda.device_count()
    assert_refused(cli("broadcast-load", **flags, nproc=gpus + 1), f"this machine has {gpus}")
    ok("broadcast-load", **flags, nproc=gpus, output_dir=tmp_path / "out")
    assert_saved(tmp_path / "out", weights, gpus)


def run_the_job(flags):
    ckptjobs.convert("broadcast-load", **flags)
    return torch.cuda.max_memory_allocated()


def test_the_job_proves_its_shards_over_nccl(tmp_path):
    flags, weights = trained(tmp_path)
    assert all(on_ranks(3, run_the_job, flags | {"output_dir": tmp_path / "out"}, backend="nccl"))
    assert_saved(tmp_path / "out", weights, 3)


def fill_gpu_tensors(folder, want):
    state = {name: torch.zeros_like(tensor, device="cuda") for name, tensor in want.items()}
    ckptjobs.rank0_load_and_broadcast_weights(state, dcp.FileSystemReader(folder), strict=True)
    assert all(tensor.is_cuda for tensor in state.values())
    assert_same_tensors(state, want)


@pytest.mark.parametrize("backend", [None, "gloo", "nccl"])
def test_many_rounds_reach_gpu_tensors_whatever_carries_them(tmp_path, backend):
    torch.manual_seed(0)
    want = {f"large{n}": torch.randn(5000, 2000) for n in range(5)} | {f"small{n}": torch.randn(7) for n in range(9)}
    save_dcp(want, tmp_path)
    if backend:
        on_ranks(3, fill_gpu_tensors, tmp_path, want, backend=backend)
    else:
        fill_gpu_tensors(tmp_path, want)


@pytest.mark.parametrize("save", [save_dcp, torch.save])
def test_a_model_saved_from_a_gpu_converts_and_verify_runs_it_there(tmp_path, save):
    model = tiny_model().cuda()
    model.config.save_pretrained(tmp_path / "origin")
    save(model.state_dict(), tmp_path / "model.pt")
    ok("convert", tmp_path / "model.pt", tmp_path / "out", origin_hf_dir=tmp_path / "origin")
    assert_same_tensors(hf_weights(tmp_path / "out"), model.state_dict())
    assert "ran on the GPU" in ok("verify", tmp_path / "out", load=True).err
