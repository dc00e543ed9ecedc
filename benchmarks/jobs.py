"""Time each job that copies beside `cp`, on a model of Llama's proportions.

    python -m benchmarks.jobs [--gb 4] [--rounds 3] [--cold] [--folder DIR] [NAME ...]

It needs free disk of three times the size. The Hugging Face model is written by the safetensors library and the SAT
and Megatron-LLM ranks by torch. DCP and Megatron inputs are what the jobs above them wrote. Each output of the
Llama is compared with it once, untimed.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from math import prod
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.meter import race

HIDDEN, INNER, HEADS, GROUPS, WORDS = 2048, 8192, 32, 8, 32768
KEYS = HIDDEN // HEADS * GROUPS
LAYER = {
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
    **{f"self_attn.{x}_proj": (rows, HIDDEN) for x, rows in zip("qkvo", (HIDDEN, KEYS, KEYS, HIDDEN), strict=True)},
    **{f"mlp.{x}_proj": (INNER, HIDDEN) for x in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, INNER),
}
# name -> (its input, its command line). A name that is a later input keeps its output.
TRACKS = {
    "hf-to-dcp": ("hf", "hf-to-dcp --input-dir in"),
    "fsdp-to-hf": ("hf-to-dcp", "fsdp-to-hf --input-dir in --origin-hf-dir hf"),
    "hf-to-megatron torch_dist": ("hf", "hf-to-megatron --input-dir in --format torch_dist --target-tp 4"),
    "hf-to-megatron legacy": ("hf", "hf-to-megatron --input-dir in --format legacy --target-tp 8"),
    "megatron-to-hf legacy": ("hf-to-megatron legacy", "megatron-to-hf --load in --hf-checkpoint hf"),
    "megatron-reshard legacy": ("hf-to-megatron legacy", "megatron-reshard --input-dir in --target-tp 2 --target-pp 2"),
    "megatron-reshard torch_dist": ("hf-to-megatron legacy", "megatron-reshard --input-dir in --format torch_dist"),
    "sat-reshard 1 to 8": ("sat", "sat-reshard --input-folder in --target-tp 8 --num-heads 32"),
    "permute-qkv": ("megatron-llm", "permute-qkv --input-dir in"),
}


def weights(shapes, dtype=torch.bfloat16):
    """Each is another stretch of one run of noise, which is quicker than drawing them all."""
    noise = (torch.randn(WORDS * HIDDEN + len(shapes)) * 0.02).to(dtype)
    return {name: noise[at:][: prod(shape)].view(shape).clone() for at, (name, shape) in enumerate(shapes.items())}


def layers_for(gb):
    """Of a model of this size in bfloat16."""
    return 2 * max(2, round((gb - 0.27) / 0.1216 / 2))


def write_hf(folder, layers, dtype="bfloat16"):
    folder.mkdir()
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in range(layers) for name, shape in LAYER.items()}
    shapes |= {
        "model.embed_tokens.weight": (WORDS, HIDDEN),
        "lm_head.weight": (WORDS, HIDDEN),
        "model.norm.weight": (HIDDEN,),
    }
    save_file(weights(shapes, getattr(torch, dtype)), folder / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": dtype, "vocab_size": WORDS}
    config |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": layers}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))


def fused_layers(prefix, layers, qkv_rows, dtype=torch.bfloat16):
    layer = {"attention.query_key_value": (qkv_rows, HIDDEN), "attention.dense": (HIDDEN, HIDDEN)}
    layer |= {"mlp.dense_h_to_4h": (2 * INNER, HIDDEN), "mlp.dense_4h_to_h": (HIDDEN, INNER)}
    shapes = {f"{prefix}{n}.{name}.weight": shape for n in range(layers) for name, shape in layer.items()}
    return weights(shapes, dtype)


def write_sat(folder, layers, dtype=torch.bfloat16):
    module = weights({"transformer.word_embeddings.weight": (WORDS, HIDDEN)}, dtype)
    (folder / "1").mkdir()
    torch.save(
        {"module": module | fused_layers("transformer.layers.", layers - 2, 3 * HIDDEN, dtype)},
        folder / "1" / "mp_rank_00_model_states.pt",
    )
    (folder / "latest").write_text("1")


def write_megatron_llm(folder, layers):
    args = argparse.Namespace(hidden_size=HIDDEN, num_attention_heads=HEADS, num_attention_heads_kv=GROUPS)
    args.tensor_model_parallel_size = args.pipeline_model_parallel_size = 1
    model = {"language_model": {"transformer": fused_layers("layers.", layers + 2, HIDDEN + 2 * KEYS)}}
    (rank := folder / "release" / "mp_rank_00").mkdir(parents=True)
    torch.save({"args": args, "checkpoint_version": 3.0, "model": model}, rank / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("release")


def command(name):
    words = TRACKS[name][1].split()
    return ["ckptjobs", *words, "--output-folder" if words[0] == "sat-reshard" else "--output-dir", "out"]


def prepare(root, name, layers):
    """Make `in` hold this input, and nothing else that is large but `hf`."""
    shutil.rmtree(root / "out", ignore_errors=True)
    if name in TRACKS:
        prepare(root, TRACKS[name][0], layers)
        subprocess.run(command(name), cwd=root, check=True, capture_output=True)
    shutil.rmtree(root / "in", ignore_errors=True)
    if name in TRACKS:
        (root / "out").rename(root / "in")
    elif name == "hf":
        subprocess.run(["cp", "-rl", "hf", "in"], cwd=root, check=True)
    else:
        (root / "in").mkdir()
        {"sat": write_sat, "megatron-llm": write_megatron_llm}[name](root / "in", layers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="only the lines whose name begins so")
    parser.add_argument("--gb", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="read the input from the disk, not the page cache")
    parser.add_argument("--folder")
    chosen = parser.parse_args()
    layers = layers_for(chosen.gb)
    with tempfile.TemporaryDirectory(dir=chosen.folder) as scratch:
        root, prepared = Path(scratch), None
        write_hf(root / "hf", layers)
        for name in (name for name in TRACKS if name.startswith(tuple(chosen.names))):
            if prepared != TRACKS[name][0]:
                prepare(root, prepared := TRACKS[name][0], layers)
            race(name, command(name), root, chosen.rounds, chosen.cold)
            if prepared not in ("sat", "megatron-llm"):
                subprocess.run(["ckptjobs", "diff", "hf", "out"], cwd=root, check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
