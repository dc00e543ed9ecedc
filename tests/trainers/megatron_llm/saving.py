"""A tiny model with Megatron-LLM's names and parameter order, trained and saved as that trainer does."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

TRACKER = "latest_checkpointed_iteration.txt"


@dataclass
class Model:
    heads: int = 8
    groups: int = 4
    head: int = 6
    hidden: int = 20
    layers: int = 4
    bias: bool = True
    tied: bool = False
    dtype: torch.dtype = torch.bfloat16
    seed: int = 0

    @property
    def rows(self):
        return (self.heads + 2 * self.groups) * self.head

    def noise(self, what, *shape):
        generator = np.random.default_rng([self.seed, *what.encode()])
        return torch.from_numpy(generator.standard_normal(shape, np.float32))

    def qkv(self, what, pairs, *columns):
        """Each head has first and second components, which rotate together. `pairs` interleaves them."""
        queries = self.heads // self.groups
        first, second = self.noise(what, 2, self.groups, queries + 1, self.head // 2, *columns)
        turning = torch.stack([first, second], 3 if pairs else 2).flatten(2, 3)
        values = self.noise(what + "v", self.groups, 1, self.head, *columns)
        return torch.cat([turning, values], 1).flatten(0, 2)

    def whole(self, pairs=False, what="weight"):
        """The weights, or another tensor of each one's shape and row order. The MLP's has the shape of QKV."""
        hidden, found = self.hidden, {"embedding.word_embeddings.weight": self.noise(what + "e", 28, self.hidden)}
        for number in range(self.layers):
            tag = f"{what}{number}"
            layer = {"input_layernorm.weight": self.noise(tag + "n", hidden)}
            layer["self_attention.query_key_value.weight"] = self.qkv(tag, pairs, hidden)
            if self.bias:
                layer["self_attention.query_key_value.bias"] = self.qkv(tag + "b", pairs)
            layer["self_attention.dense.weight"] = self.noise(tag + "o", hidden, self.heads * self.head)
            layer["mlp.dense_h_to_4h.weight"] = self.noise(tag + "u", self.rows, hidden)
            layer["mlp.dense_4h_to_h.weight"] = self.noise(tag + "d", hidden, self.rows // 2)
            found |= {f"encoder.layers.{number}.{name}": tensor for name, tensor in layer.items()}
        return found | ({} if self.tied else {"lm_head": self.noise(what + "h", 28, hidden)})


def _shard(name, tensor, rank, tp):
    if "dense_h_to_4h" in name:
        return torch.cat([half.chunk(tp)[rank] for half in tensor.chunk(2)])
    columns = name.endswith(("dense.weight", "dense_4h_to_h.weight"))
    return (tensor if "layernorm" in name else tensor.chunk(tp, int(columns))[rank]).clone()


def _stage(model, whole, rank, tp, number, stages):
    """A virtual stage's tensors in the file's order."""
    size, held = model.layers // stages, {}
    for name, tensor in whole.items():
        if name.startswith("encoder"):
            _, _, layer, rest = name.split(".", 3)
            if int(layer) // size == number:
                held[f"encoder.layers.{int(layer) % size}.{rest}"] = _shard(name, tensor, rank, tp)
        elif number == (stages - 1 if name == "lm_head" else 0):
            held[name] = _shard(name, tensor, rank, tp)
    if model.tied and number == stages - 1 > 0:
        held["word_embeddings_for_head"] = _shard("", whole["embedding.word_embeddings.weight"], rank, tp)
    return held


def _nested(held, dtype):
    state = {"language_model": {}}
    for name, tensor in held.items():
        inside, tensor = state["language_model"], tensor.to(dtype)
        if name == "word_embeddings_for_head":
            state[name] = {"weight": tensor}
        elif name == "lm_head":
            inside[name] = tensor
        elif name.startswith("embedding"):
            inside["embedding"] = {"word_embeddings": {"weight": tensor}}
        else:
            inside.setdefault("encoder", {})[name.removeprefix("encoder.")] = tensor
    return state


def _optimizer(kind, weights, gradients, dtype):
    """torch's own optimizer after a step. A module's own parameter, as `lm_head` is, comes before its children's."""
    parameters = []
    for held, gradient in zip(weights, gradients, strict=True):
        for name in sorted(held, key=lambda name: name != "lm_head"):
            parameters.append(nn.Parameter(held[name].clone()))
            parameters[-1].grad = gradient[name]
    groups = [[one for one in parameters if one.ndim == ndim] for ndim in (2, 1)]
    listed = [{"params": group} for group in groups]
    optimizer = torch.optim.Adam(listed, lr=0.0) if kind == "adam" else torch.optim.SGD(listed, lr=0.0, momentum=0.9)
    optimizer.step()
    if dtype is torch.float32:
        return optimizer.state_dict()
    scaler = {"grad_scaler": {"scale": torch.tensor([4096.0]), "growth_tracker": 3}} if dtype is torch.float16 else {}
    return {"optimizer": optimizer.state_dict(), **scaler, "fp32_from_fp16_params": groups}


def rank_trees(model, tp=1, pp=1, virtual=1, optimizer=None, pairs=False, iteration=20):
    """Each rank's folder name -> its file's contents."""
    args = {"hidden_size": model.hidden, "num_attention_heads": model.heads, "num_attention_heads_kv": model.groups}
    args |= {"kv_channels": model.head, "tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    wholes, trees = [model.whole(pairs, what) for what in ("weight", "gradient")], {}
    for rank in range(tp):
        for stage in range(pp):
            numbers = range(stage, pp * virtual, pp)
            weights, gradients = ([_stage(model, w, rank, tp, n, pp * virtual) for n in numbers] for w in wholes)
            tree = {"args": argparse.Namespace(**args, params_dtype=model.dtype), "checkpoint_version": 3.0}
            tree |= {"iteration": iteration, "rng_state": [{"np_rng_state": np.random.RandomState(rank).get_state()}]}
            tree |= {f"model{n if virtual > 1 else ''}": _nested(held, model.dtype) for n, held in enumerate(weights)}
            if optimizer:
                tree["optimizer"] = _optimizer(optimizer, weights, gradients, model.dtype)
                tree["opt_param_scheduler"] = {"num_steps": 40}
            trees[f"mp_rank_{rank:02}" + (f"_{stage:03}" if pp > 1 else "")] = tree
    return trees


def save_trees(trees, folder, iteration=20, file="model_optim_rng.pt"):
    home = folder / (iteration if iteration == "release" else f"iter_{iteration:07d}")
    for name, tree in trees.items():
        (home / name).mkdir(parents=True, exist_ok=True)
        torch.save(tree, home / name / file)
    (folder / TRACKER).write_text(f"{iteration}\n")
    return folder


def save_megatron_llm(folder, tp=2, pp=1, iteration=20, model=None, **options):
    """A run's folder with one more iteration."""
    return save_trees(rank_trees(model or Model(), tp, pp, iteration=iteration, **options), Path(folder), iteration)


def load_trees(folder):
    return {path.parent.name: torch.load(path, weights_only=False, mmap=True) for path in folder.glob("*/*/*.pt")}
