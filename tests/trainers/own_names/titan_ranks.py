"""torchtitan 0.4 on two CPU ranks: `python -m tests.trainers.own_names.titan_ranks FOLDER`.

Each family's debug model, made smaller, is sharded by FSDP2 and saved by torchtitan's own checkpointer, with its
optimizer and an EMA. Plain float32 torch stands in for the attention and expert kernels.
"""

import functools
import importlib
import logging
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

TOKENS = torch.arange(3, 1003, 70)
_HEADS = {"n_heads": 4, "n_kv_heads": 2}
_LATENT = {"q_lora_rank": 18, "kv_lora_rank": 28, "qk_nope_head_dim": 10, "v_head_dim": 14, "dense_hidden_dim": 44}
FLAVORS = {
    "llama": ("llama3", "debugmodel", {"_build_llama3_layers": {"hidden_dim": 44, "n_kv_heads": 4}}),
    "qwen3": ("qwen3", "debugmodel", {"_build_qwen3_layers": _HEADS | {"hidden_dim": 44}}),
    "qwen3_moe": (
        "qwen3",
        "debugmodel_moe",
        {"_build_qwen3_moe_layers": _HEADS | {"moe_hidden_dim": 12, "num_experts": 5, "top_k": 2}},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        "debugmodel",
        {"_build_dsv3_layers": _LATENT | {"n_heads": 3, "moe_hidden_dim": 12}},
    ),
    "gpt_oss": (
        "gpt_oss",
        "debugmodel",
        {"_build_gptoss_layers": {"hidden_dim": 12}, "_make_gptoss_attn_config": _HEADS},
    ),
}
"""model_type -> torchtitan's package, its flavor, and other sizes for the flavor's builders."""


def _attention(self, q, k, v, *, scale=None, out_transform=None, **_):
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = scores + torch.full((len(q), len(q)), -torch.inf).triu(1)[:, None]
    out = torch.einsum("qhk,khd->qhd", scores.softmax(-1), v)
    return out_transform(out, scores.logsumexp(-1)) if out_transform else out


def _grouped_mm(self, *, input_RI, weight_EOI, offsets_E):
    rows = input_RI.tensor_split(offsets_E.long())
    return torch.cat([own @ weight.T for own, weight in zip(rows, weight_EOI, strict=False)])


def _import_torchtitan():
    """It is written for torch 2.15."""
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
    from torchtitan.models.common.attention.attention import VarlenInnerAttention
    from torchtitan.models.common.linear.linear import GroupedLinear

    VarlenInnerAttention.forward, GroupedLinear._grouped_mm = _attention, _grouped_mm
    torch.Tensor.bfloat16 = lambda self: self  # experts cast to it whatever the model's dtype


def _built(kind):
    from torchtitan.config.parallelism import ParallelismConfig

    package, flavor, builders = FLAVORS[kind]
    flavors = importlib.import_module(f"torchtitan.models.{package}.flavors")
    for name, sizes in builders.items():
        fewer = {"n_layers": 2} if name.endswith("_layers") else {}
        setattr(flavors, name, functools.partial(_with_sizes, getattr(flavors, name), sizes | fewer))
    model = flavors.build_model_config(
        flavor, parallelism=ParallelismConfig(), seq_len=64, attn_backend="varlen"
    ).build()
    model.init_states()
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape) * 0.06 + (1 if "norm" in name else 0))
    return model.eval()


def _with_sizes(builder, sizes, **given):
    return builder(**given | sizes)


def _save(kind, root):
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.components.optim.ema import EMA
    from torchtitan.components.optim.lr_scheduler import LRSchedulersContainer
    from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

    model = _built(kind)
    with torch.no_grad():
        logits = model(TOKENS, torch.arange(len(TOKENS)))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    adam = AdamW.Config(pattern=".*", lr=0.0, fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=1).build(optimizers=optimizers, training_steps=9)
    for param in model.parameters():
        param.grad = 3 * param.detach()
    optimizers.step()
    parts = {"model_parts": [model], "optimizers": optimizers, "lr_schedulers": schedulers}
    parts |= {"ema": EMA.Config(decays=[0.75]).build(model_parts=[model]), "extra_states": {}, "sd_adapter": None}
    CheckpointManager.Config(interval=1, keep_latest_k=0).build(**parts, base_folder=str(root / kind)).save(1)
    if dist.get_rank() == 0:
        torch.save(logits, root / kind / "logits.pt")


def _rank(rank, root):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(root / "meet").as_uri(), rank=rank, world_size=2)
    for kind in FLAVORS:
        _save(kind, root)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    logging.disable(logging.WARNING)
    _import_torchtitan()
    torch.multiprocessing.start_processes(_rank, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
