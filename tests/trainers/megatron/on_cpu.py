"""Sends megatron-core's CUDA calls to the CPU. Only a rank's own process may call `patch`."""

import contextlib
import functools
import multiprocessing
import os
import warnings

import torch


def _nothing(*args, **kwargs):
    return None


class _Stream:
    __init__ = wait_stream = wait_event = record_event = synchronize = _nothing


def _without_cuda(make):
    def wrapped(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return make(*args, **kwargs)

    return wrapped


def _patch_torch():
    os.environ.update(TORCHDYNAMO_DISABLE="1", NO_VCS_VERSION="1")
    warnings.simplefilter("ignore")
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.set_device = torch.Tensor.record_stream = _nothing
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.cuda.stream = CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    for name in ("tensor", "zeros", "ones", "empty", "arange"):
        setattr(torch, name, _without_cuda(getattr(torch, name)))
    multiprocessing.set_start_method("fork", force=True)


@functools.cache
def patch():
    """For megatron-core 0.16."""
    _patch_torch()
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None
    multi_latent_attention.HAVE_TE = False
    manager = multiprocessing.Manager()
    filesystem_async._results_queue = manager.Queue()  # its own would spawn a process, which is slow
    return manager


def patch_newest():
    """For megatron-core 0.21."""
    _patch_torch()
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding

    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *rest: self._get_emb_and_scale(length, offset)
    warnings.warn = _nothing  # it passes a keyword of Python 3.12


def rank_file(folder):
    """This rank's file in the legacy format."""
    from megatron.core import parallel_state as ranks

    name = f"mp_rank_{ranks.get_tensor_model_parallel_rank():02d}"
    if ranks.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{ranks.get_pipeline_model_parallel_rank():03d}"
    if ranks.get_expert_model_parallel_world_size() > 1:
        name += f"_{ranks.get_expert_model_parallel_rank():03d}"
    return folder / name / "model_optim_rng.pt"


def sharded(model):
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {"model": model.sharded_state_dict(metadata={"dp_cp_group": group})}
