"""Convert a model of Qwen3-30B-A3B's shape that is larger than memory, beside `cp`, and check every tensor.

    python -m benchmarks.large_moe FOLDER [--layers N] [--rounds N] [megatron] [fsdp]

Each layer takes 1.25 GB, and the disk holds one input and one output at a time. By default there are as many layers as
then fit, up to the model's 48. torch's own DCP writer saves the input, and each tensor's values come from its name.
"""

import argparse
import json
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch.distributed.checkpoint import FileSystemWriter, planner
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties

from benchmarks import meter

HIDDEN, WIDTH, EXPERTS, HEADS, GROUPS, HEAD, WORDS = 2048, 768, 128, 32, 4, 128, 151936
TP, PP, EP, FSDP_RANKS = 4, 2, 8, 32
CONFIG = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "torch_dtype": "bfloat16"}
CONFIG |= {"hidden_size": HIDDEN, "intermediate_size": 6144, "moe_intermediate_size": WIDTH, "vocab_size": WORDS}
CONFIG |= {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "head_dim": HEAD, "rope_theta": 1e6}
CONFIG |= {"num_experts": EXPERTS, "num_experts_per_tok": 8, "norm_topk_prob": True, "tie_word_embeddings": False}

OUTER = {"model.embed_tokens": (WORDS, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (WORDS, HIDDEN)}
DENSE = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,), "mlp.gate": (EXPERTS, HIDDEN)}
DENSE |= {"self_attn.q_proj": (HEADS * HEAD, HIDDEN), "self_attn.o_proj": (HIDDEN, HEADS * HEAD)}
DENSE |= {f"self_attn.{x}_proj": (GROUPS * HEAD, HIDDEN) for x in "kv"} | {f"self_attn.{x}_norm": (HEAD,) for x in "qk"}
EXPERT = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
LAYER = DENSE | {f"mlp.experts.{n}.{name}": shape for n in range(EXPERTS) for name, shape in EXPERT.items()}
LIMITED = ["prlimit", f"--data={512 << 20}", "timeout", "1200"]


def bytes_of(shapes: dict[str, tuple[int, ...]]) -> int:
    return 2 * sum(map(prod, shapes.values()))


class Seeded:
    """A tensor is a stretch of one random sequence, which starts at a place that its name decides."""

    def __init__(self, layers: int) -> None:
        self.layers = layers
        self.shapes = OUTER | {f"model.layers.{n}.{k}": shape for n in range(layers) for k, shape in LAYER.items()}
        self._values = torch.empty(WORDS * HIDDEN + (1 << 26), dtype=torch.bfloat16)
        self._values.normal_(std=0.02, generator=torch.Generator().manual_seed(0))

    def __getitem__(self, module: str) -> torch.Tensor:
        start, shape = zlib.crc32(module.encode()) % (1 << 26), self.shapes[module]
        return self._values[start : start + prod(shape)].view(shape)


class Chunk(NamedTuple):
    rank: int
    key: str
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    values: Callable[[], torch.Tensor]


def fsdp_chunks(model: Seeded) -> Iterator[Chunk]:
    """Every rank has some rows of each tensor. transformers 5 stacks a layer's experts."""

    def experts(layer: int, names: list[str], first: int, count: int) -> torch.Tensor:
        modules = (f"model.layers.{layer}.mlp.experts.{n}" for n in range(first, first + count))
        return torch.stack([torch.cat([model[f"{module}.{name}"] for name in names]) for module in modules])

    dense = [module for module in model.shapes if ".experts." not in module]
    tensors = {f"{module}.weight": (model.shapes[module], partial(model[module].narrow, 0)) for module in dense}
    for n in range(model.layers):
        stack = f"model.layers.{n}.mlp.experts"
        tensors[f"{stack}.gate_up_proj"] = (EXPERTS, 2 * WIDTH, HIDDEN), partial(experts, n, ["gate_proj", "up_proj"])
        tensors[f"{stack}.down_proj"] = (EXPERTS, HIDDEN, WIDTH), partial(experts, n, ["down_proj"])
    for name, (shape, rows) in tensors.items():
        count = shape[0] // FSDP_RANKS
        for rank in range(FSDP_RANKS):
            offsets = (rank * count, *[0] * len(shape[1:]))
            yield Chunk(rank, f"model.{name}", shape, offsets, (count, *shape[1:]), partial(rows, rank * count, count))


def megatron_chunks(model: Seeded) -> Iterator[Chunk]:
    """torch_dist stacks layers and experts, and saves the gate and the up projection as chunks of their own."""

    def parts(key: str, tensor: torch.Tensor, axis: int, count: int, rank: int, *place: tuple[int, int]):
        indices, totals = [index for index, _ in place], [total for _, total in place]
        for n, part in enumerate(tensor.chunk(count, axis)):
            offsets = (*indices, *(n * size * (dim == axis) for dim, size in enumerate(part.shape)))
            shape = (*[1] * len(place), *part.shape)
            yield Chunk(rank + n, key, (*totals, *tensor.shape), offsets, shape, partial(part.reshape, shape))

    yield from parts("embedding.word_embeddings.weight", model["model.embed_tokens"], 0, TP, 0)
    yield from parts("output_layer.weight", model["lm_head"], 0, TP, EP * (PP - 1))
    yield from parts("decoder.final_layernorm.weight", model["model.norm"], 0, 1, EP * (PP - 1))
    for n in range(model.layers):
        stage, layer, own = EP * (n * PP // model.layers), (n, model.layers), f"model.layers.{n}"
        qkv = torch.cat([model[f"{own}.self_attn.{x}_proj"].view(GROUPS, -1, HIDDEN) for x in "qkv"], 1).flatten(0, 1)
        for key, tensor, axis, count in (
            ("self_attention.linear_qkv.weight", qkv, 0, TP),
            ("self_attention.linear_proj.weight", model[f"{own}.self_attn.o_proj"], 1, TP),
            ("self_attention.linear_qkv.layer_norm_weight", model[f"{own}.input_layernorm"], 0, 1),
            ("self_attention.q_layernorm.weight", model[f"{own}.self_attn.q_norm"], 0, 1),
            ("self_attention.k_layernorm.weight", model[f"{own}.self_attn.k_norm"], 0, 1),
            ("pre_mlp_layernorm.weight", model[f"{own}.post_attention_layernorm"], 0, 1),
            ("mlp.router.weight", model[f"{own}.mlp.gate"], 0, 1),
        ):
            yield from parts(f"decoder.layers.{key}", tensor, axis, count, stage, layer)
        for expert in range(EXPERTS):
            rank, stack = stage + expert * EP // EXPERTS, "decoder.layers.mlp.experts.experts"
            gate, up, down = (model[f"{own}.mlp.experts.{expert}.{name}"] for name in EXPERT)
            whole, shape = (model.layers, EXPERTS, 2 * WIDTH, HIDDEN), (1, 1, WIDTH, HIDDEN)
            for row, half in (0, gate), (WIDTH, up):
                offsets = n, expert, row, 0
                yield Chunk(rank, f"{stack}.linear_fc1.weight", whole, offsets, shape, partial(half.view, shape))
            yield from parts(f"{stack}.linear_fc2.weight", down, 0, 1, rank, layer, (expert, EXPERTS))


def save(chunks: list[Chunk], folder: Path) -> None:
    """One rank after the other, with each chunk made when the writer asks for it."""
    items: list[list[planner.WriteItem]] = [[] for _ in range(1 + max(chunk.rank for chunk in chunks))]
    for rank, key, whole, offsets, shape, _ in chunks:
        box = ChunkStorageMetadata(torch.Size(offsets), torch.Size(shape))
        data = planner.TensorWriteData(box, TensorProperties(torch.bfloat16), torch.Size(whole))
        items[rank].append(planner.WriteItem(MetadataIndex(key, offsets), planner.WriteItemType.SHARD, None, data))
    values = {(chunk.key, chunk.offsets): chunk.values for chunk in chunks}
    source = SimpleNamespace(resolve_data=lambda item: values[item.index.fqn, item.index.offset]().clone())
    plans, index = create_default_global_save_plan([planner.SavePlan(own) for own in items])
    folder.mkdir()
    writer = FileSystemWriter(folder)
    writer.set_up_storage_writer(is_coordinator=True)
    writer.finish(index, [writer.write_data(plan, source).wait() for plan in writer.prepare_global_plan(plans)])


def save_origin(model: Seeded, folder: Path) -> None:
    """Only its header is read, so the weights are a hole in the file."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": model.layers}))
    entries, size = {}, 0
    for module, shape in model.shapes.items():
        entries[f"{module}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size + 2 * prod(shape)]}
        size += 2 * prod(shape)
    header = json.dumps(entries).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + size)


def in_fp8_blocks(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """compressed-tensors' FP8_BLOCK, in torch."""
    blocks = weight.view(weight.shape[0] // 128, 128, -1, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": values.view(weight.shape), "weight_scale": scale[:, 0, :, 0]}


def check(model: Seeded, folder: Path, *, quantized: bool) -> None:
    kinds = {True: ("weight", "weight_scale"), False: ("weight",)}
    unseen = {f"{module}.{kind}" for module in model.shapes for kind in kinds[quantized and module.endswith("_proj")]}
    count = len(unseen)

    @lru_cache(256)  # a scale follows its weight closely
    def right(module: str) -> dict[str, torch.Tensor]:
        return in_fp8_blocks(model[module]) if quantized and module.endswith("_proj") else {"weight": model[module]}

    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                unseen.remove(name)
                module, _, kind = name.rpartition(".")
                found, wanted = file.get_tensor(name), right(module)[kind].contiguous()
                assert found.dtype == wanted.dtype and torch.equal(found.view(torch.uint8), wanted.view(torch.uint8)), (
                    name
                )
    assert not unseen, unseen
    print(f"all {count:,} tensors are right", flush=True)


def race(name: str, model: Seeded, root: Path, rounds: int, *flags: str) -> None:
    """Nothing is in the page cache at the start of a run."""
    convert = [*LIMITED, "ckptjobs", "convert", "in", "out", "--origin-hf-dir", "origin", *flags]
    runs: dict[str, list[tuple[float, float]]] = {"cp": [], name: []}
    for _ in range(rounds):
        for who, command in ("cp", ["cp", "-r", "--reflink=never", "in", "out"]), (name, convert):
            meter.evict(root / "in")
            runs[who].append(meter.timed(command, root))
    for who, figures in runs.items():
        print(f"{who:24} {', '.join(f'{s:.1f}' for s, _ in figures)} s   {max(m for _, m in figures):.0f} MiB")
    check(model, root / "out", quantized=bool(flags))
    shutil.rmtree(root / "out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sources", nargs="*", default=["megatron", "fsdp"])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_intermixed_args()
    room = 0.45 * shutil.disk_usage(options.folder).free - bytes_of(OUTER)
    fitting = min(48, int(room / bytes_of(LAYER)) // PP * PP)
    if (options.layers or PP) > fitting:
        parser.error(f"{options.folder} has room for {max(fitting, 0)} layers")
    model = Seeded(options.layers or fitting)
    for source in options.sources:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            root, chunks = Path(scratch), list({"megatron": megatron_chunks, "fsdp": fsdp_chunks}[source](model))
            save_origin(model, root / "origin")
            save(chunks, root / "in")
            print(f"{source}: {model.layers} layers, {bytes_of(model.shapes) / 1e9:.1f} GB in {len(chunks):,} chunks")
            if source == "megatron":
                (root / "in" / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
                race("megatron to fp8-block", model, root, options.rounds, "--quantize", "fp8-block")
            race(source, model, root, options.rounds)


if __name__ == "__main__":
    main()
