"""Time `migrate` beside `cp`, on a Llama that was saved at TP 2 and DP 2 with its optimizer in flat buckets.

    python -m benchmarks.migrate [--gb 4] [--rounds 3] [--cold] [--folder DIR]

It needs free disk of twice the size. Our own DCP writer lays the input out, with a chunk for each parameter as Megatron
has it; the tests, not this, prove the layout. Each output is compared with the input once, untimed.
"""

import argparse
import json
import subprocess
import tempfile
from functools import cache
from itertools import pairwise
from math import ceil, prod
from pathlib import Path

import numpy as np

from benchmarks.meter import race
from ckptjobs.engine import copier
from ckptjobs.engine.plan import File, alone, json_file
from ckptjobs.formats import dcp_writer, pickles, torch_file
from ckptjobs.models.families import family_of
from ckptjobs.models.model import Model
from ckptjobs.targets.megatron import dist_writer
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT32
from ckptjobs.tensors.lazy import Held, join
from ckptjobs.trainers.megatron import arguments
from ckptjobs.trainers.megatron.checkpoint import Degrees, Target
from ckptjobs.trainers.megatron.cuts import Cuts
from ckptjobs.trainers.megatron.names import EMBEDDING, OUTPUT, Spelling

TP, DP, BUCKET, STEP = 2, 2, 40_000_000, 1000
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": 8192}
CONFIG |= {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIG |= {"tie_word_embeddings": False}
GB_A_LAYER, GB_BESIDES = 0.851, 0.47
LAYER = ("self_attention.linear_proj", "input_layernorm", "self_attention.linear_qkv")
LAYER += ("pre_mlp_layernorm", "mlp.linear_fc1", "mlp.linear_fc2")
TRACKS = {
    "migrate to Megatron, TP 4 and PP 2": "--to megatron --target-tp 4 --target-pp 2",
    "migrate to DCP": "--to dcp",
}


@cache
def noise(shape, kind):
    """The bits of finite, positive float32 values. Tensors of one shape share them, which saves memory."""
    generator = np.random.default_rng([*shape, len(kind)])
    return generator.integers(0x3000_0000, 0x3F00_0000, shape, np.uint32)


@cache
def weight(shape):
    return Held(((noise(shape, "param") + 0x8000) >> 16).astype(np.uint16), BFLOAT16)


def buckets(shards):
    """The shards of each bucket. All sizes here are multiples of 128, so there are no gaps."""
    bucket = []
    for shard in reversed(shards):
        bucket.append(shard.reshape(prod(shard.shape)))
        if sum(part.shape[0] for part in bucket) >= BUCKET:
            yield bucket
            bucket = []
    if bucket:
        yield bucket


def flat_state(model, cuts, weights):
    """Each bucket by its key, with its chunks."""
    layers = [f"decoder.layers.{n}.{name}.weight" for n in range(model.args["num_layers"]) for name in LAYER]
    names = [EMBEDDING, *layers, "decoder.final_layernorm.weight", OUTPUT]
    state = {}
    for rank in range(TP):
        for kind in ("param", "exp_avg", "exp_avg_sq"):
            whole = {name: Held(noise(weights[name].shape, kind), FLOAT32) for name in names}
            shards = [cuts.of(name, weights, True).split(tensor, TP)[rank] for name, tensor in whole.items()]
            for number, bucket in enumerate(buckets(shards)):
                ends = np.cumsum([part.shape[0] for part in bucket]).tolist()
                edges = sorted({*ends, *range(0, ends[-1], ends[-1] // DP)})
                key = f"dp_group_idx_{rank}.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_{number}.{kind}"
                chunks = [((start,), (stop - start,)) for start, stop in pairwise(edges)]
                state[f"optimizer.distributed.{key}"] = dist_writer.Keyed(join(bucket), chunks)
    return state


class Folder:
    def __init__(self, root):
        self.root = root

    def partial(self, file):
        (self.root / file.name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / file.name

    def finish(self, unit, checksums):
        pass


def write(root, layers):
    config = CONFIG | {"num_hidden_layers": layers}
    model = Model(*family_of(config, "the benchmark"))
    weights = {name: weight(shape) for name, shape in model.megatron_shapes.items()}
    cuts, target = Cuts(weights, model.family), Target("torch_dist", Degrees(tp=TP, etp=TP), Spelling())
    keyed = dist_writer.Keys.of(weights, target, cuts, numbered=False).keyed(weights) | flat_state(model, cuts, weights)
    group = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "step": STEP, "lr_mult": 1.0, "is_expert_parallel": False}
    groups = [group | {"wd_mult": mult, "weight_decay": 0.1 * mult, "is_decoupled_lr": False} for mult in (1.0, 0.0)]
    objects = {"optimizer.distributed.dp_group_idx_0.optimizer/shard_0_1": [{"param_groups": groups}]}
    args = arguments.as_megatron_takes(model.args) | {"transformer_impl": "transformer_engine"}
    args |= {"tensor_model_parallel_size": TP, "pipeline_model_parallel_size": 1}
    common = {"args": pickles.instance("argparse", "Namespace", args), "iteration": STEP, "checkpoint_version": 3.0}
    folder = f"in/iter_{STEP:07d}/"
    tensors = {key: entry.tensor for key, entry in keyed.items()}
    files = [
        *dcp_writer.files(tensors, objects, cut=lambda key, _: keyed[key].chunks, folder=folder),
        torch_file.file(folder + "common.pt", common),
        json_file(folder + "metadata.json", {"sharded_backend": "torch_dist"}),
        File("in/latest_checkpointed_iteration.txt", [str(STEP).encode()]),
    ]
    copier.write(alone(files), Folder(root), copier.default_workers(), lambda size: None)
    write_origin(root / "origin", config, model.to_hf(weights, "the benchmark")[0])
    return sum(file.size for file in files)


def write_origin(folder, config, tensors):
    """Only its header is read, so the rest is a hole."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="read the input from the disk, not the page cache")
    parser.add_argument("--folder")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=chosen.folder) as scratch:
        root = Path(scratch)
        size = write(root, layers=max(2, ceil((chosen.gb - GB_BESIDES) / GB_A_LAYER)))
        print(f"the input has {size / 1e9:.1f} GB")
        for name, flags in TRACKS.items():
            command = f"ckptjobs migrate --input-dir in --output-dir out --origin-hf-dir origin {flags}"
            race(name, command.split(), root, chosen.rounds, chosen.cold)
            compare = "ckptjobs diff in out --optimizer --origin-hf-dir origin"
            subprocess.run(compare.split(), cwd=root, check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
