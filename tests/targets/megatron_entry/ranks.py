"""Megatron-LM's own entry on two gloo ranks: `python -m tests.targets.megatron_entry.ranks TASKS.json`.

Its parser takes a task's words, its builder makes the model, and `load_checkpoint` fills it. The ranks then do what the
task asks, and each saves its outcome or its traceback.
"""

import argparse
import contextlib
import datetime
import io
import json
import logging
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.checkpoint import CheckpointException

from tests.trainers.megatron import on_cpu
from tests.trainers.megatron.bridge import stand_ins

RANKS = 2
_OF_A_RUN = "--micro-batch-size 1 --seq-length 8 --tokenizer-type NullTokenizer --mock-data --train-iters 1 --lr 1"
_FOR_A_CPU = """--use-cpu-initialization --no-initialization --no-rope-fusion --no-gradient-accumulation-fusion
    --no-persist-layer-norm --no-masked-softmax-fusion --no-bias-dropout-fusion --no-bias-swiglu-fusion
    --no-one-logger --no-save-optim --no-save-rng --disable-mamba-mem-eff-path"""
_OF_SLIME = ("--post-self-attn-layernorm", "--post-mlp-layernorm")
"""Its patch adds these to the parser, for its own layers."""


def _configured(parser, words):
    from megatron.training import argument_utils, arguments, global_vars

    if any(word.startswith("slime_plugins.") for word in words):
        words = [word for word in words if word not in _OF_SLIME]
    args, unknown = parser.parse_known_args([*words, *_OF_A_RUN.split(), *_FOR_A_CPU.split()])
    assert not unknown, f"the parser does not take {unknown}"
    args.rank, args.world_size = dist.get_rank(), RANKS
    args._is_global_batch_size_explicitly_specified = False
    if args.spec and args.spec[0].startswith("slime_plugins."):
        args.spec = None
    arguments.validate_args(args)
    global_vars.unset_global_variables()
    run = argument_utils.pretrain_cfg_container_from_args(args)
    global_vars.set_global_variables(args, run)
    return args, run


def _built(args, run):
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

    for name in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):
        os.environ.pop(name, None)  # the model before chose its kernel there
    names = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    degrees = {f"{name}_parallel_size": getattr(args, f"{name}_parallel_size") for name in names}
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**degrees, create_gloo_process_groups=False)
    builder = run.model.get_builder_cls()(run.model)
    return builder.build_model(ProcessGroupCollection.use_mpu_process_groups()).eval()


def _load(model):
    from megatron.training import checkpointing

    for tensor in model.state_dict().values():
        if torch.is_tensor(tensor) and tensor.is_floating_point():
            tensor.fill_(torch.nan)  # whatever fails to load will show
    checkpointing.load_checkpoint([model], None, None, restore_training_state=True)


def _outcome(parser, task):
    from megatron.training import checkpointing

    args, run = _configured(parser, task["words"])
    if task["goal"] == "parse":
        return None
    model = _built(args, run)
    if task["goal"] == "keys":
        return sorted({shard.key for shard in on_cpu.sharded(model)["model"].values() if hasattr(shard, "key")})
    _load(model)
    if task["goal"] == "save":
        return checkpointing.save_checkpoint(7, [model], None, None, 0)
    tokens = torch.tensor(task["tokens"])
    model.mtp_process, model.config.mtp_num_layers = False, None
    with torch.no_grad():
        return model(tokens, torch.arange(tokens.shape[1])[None], None, runtime_gather_output=True)


def _on_host(tensor, as_numpy=False, record_stream=False):
    """Megatron's own makes an array only of a tensor that is on a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _rank(rank, parser, tasks, meeting):
    from megatron.core.transformer.moe import token_dispatcher

    on_cpu.patch_newest()
    torch.cuda.Stream.record_event = lambda self: self
    # Where Transformer Engine seems installed, even local layers end in its norm.
    stand_ins.RMSNorm.forward = lambda self, x: F.rms_norm(x, self.weight.shape, self.weight, self.eps)
    stand_ins.LayerNorm.forward = lambda self, x: F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
    token_dispatcher.maybe_move_tensor_to_cpu = _on_host
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=20)
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=RANKS, timeout=patience)
    for task in tasks:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                outcome = {"result": _outcome(parser, task)}
        except (Exception, CheckpointException):
            outcome = {"fault": traceback.format_exc()}
        torch.save(outcome, f"{task['outcome']}_{rank}.pt")
    dist.barrier()
    os._exit(0)


def main(path):
    os.environ.update(TORCHDYNAMO_DISABLE="1", NO_VCS_VERSION="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    logging.disable(logging.WARNING)
    stand_ins.install()
    from megatron.training import arguments

    arguments.get_device_arch_version = lambda: 9
    torch.cuda.get_device_capability = lambda: (9, 0)
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False))
    tasks, context = json.loads(path.read_text()), multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(n, parser, tasks, path.with_suffix(".meet"))) for n in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
