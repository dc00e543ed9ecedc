"""Tiny Megatron checkpoints, laid out with plain torch and none of the product's rules.

`save_megatron(tiny_model(), run, iteration=20)` saves a Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE model of
transformers, in one process and without Megatron. test_real_megatron.py has the real trainer's saves.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import torch

from tests.helpers import hf_weights, save_dcp

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
TRACKER = "latest_checkpointed_iteration.txt"


def on_disk(model):
    """The right answer: what transformers itself saves."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in hf_weights(folder).items()}


def megatron_layer(hf, groups):
    """One layer's tensors, with Transformer Engine's names and with experts numbered as `weight7`."""
    sparse = "mlp.gate.weight" in hf
    layer = {
        "self_attention.linear_qkv.layer_norm_weight": hf["input_layernorm.weight"],
        "self_attention.linear_proj.weight": hf["self_attn.o_proj.weight"],
        "pre_mlp_layernorm.weight" if sparse else "mlp.linear_fc1.layer_norm_weight": hf[
            "post_attention_layernorm.weight"
        ],
    }
    for kind in ("weight", "bias"):
        if f"self_attn.q_proj.{kind}" in hf:
            by_group = zip(*(hf[f"self_attn.{part}_proj.{kind}"].chunk(groups) for part in "qkv"), strict=True)
            layer[f"self_attention.linear_qkv.{kind}"] = torch.cat([rows for group in by_group for rows in group])
    for part in "qk":
        if f"self_attn.{part}_norm.weight" in hf:
            layer[f"self_attention.{part}_layernorm.weight"] = hf[f"self_attn.{part}_norm.weight"]
    mlps = {"mlp.linear_fc{}.weight": "mlp"}
    if sparse:
        layer["mlp.router.weight"] = hf["mlp.gate.weight"]
        mlps = {f"mlp.experts.linear_fc{{}}.weight{n}": f"mlp.experts.{n}" for n in range(len(hf["mlp.gate.weight"]))}
    for ours, theirs in mlps.items():
        layer[ours.format(1)] = torch.cat([hf[f"{theirs}.gate_proj.weight"], hf[f"{theirs}.up_proj.weight"]])
        layer[ours.format(2)] = hf[f"{theirs}.down_proj.weight"]
    return layer


def under(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _whole(model, rows):
    hf, config = on_disk(model), model.config

    def padded(tensor):
        return torch.cat([tensor, torch.full((rows - len(tensor), tensor.shape[1]), 7, dtype=tensor.dtype)])

    ends = {
        EMBEDDING: padded(hf["model.embed_tokens.weight"]),
        "decoder.final_layernorm.weight": hf["model.norm.weight"],
    }
    if not config.tie_word_embeddings:
        ends[OUTPUT] = padded(hf["lm_head.weight"])
    layers = (under(f"model.layers.{n}.", hf) for n in range(config.num_hidden_layers))
    return ends, [megatron_layer(layer, config.num_key_value_heads) for layer in layers]


def _of_rank(name, tensor, rank, ranks):
    if "norm" in name or "router" in name:
        return tensor.clone()
    if "linear_fc1" in name:
        return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])
    return tensor.chunk(ranks, 1 if "linear_proj" in name or "linear_fc2" in name else 0)[rank].clone()


def _with_experts(layer, style):
    """`layer` has `weight7`. The other styles are a list of modules, one stacked tensor, and the old GroupedMLP."""
    if style == "sequential":
        return {
            re.sub(r"experts\.(.*weight)(\d+)", r"experts.local_experts.\2.\1", name): t for name, t in layer.items()
        }
    if style == "grouped" or "mlp.router.weight" not in layer:
        return layer
    result = {name: tensor for name, tensor in layer.items() if ".experts." not in name}
    for number in (1, 2):
        experts = torch.stack([t for name, t in layer.items() if f"experts.linear_fc{number}" in name])
        if style == "old":
            hidden = layer["mlp.router.weight"].shape[1]
            result[f"mlp.experts.weight{number}"] = experts.mT.reshape((hidden, -1) if number == 1 else (-1, hidden))
        else:
            result[f"mlp.experts.{'experts.' * (style == 'dist')}linear_fc{number}.weight"] = experts
    return result


def _save_legacy(ends, layers, common, folder, stages, experts, edit):
    args = common["args"]
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    ep, etp = args.expert_model_parallel_size, args.expert_tensor_parallel_size
    stages = stages or [len(layers) // pp] * pp
    local = (args.num_experts or 0) // ep
    for stage in range(pp):
        for rank in range(max(tp, ep * etp)):
            state, ep_rank = dict(common), rank // etp % ep
            for chunk in range(stage, len(stages), pp):
                held = {EMBEDDING: ends[EMBEDDING]} if chunk == 0 else {}
                if chunk == len(stages) - 1:
                    held |= {OUTPUT: ends[EMBEDDING]} if pp > 1 else {}
                    held |= {name: tensor for name, tensor in ends.items() if name != EMBEDDING}
                model = {name: _of_rank(name, tensor, rank % tp, tp) for name, tensor in held.items()}
                for number, layer in enumerate(layers[sum(stages[:chunk]) :][: stages[chunk]]):
                    mine = {"self_attention.linear_qkv._extra_state": None}
                    for name, tensor in layer.items():
                        if not (expert := re.fullmatch(r"(.*weight)(\d+)", name)):
                            mine[name] = _of_rank(name, tensor, rank % tp, tp)
                        elif int(expert[2]) // local == ep_rank:
                            mine[f"{expert[1]}{int(expert[2]) % local}"] = _of_rank(name, tensor, rank % etp, etp)
                    model |= {f"decoder.layers.{number}.{name}": t for name, t in _with_experts(mine, experts).items()}
                state["model" if len(stages) == pp else f"model{chunk // pp}"] = model
            name = f"mp_rank_{rank % tp:02d}" + f"_{stage:03d}" * (pp > 1) + f"_{ep_rank:03d}" * (ep > 1)
            edit(state, name)
            (folder / name).mkdir(parents=True, exist_ok=True)
            torch.save(state, folder / name / "model_optim_rng.pt")


def _save_dist(ends, layers, common, folder, edit):
    layers = [_with_experts(layer, "dist") for layer in layers]
    state = ends | {f"decoder.layers.{name}": torch.stack([layer[name] for layer in layers]) for name in layers[0]}
    edit({"model": state}, "")
    save_dcp(state, folder)
    torch.save(common, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "common_backend": "torch"}))


def _save_fsdp(ends, layers, common, folder, edit):
    model = dict(ends)
    for number, layer in enumerate(layers):
        for name, tensor in layer.items():
            halves = dict(zip(("_w", "_v"), tensor.chunk(2), strict=True)) if "fc1.weight" in name else {"": tensor}
            model |= {f"decoder.layers.{number}.{name}{end}": half.clone() for end, half in halves.items()}
    edit({"model": model}, "")
    optimizer = {"state": {f"module.module.{name}": {"exp_avg": t.float()} for name, t in model.items()}}
    save_dcp({**common, "model": {f"module.{name}": t for name, t in model.items()}, "optimizer": optimizer}, folder)


def save_megatron(
    model,
    run,
    iteration=20,
    *,
    format="torch_dist",
    tp=1,
    pp=1,
    ep=1,
    etp=None,
    stages=None,
    experts="grouped",
    args=(),
    common=(),
    edit=lambda state, rank: None,
):
    """Save one iteration into the run's folder, move the tracker to it, and give the run's folder.

    `stages` are the layers of each pipeline chunk, and more than `pp` of them make a virtual pipeline. `args` and
    `common` override what is saved; `args=None` saves none. `edit` may change a file's dict before it is saved.
    """
    config, run = model.config, Path(run)
    saved = argparse.Namespace(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        group_query_attention=True,
        num_query_groups=config.num_key_value_heads,
        kv_channels=config.head_dim,
        num_experts=getattr(config, "num_experts", None),
        swiglu=True,
        vocab_size=config.vocab_size,
        untie_embeddings_and_output_weights=not config.tie_word_embeddings,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp or tp,
    )
    vars(saved).update(args or ())
    state = {"args": saved, "checkpoint_version": 3.0, "iteration": iteration, **dict(common)}
    ends, layers = _whole(model, -(-config.vocab_size // (128 * tp)) * 128 * tp)
    folder = run / (iteration if iteration == "release" else f"iter_{iteration:07d}")

    def finish(state, rank):
        edit(state, rank)
        if args is None:
            state.pop("args", None)

    if format == "legacy":
        _save_legacy(ends, layers, state, folder, stages, experts, finish)
    else:
        state = {key: value for key, value in state.items() if key != "args" or args is not None}
        (_save_dist if format == "torch_dist" else _save_fsdp)(ends, layers, state, folder, edit)
    (run / TRACKER).write_text(str(iteration))
    return run
