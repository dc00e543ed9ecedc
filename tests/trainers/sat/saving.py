"""Tiny SAT models with Q, K, V and the GLU halves kept apart, and what each rank of a degree holds of them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

LAYER = "transformer.layers.0."
EMBEDDING = "transformer.word_embeddings.weight"
LINEAR = ("query_key_value.weight", "attention.dense.weight", "dense_h_to_4h.weight", "dense_4h_to_h.weight")


@dataclass
class Model:
    glm: bool = True
    """GLM-130B's layer, or else SAT's default one."""
    heads: int = 12
    head: int = 4
    inner: int = 72
    vocabulary: int = 60
    layers: int = 2
    hidden: int = 0
    key_heads: int = 0
    gated: bool = False
    whole_vocabulary: bool = False
    bare: bool = False
    """No biases, norms or inv_freq."""
    dtype: torch.dtype = torch.float16
    seed: int = 0

    def __post_init__(self):
        generator = torch.Generator().manual_seed(self.seed)
        hidden = self.hidden = self.hidden or self.heads * self.head

        def noise(*shape):
            return (torch.randn(shape, generator=generator) * 0.2).to(self.dtype)

        keys, inner = self.key_heads or self.heads, self.inner
        self.embedding, self.positions, self.norm = noise(self.vocabulary, hidden), noise(7, hidden), noise(hidden)
        shapes = {"q": (self.heads, self.head, hidden), "k": (keys, self.head, hidden), "v": (keys, self.head, hidden)}
        shapes |= {"a": (inner, hidden), "b": (inner, hidden)}
        shapes |= {f"{name} bias": shape[:-1] for name, shape in shapes.items()}
        shapes |= {"out": (hidden, self.heads, self.head), "down": (hidden, inner)}
        shapes |= dict.fromkeys(["out bias", "down bias", "norm"], (hidden,))
        self.blocks = [{name: noise(*shape) for name, shape in shapes.items()} for _ in range(self.layers)]

    def config(self, tp):
        config = {"model_class": "GLM130B" if self.glm else "BaseModel", "hidden_size": self.hidden}
        config |= {"num_attention_heads": self.heads, "vocab_size": self.vocabulary, "model_parallel_size": tp}
        if self.hidden != self.heads * self.head:
            config["hidden_size_per_attention_head"] = self.head
        return config | ({"num_multi_query_heads": self.key_heads} if self.key_heads else {})

    def rank(self, rank, tp):
        def mine(tensor, axis=0):
            return tensor.chunk(tp, axis)[rank]

        held = {EMBEDDING: self.embedding if self.whole_vocabulary else mine(self.embedding)}
        if not self.glm:
            held["transformer.position_embeddings.weight"] = self.positions
        for number, block in enumerate(self.blocks):
            layer = {"attention.dense.weight": mine(block["out"], 1).flatten(1)}
            layer["mlp.dense_4h_to_h.weight"] = mine(block["down"], 1)
            for kind, end in [("weight", ""), ("bias", " bias")][: 1 if self.bare else 2]:
                qkv, halves = ([mine(block[name + end]) for name in names] for names in ("qkv", "ab"))
                layer[f"attention.query_key_value.{kind}"] = torch.cat(qkv, 1 if self.glm else 0).flatten(0, 1)
                layer[f"mlp.dense_h_to_4h.{kind}"] = torch.cat(halves) if self.glm else halves[0]
                if self.gated:
                    layer[f"mlp.dense_h_to_4h_gate.{kind}"] = halves[1]
            if not self.bare:
                layer |= {"attention.dense.bias": block["out bias"], "mlp.dense_4h_to_h.bias": block["down bias"]}
                layer["input_layernorm.weight"] = block["norm"]
                if self.glm:
                    layer["attention.rotary_emb.inv_freq"] = (0.1 ** torch.arange(self.head // 2)).to(self.dtype)
            held |= {f"transformer.layers.{number}.{name}": tensor for name, tensor in layer.items()}
        held |= {} if self.bare else {"transformer.final_layernorm.weight": self.norm}
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in held.items()}

    def ranks(self, tp):
        return [self.rank(rank, tp) for rank in range(tp)]


def quantize(module, bits):
    """A rank in torch's own float16 arithmetic."""
    result = dict(module)
    for name, weight in module.items():
        if name.endswith(LINEAR):
            scale = result[f"{name}_scale"] = weight.abs().amax(1) / (2 ** (bits - 1) - 1)
            steps = (weight / scale[:, None]).round().nan_to_num(0).int()
            result[name] = (steps if bits == 8 else steps[:, 0::2] * 16 + steps[:, 1::2] % 16).to(torch.int8)
    return result


def rank_path(folder, rank, iteration=100):
    return Path(folder) / str(iteration) / f"mp_rank_{rank:02}_model_states.pt"


def save_ranks(modules, folder, iteration=100, config=None, beside=None, **options):
    for rank, module in enumerate(modules):
        rank_path(folder, rank, iteration).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"module": module, **(beside or {})}, rank_path(folder, rank, iteration), **options)
    if config:
        (folder / "model_config.json").write_text(json.dumps(config))
    (folder / "latest").write_text(f"{iteration}\n")
    return folder


def save_sat(folder, tp=4, iteration=100, model=None, config=True):
    """A run's folder with one more iteration. The default model fits the degrees 1, 2, 3, 4, 6 and 12."""
    model = model or Model()
    return save_ranks(model.ranks(tp), Path(folder), iteration, model.config(tp) if config else None)


def load_ranks(folder):
    files = sorted((folder / (folder / "latest").read_text().strip()).iterdir())
    return [torch.load(file, weights_only=True, mmap=True)["module"] for file in files]
