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


@functools.cache
def patch():
    os.environ.update(TORCHDYNAMO_DISABLE="1", NO_VCS_VERSION="1")
    warnings.simplefilter("ignore")
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.moe import moe_utils

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.set_device = torch.Tensor.record_stream = _nothing
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.cuda.stream = CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    for name in ("tensor", "zeros", "ones", "empty", "arange"):
        setattr(torch, name, _without_cuda(getattr(torch, name)))
    moe_utils.te_general_gemm = None
    multi_latent_attention.HAVE_TE = False
    multiprocessing.set_start_method("fork", force=True)
    manager = multiprocessing.Manager()
    filesystem_async._results_queue = manager.Queue()  # its own would spawn a process, which is slow
    return manager
