"""Megatron-Bridge's LoRA on two CPU ranks: `python -m tests.trainers.megatron.bridge.lora_ranks TASKS.json`.

For each task, Bridge adapts the model of a Hugging Face folder. Its adapter is saved as its trainer saves it, and its
logits beside that. Plain torch computes for the layers of `stand_ins`.
"""

import dataclasses
import importlib
import json
import logging
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.nn import functional

from tests.trainers.megatron import on_cpu
from tests.trainers.megatron.bridge import ranks, stand_ins

TOKENS = torch.arange(3, 15)[None]


def _norm(self, x):
    return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


def _product(layer, x, weight):
    out = x @ weight.T
    if layer.parallel_mode == "row" and layer.tp_size > 1:
        dist.all_reduce(out)
    return out


def _linear(self, x, **_):
    return _product(self, x, self.weight)


def _norm_and_linear(self, x, **_):
    x = functional.rms_norm(x, x.shape[-1:], self.layer_norm_weight, self.config.layernorm_epsilon)
    return (_linear(self, x), x) if getattr(self, "return_layernorm_output", False) else _linear(self, x)


def _grouped_linear(self, x, counts, **_):
    rows = x.split([int(count) for count in counts])
    return torch.cat([_product(self, own, getattr(self, f"weight{expert}")) for expert, own in enumerate(rows)])


def _attention(self, query, key, value, *_, **__):
    heads_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    out = functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return out.permute(2, 0, 1, 3).flatten(2)


def _compute_in_plain_torch():
    stand_ins.RMSNorm.forward, stand_ins.Linear.forward = _norm, _linear
    stand_ins.LayerNormLinear.forward, stand_ins.GroupedLinear.forward = _norm_and_linear, _grouped_linear
    stand_ins.DotProductAttention.forward = _attention


def _train(model, lora, degrees):
    """Ranks that hold parts of one factor get different values, and ranks that hold copies the same."""
    for number, (name, param) in enumerate(model.named_parameters()):
        if ".adapter." in name:
            is_own = "tensor_model_parallel_size" in degrees or (".experts." in name and not lora.share_expert_adapters)
            generator = torch.Generator().manual_seed(2 * number + (dist.get_rank() if is_own else 0))
            param.data.copy_(torch.randn(param.shape, generator=generator) * 0.15)


def _save(task):
    from megatron.bridge.models.conversion.auto_bridge import AutoBridge
    from megatron.bridge.peft.lora import LoRA
    from megatron.bridge.training.utils.config_utils import _ConfigContainerBase
    from megatron.core import dist_checkpointing

    home, bridge = Path(task["home"]), AutoBridge.from_hf_pretrained(task["hf"])
    model, settings = ranks._built(bridge, task)
    bridge.load_hf_weights([model])
    lora = LoRA(dim=4, alpha=6, **task["lora"])
    [model] = lora([model], training=True)
    lora.set_params_to_save([model])
    _train(model, lora, task["degrees"])
    with torch.no_grad():
        logits = model.eval()(TOKENS, torch.arange(TOKENS.numel())[None], None, runtime_gather_output=True)

    folder = home / "run" / ranks.ITERATION
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    whole = on_cpu.sharded(model)["model"]
    adapter = {
        name: part for name, part in whole.items() if lora.adapter_key_filter(name) and "_extra_state" not in name
    }
    dist_checkpointing.save({"model": adapter, "iteration": 7}, str(folder))
    if dist.get_rank() == 0:
        fields = [("model", object), ("peft", object)]
        container = dataclasses.make_dataclass("Run", fields, bases=(_ConfigContainerBase,), kw_only=True)
        container(model=settings, peft=lora).to_yaml(str(folder / "run_config.yaml"))
        (folder.parent / "latest_checkpointed_iteration.txt").write_text("7")
        torch.save(logits, home / "logits.pt")


def _rank(rank, path):
    on_cpu.patch_newest()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=path.with_suffix(".meet").as_uri(), rank=rank, world_size=ranks.RANKS)
    for task in json.loads(path.read_text()):
        _save(task)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    os.environ.update(TORCHDYNAMO_DISABLE="1", NO_VCS_VERSION="1")
    logging.disable(logging.WARNING)
    _compute_in_plain_torch()
    stand_ins.install()
    for module in ("models.llama", "models.qwen", "peft.lora"):
        importlib.import_module(f"megatron.bridge.{module}")
    torch.multiprocessing.start_processes(_rank, (Path(sys.argv[1]),), nprocs=ranks.RANKS, start_method="fork")
