"""Time each job that computes values, beside `cp` of the larger of its input and its output.

    python -m benchmarks.computing [--gb 4] [--rounds 3] [--folder DIR] [NAME ...]

It needs free disk of four times the size. The tests, not this, prove the values.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks import jobs, meter, synthetic_megatron

RANK = 16
GPT_OSS = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "dtype": "bfloat16", "vocab_size": 8192}
GPT_OSS |= {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 8, "num_experts_per_tok": 4}
GPT_OSS |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "tie_word_embeddings": False}


def llama(folder, gb, dtype="bfloat16"):
    jobs.write_hf(folder, jobs.layers_for(gb * 2 / getattr(torch, dtype).itemsize), dtype)


def fp8_llama(folder, gb):
    """`gb` is its size in bfloat16."""
    llama(folder, gb)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if "_proj" in name]:
        rows, columns = weights[name].shape
        weights[name] = torch.randint(0, 0x7F, (rows, columns), dtype=torch.uint8).view(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.rand(rows // 128, columns // 128)
    save_file(weights, folder / "new")
    (folder / "new").rename(folder / "model.safetensors")
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def narrowing(root, gb):
    llama(root / "in", gb, "float32")
    return "convert in out --dtype bfloat16"


def to_float16(root, gb):
    llama(root / "in", gb)
    return "convert in out --dtype float16"


def from_fp8(root, gb):
    fp8_llama(root / "in", gb)
    return "convert in out --dtype bfloat16"


def lora(root, gb):
    llama(root / "origin", gb)
    state = {}
    for name, weight in load_file(root / "origin" / "model.safetensors").items():
        module = "base_model.model." + name.removesuffix(".weight")
        if "_proj" in name:
            state[f"{module}.lora_A.default.weight"] = torch.randn(RANK, weight.shape[1])
            state[f"{module}.lora_B.default.weight"] = torch.randn(weight.shape[0], RANK)
            module += ".base_layer"
        state[f"{module}.weight"] = weight
    (root / "in").mkdir()
    torch.save(state, root / "in" / "model.pt")
    return f"convert in/model.pt out --origin-hf-dir origin --lora merge --lora-alpha {2 * RANK}"


def transposes(root, gb):
    layers = 2 * max(1, round(gb / 0.9 + 0.2))
    kinds = {"num_hidden_layers": layers, "layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
    synthetic_megatron.write(GPT_OSS | kinds, root, sparse=False)
    return "convert in out --origin-hf-dir origin"


def sat(bits):
    def write(root, gb):
        (root / "in").mkdir()
        jobs.write_sat(root / "in", jobs.layers_for(gb), torch.float16)
        return (
            f"sat-reshard --input-dir in --output-dir out --target-tp 4 --num-heads 32 --quantization-bit-width {bits}"
        )

    return write


TRACKS = {
    "float32 to bfloat16": narrowing,
    "bfloat16 to float16": to_float16,
    "from FP8": from_fp8,
    "LoRA merge": lora,
    "transposed experts": transposes,
    "SAT int8": sat(8),
    "SAT int4": sat(4),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="only the lines whose name begins so")
    parser.add_argument("--gb", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder")
    chosen = parser.parse_args()
    for name in (name for name in TRACKS if name.startswith(tuple(chosen.names))):
        with tempfile.TemporaryDirectory(dir=chosen.folder) as scratch:
            root = Path(scratch)
            command = ["ckptjobs", *TRACKS[name](root, chosen.gb).split()]
            (meter.race_the_larger if name == "from FP8" else meter.race)(name, command, root, chosen.rounds)


if __name__ == "__main__":
    main()
