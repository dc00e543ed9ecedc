"""Megatron-Bridge on two gloo ranks: `python -m tests.trainers.megatron.bridge.ranks TASKS.json`.

For each task, Bridge builds the model of a Hugging Face folder and imports its weights by its own mapping. Megatron
saves that model in both formats. It then loads each checkpoint that we wrote, and must hold the same values again.
Each rank writes what went wrong, if anything, to `faults_RANK.json` in the task's folder.
"""

import contextlib
import dataclasses
import datetime
import importlib
import io
import json
import logging
import multiprocessing
import os
import re
import sys
import traceback
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from tests.trainers.megatron import on_cpu
from tests.trainers.megatron.bridge import kimi_tower, stand_ins

RANKS = 2
ITERATION = "iter_0000007"
_PLAIN = {
    "use_cpu_initialization": True,
    "perform_initialization": False,
    "gradient_accumulation_fusion": False,
    "apply_rope_fusion": False,
    "moe_permute_fusion": False,
    "moe_token_dispatcher_type": "alltoall",
    "moe_shared_expert_overlap": False,
    "use_mamba_mem_eff_path": False,
}


def _built(bridge, task):
    """This rank's part of the model, and the settings that Bridge would save beside it."""
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

    for name in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):
        os.environ.pop(name, None)  # the model before chose its kernel there
    parallel_state.destroy_model_parallel()
    expert_tp = {"expert_tensor_parallel_size": task["settings"].get("expert_tensor_parallel_size")}
    parallel_state.initialize_model_parallel(**task["degrees"], **expert_tp, create_gloo_process_groups=False)
    as_config = getattr(bridge._model_bridge, "USE_MODEL_CONFIG_FOR_CONVERSION", False)
    settings = bridge.get_model_config() if as_config else bridge.to_megatron_provider(load_weights=False)
    for name, value in (_PLAIN | task["degrees"] | task["settings"]).items():
        if hasattr(settings, name):
            setattr(settings, name, value)
    settings.pipeline_dtype = settings.params_dtype
    if hasattr(bridge._model_bridge, "configure_pipeline_layout"):
        bridge._model_bridge.configure_pipeline_layout(settings)
    options = {"wrap_with_ddp": False, "mixed_precision_wrapper": None}
    if as_config:
        groups = ProcessGroupCollection.use_mpu_process_groups()
        [model] = bridge.get_model(settings, load_weights=False, pg_collection=groups, **options)
    else:
        settings.finalize()
        [model] = settings.provide_distributed_model(use_cpu_initialization=True, **options)
    return model, settings


def _weights(model):
    state = model.state_dict()
    return {name: tensor for name, tensor in state.items() if torch.is_tensor(tensor) and "_extra_state" not in name}


def _spoil(model):
    """Whatever fails to load will show."""
    for tensor in _weights(model).values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)


def _write_run_config(settings, path):
    from megatron.bridge.training.utils.config_utils import _ConfigContainerBase

    container = dataclasses.make_dataclass("Run", [("model", object)], bases=(_ConfigContainerBase,), kw_only=True)
    container(model=settings).to_yaml(str(path))


def _sharded(model):
    """In Bridge's Falcon-H1 each TP rank claims to own the norms, and the save would fail."""
    from megatron.core import parallel_state

    state = on_cpu.sharded(model)
    for name, shard in state["model"].items():
        if type(model).__name__ == "FalconH1Model" and re.search(r"(final_|[0-9]\.)norm\.", name):
            shard.replica_id = (0, parallel_state.get_tensor_model_parallel_rank(), 0)
    return state


def _save(model, settings, home):
    from megatron.core import dist_checkpointing

    common = {"checkpoint_version": 3.0, "iteration": 7}
    folder = home / "torch_dist" / ITERATION
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(common | _sharded(model), str(folder))
    path = on_cpu.rank_file(home / "legacy" / ITERATION)
    path.parent.mkdir(parents=True)
    torch.save(common | {"model": model.state_dict_for_save_checkpoint()}, path)
    if dist.get_rank() == 0:
        for kind in ("torch_dist", "legacy"):
            _write_run_config(settings, home / kind / ITERATION / "run_config.yaml")
            (home / kind / "latest_checkpointed_iteration.txt").write_text("7")


def _differences(model, imported, run):
    from megatron.core import dist_checkpointing

    _spoil(model)
    folder = run / "release"
    if (folder / "metadata.json").exists():
        state = dist_checkpointing.load(_sharded(model), str(folder))
    else:
        saved = torch.load(on_cpu.rank_file(folder), weights_only=False)["model"]  # with 0.16's name for an MTP layer
        state = {"model": {name.replace(".transformer_layer.", ".mtp_model_layer."): t for name, t in saved.items()}}
    keys = model.load_state_dict(state["model"], strict=False)  # as the trainers do, where FP8 state is absent
    faults = [f"{run.name} lacks {name}" for name in keys.missing_keys if "_extra_state" not in name]
    faults += [f"{run.name} has no place for {name}" for name in keys.unexpected_keys if "_extra_state" not in name]
    differing = [name for name, tensor in _weights(model).items() if not torch.equal(tensor, imported[name])]
    return faults + [f"{run.name} differs in {name}" for name in differing]


def _faults(task):
    from megatron.bridge.models.conversion.auto_bridge import AutoBridge

    home = Path(task["home"])
    bridge = AutoBridge.from_hf_pretrained(task["hf"])
    for key, value in task["published"].items():
        vars(bridge.hf_pretrained.config).setdefault(key, value)
    model, settings = _built(bridge, task)
    _spoil(model)
    bridge.load_hf_weights([model])
    imported = {name: tensor.clone() for name, tensor in _weights(model).items()}
    _save(model, settings, home)
    return [fault for run in task["ours"] for fault in _differences(model, imported, Path(run))]


def _rank(rank, tasks, meeting):
    on_cpu.patch_newest()
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=RANKS, timeout=patience)
    for task in tasks:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                faults = _faults(task)
        except (Exception, CheckpointException):
            faults = [traceback.format_exc()]
        Path(task["home"], f"faults_{rank}.json").write_text(json.dumps(faults))
    dist.barrier()
    os._exit(0)


def main(path):
    os.environ.update(TORCHDYNAMO_DISABLE="1", NO_VCS_VERSION="1")
    logging.disable(logging.WARNING)
    tasks = json.loads(path.read_text())
    stand_ins.install()
    for folder in {task["folder"] for task in tasks}:
        importlib.import_module(f"megatron.bridge.models.{folder}")
    if "megatron.bridge.models.kimi_vl" in sys.modules:
        kimi = sys.modules["megatron.bridge.models.kimi_vl.modeling_kimi_k25_vl"]
        kimi.get_class_from_dynamic_module = kimi_tower.class_from
        kimi._configure_kimi_vision_attention = lambda *args: None
    if "megatron.bridge.models.minimax_m2" in sys.modules:
        minimax = sys.modules["megatron.bridge.models.minimax_m2.minimax_m2_bridge"]
        minimax.torch = types.SimpleNamespace(**vars(torch) | {"device": lambda *_: "cpu"})
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(rank, tasks, path.with_suffix(".meet"))) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
