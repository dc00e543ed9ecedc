"""Real megatron-core on a gloo rank: built from the flags that our jobs print, it loads, runs and saves a model."""

import argparse
import ast
import dataclasses
import functools
import shlex
import traceback
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.trainers.megatron import on_cpu
from tests.trainers.megatron.writer import TRACKER


def printed_flags(text):
    """The flags in a job's output, by their argument names."""

    def value(word):
        try:
            return ast.literal_eval(word)
        except (ValueError, SyntaxError):
            return word

    flags = {}
    for word in shlex.split(text[text.index("  --") :].replace("\\\n", " ")):
        if word.startswith("--"):
            values = flags[word[2:].replace("-", "_")] = []
        else:
            values.append(value(word))
    return {name: (values[0] if len(values) == 1 else values or True) for name, values in flags.items()}


def _config(flags):
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    gelu = functools.partial(F.gelu, approximate="none" if flags.get("no_bias_gelu_fusion") else "tanh")
    activations = {"swiglu": F.silu, "quick_geglu": quick_gelu, "gelu": gelu}
    kind = MLATransformerConfig if flags.get("multi_latent_attention") else TransformerConfig
    values = {field.name: flags[field.name] for field in dataclasses.fields(kind) if field.name in flags}
    values |= {"q_lora_rank": flags.get("q_lora_rank")} if flags.get("multi_latent_attention") else {}
    values |= {
        "num_query_groups": flags["num_query_groups"] if flags.get("group_query_attention") else None,
        "layernorm_epsilon": flags["norm_epsilon"],
        "add_bias_linear": not flags.get("disable_bias_linear"),
        "gated_linear_unit": bool(flags.get("swiglu") or flags.get("quick_geglu")),
        "activation_func": next(function for name, function in activations.items() if flags.get(name, name == "gelu")),
        "num_moe_experts": flags.get("num_experts"),
        "num_layers_in_last_pipeline_stage": flags.get("decoder_last_pipeline_num_layers"),
        "bf16": False,
    }
    config = kind(**values, use_cpu_initialization=True, perform_initialization=False, pipeline_dtype=torch.float32)
    if flags["position_embedding_type"] == "yarn":
        vars(config).update({name: value for name, value in flags.items() if name.startswith("yarn_")})
        config.yarn_rotary_scaling_factor = flags["rotary_scaling_factor"]
        config.yarn_correction_range_round_to_int = not flags.get("no_yarn_correction_range_round_to_int")
        config.yarn_mscale = config.yarn_mscale_all_dim = None
    return config


def _build(flags, tiny):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    from tests.trainers.megatron import plugins

    config = _config(flags)
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(
        config, use_transformer_engine=False, normalization=config.normalization
    )
    for layer in spec.layer_specs if config.multi_latent_attention else ():
        layer.submodules.self_attention.submodules.core_attention = plugins.LatentCore
    model = GPTModel(
        config,
        spec,
        flags["padded_vocab_size"],
        flags["max_position_embeddings"],
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=not flags.get("untie_embeddings_and_output_weights"),
        position_embedding_type=flags["position_embedding_type"],
        rotary_percent=flags.get("rotary_percent", 1.0),
        rotary_base=flags.get("rotary_base"),
        rope_scaling=flags.get("use_rope_scaling", False),
        rope_scaling_factor=flags.get("rope_scaling_factor", 8.0),
        mtp_block_spec=config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False),
    )
    plugins.adapt(model, flags, tiny and tiny.build)
    whole = (
        plugins.WithTower(model, tiny.build().model.visual, tiny.kind == "qwen3_vl") if tiny and tiny.vision else model
    )
    for tensor in whole.state_dict().values():
        if tensor is not None:
            tensor.fill_(torch.nan)  # whatever fails to load will show
    return model, whole.eval()


def _load(model, flags):
    from megatron.core import dist_checkpointing

    tracked = (Path(flags["load"]) / TRACKER).read_text()
    folder = Path(flags["load"]) / (tracked if tracked == "release" else f"iter_{int(tracked):07d}")
    if flags["ckpt_format"] == "torch_dist":
        state = dist_checkpointing.load(on_cpu.sharded(model), str(folder))
    else:
        state = torch.load(on_cpu.rank_file(folder), weights_only=True)
    for name in ("num_layers", "hidden_size", "num_attention_heads", "tensor_model_parallel_size"):
        assert getattr(state["args"], name) == flags[name], name
    model.load_state_dict(state["model"], strict=True)


def _logits(model, tokens):
    from megatron.core import parallel_state

    if not model.pre_process:
        dist.recv(
            hidden := torch.empty(tokens.shape[1], 1, model.config.hidden_size),
            parallel_state.get_pipeline_model_parallel_prev_rank(),
        )
        model.set_input_tensor(hidden)
    with torch.no_grad(), patch.object(model, "mtp_process", False), patch.object(model.config, "mtp_num_layers", None):
        output = model(tokens, torch.arange(tokens.shape[1])[None], None)
    if model.post_process:
        return output
    dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None


def _save(model, flags, run):
    """As the trainer does, into `run/torch_dist` and `run/legacy`."""
    from megatron.core import dist_checkpointing, parallel_state

    common = {"args": argparse.Namespace(**flags), "checkpoint_version": 3.0, "iteration": 7}
    folder = run / "torch_dist" / "iter_0000007"
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(common | on_cpu.sharded(model), str(folder))
    if parallel_state.get_expert_data_parallel_rank() == 0:
        path = on_cpu.rank_file(run / "legacy" / "iter_0000007")
        path.parent.mkdir(parents=True)
        torch.save({**common, "model": model.state_dict_for_save_checkpoint()}, path)
    if dist.get_rank() == 0:
        for kind in ("torch_dist", "legacy"):
            (run / kind).mkdir(exist_ok=True)
            (run / kind / TRACKER).write_text("7")


@dataclasses.dataclass
class Task:
    flags: dict
    tokens: torch.Tensor
    tiny: object = None
    save_to: Path | None = None


def work(tasks):
    """Each task's logits on the last stage, and None on the others."""
    manager = on_cpu.patch()
    from megatron.core import parallel_state

    names = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    results, current = {}, None
    try:
        for key, task in tasks.items():
            degrees = {f"{name}_parallel_size": task.flags[f"{name}_parallel_size"] for name in names}
            if degrees != current:
                parallel_state.destroy_model_parallel()
                parallel_state.initialize_model_parallel(**(current := degrees), create_gloo_process_groups=False)
            model, whole = _build(task.flags, task.tiny)
            _load(whole, task.flags)
            results[key] = _logits(model, task.tokens)
            if task.save_to:
                _save(whole, task.flags, task.save_to)
    except Exception:
        raise RuntimeError(f"{key}: {traceback.format_exc()}") from None
    finally:
        manager.shutdown()
    return results
