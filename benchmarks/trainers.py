"""Other trainers' saves of a 4 GB Llama, and `--to deepspeed`, beside `cp`: `python -m benchmarks.trainers FOLDER`."""

import argparse
import json
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks.meter import race

HIDDEN, INNER, WORDS, KEYS = 4096, 14336, 32000, 1024
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": HIDDEN, "vocab_size": WORDS}
CONFIG |= {"intermediate_size": INNER, "num_attention_heads": 32, "num_key_value_heads": 8}
FUSED = HIDDEN + 2 * KEYS


def filled(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.full(shape, 0.01, dtype=dtype)


def in_layers(start: str, shapes: dict[str, tuple[int, ...]], layers: int = 8) -> dict[str, torch.Tensor]:
    return {f"{start}{n}.{name}.weight": filled(*shape) for n in range(layers) for name, shape in shapes.items()}


def hf_weights(layers: int = 8) -> dict[str, torch.Tensor]:
    rows = {"q": HIDDEN, "k": KEYS, "v": KEYS, "o": HIDDEN}
    shapes = {f"self_attn.{x}_proj": (count, HIDDEN) for x, count in rows.items()}
    shapes |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    shapes |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    ends = {"model.embed_tokens.weight": filled(WORDS, HIDDEN), "lm_head.weight": filled(WORDS, HIDDEN)}
    return in_layers("model.layers.", shapes, layers) | ends | {"model.norm.weight": filled(HIDDEN)}


def save_origin(folder: Path, layers: int) -> None:
    folder.mkdir()
    save_file(hf_weights(layers), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))


def torchtitan(folder: Path) -> None:
    shapes = {"attention.qkv_linear.wqkv": (FUSED, HIDDEN), "attention.wo": (HIDDEN, HIDDEN), "ffn_norm": (HIDDEN,)}
    shapes |= {"feed_forward.w13": (2, INNER, HIDDEN), "feed_forward.w2": (HIDDEN, INNER), "attention_norm": (HIDDEN,)}
    ends = {"tok_embeddings.weight": filled(WORDS, HIDDEN), "lm_head.weight": filled(WORDS, HIDDEN)}
    dcp.save(in_layers("layers.", shapes) | ends | {"norm.weight": filled(HIDDEN)}, checkpoint_id=folder)


def megatron_llm(folder: Path, tp: int = 4) -> None:
    shapes = {"self_attention.query_key_value": (FUSED // tp, HIDDEN), "self_attention.dense": (HIDDEN, HIDDEN // tp)}
    shapes |= {"mlp.dense_h_to_4h": (2 * INNER // tp, HIDDEN), "mlp.dense_4h_to_h": (HIDDEN, INNER // tp)}
    shapes |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    model = {"encoder": in_layers("layers.", shapes) | {"final_layernorm.weight": filled(HIDDEN)}}
    model |= {"embedding": {"word_embeddings.weight": filled(WORDS // tp, HIDDEN)}}
    model |= {"lm_head": filled(WORDS // tp, HIDDEN)}
    args = argparse.Namespace(glu_activation="swiglu", num_attention_heads_kv=8)
    for rank in range(tp):
        (folder / "release" / f"mp_rank_{rank:02}").mkdir(parents=True)
        tree = {"args": args, "checkpoint_version": 3.0, "model": {"language_model": model}}
        torch.save(tree, folder / "release" / f"mp_rank_{rank:02}" / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("release")


def torch_checkpointing(folder: Path, ranks: int = 4) -> None:
    folder.mkdir()
    weights, mesh = hf_weights(), {"mesh_shape": (ranks,), "mesh_data": tuple(range(ranks))}
    listed, files = {}, {}
    for name, tensor in weights.items():
        data = {"global_shape": list(tensor.shape), "mesh_spec": mesh, "placements": [{"type": "Shard", "dim": 0}]}
        sharding = {"type": "DTensorShardingMetadata", "data": data}
        listed[json.dumps([name])] = [{"ranks": mesh["mesh_data"], "sharding_metadata": sharding}]
    for rank in range(ranks):
        files[rank] = {"file_path": f"model_{rank}.safetensors"}
        files[rank]["serialization_format"] = {"type": "SafetensorsSerialization"}
        save_file({name: t.chunk(ranks)[rank] for name, t in weights.items()}, folder / files[rank]["file_path"])
    items = {"model": {"nested_path_to_metadata": listed, "rank_to_layout_info": files}}
    (folder / "metadata.pkl").write_bytes(pickle.dumps({"metadata": items, "version": "2.0", "world_size": ranks}))


def bridge_lora(folder: Path, rank: int = 32) -> None:
    shapes = {"self_attention.linear_qkv": (FUSED, HIDDEN), "self_attention.linear_proj": (HIDDEN, HIDDEN)}
    shapes |= {"mlp.linear_fc1": (2 * INNER, HIDDEN), "mlp.linear_fc2": (HIDDEN, INNER)}
    factors = {}
    for module, (rows, columns) in shapes.items():
        factors[f"decoder.layers.{module}.adapter.linear_in.weight"] = filled(8, rank, columns)
        factors[f"decoder.layers.{module}.adapter.linear_out.weight"] = filled(8, rows, rank)
    dcp.save(factors, checkpoint_id=folder)
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def with_adam(folder: Path) -> None:
    """Of a model with one layer, as the optimizer takes six times the room."""
    weights = {name: tensor.float() for name, tensor in hf_weights(layers=1).items()}
    state = {name: {"step": torch.tensor(3.0), "exp_avg": t, "exp_avg_sq": t} for name, t in weights.items()}
    group = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "params": list(weights)}
    dcp.save({"model": weights, "optimizer": {"state": state, "param_groups": [group]}}, checkpoint_id=folder)


def main(root: Path, rounds: int) -> None:
    warnings.simplefilter("ignore")
    root.mkdir(parents=True)
    save_origin(root / "origin", layers=8)
    save_origin(root / "small", layers=1)
    convert = ["ckptjobs", "convert", "in", "out", "--origin-hf-dir", "origin"]
    paths = {
        torchtitan: convert,
        megatron_llm: convert,
        torch_checkpointing: convert,
        bridge_lora: [*convert, "--lora", "merge", "--lora-alpha", "32"],
        with_adam: ["ckptjobs", "migrate", "in", "out", "--origin-hf-dir", "small", "--to", "deepspeed"],
    }
    for save, command in paths.items():
        save(root / "in")
        race(save.__name__, command, root, rounds, copied="origin" if save is bridge_lora else "in")
        shutil.rmtree(root / "in")
    shutil.rmtree(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]), rounds=int(sys.argv[2]) if sys.argv[2:] else 3)
