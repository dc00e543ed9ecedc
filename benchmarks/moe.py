"""A mixture of experts in many small chunks: the Megatron jobs beside `cp`, and how planning time grows.

    python -m benchmarks.moe [STEP ...] [--folder DIR]

The model is a Qwen3-MoE of 48 layers and 128 experts: 4 GB in some 19,000 tensors. It needs 18 GB of disk.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import meter, synthetic_megatron

CKPTJOBS = [sys.executable, "-m", "ckptjobs"]
TO_HF = [*CKPTJOBS, "megatron-to-hf", "--load", "in", "--hf-checkpoint", "origin", "--output-dir", "out"]


def qwen3_moe(layers: int, hidden: int, width: int) -> dict[str, object]:
    return {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "moe_intermediate_size": width,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": hidden // 8,
        "vocab_size": 32000,
    }


def to_hf(root: Path) -> None:
    synthetic_megatron.write(qwen3_moe(48, 512, 208), root, sparse=False)
    meter.race("megatron-to-hf", TO_HF, root)


def to_megatron(root: Path) -> None:
    synthetic_megatron.write(qwen3_moe(48, 512, 208), root, sparse=False)
    meter.timed(TO_HF, root)
    model = (root / "out").rename(root / "model")
    folders = ["--input-dir", "in", "--output-dir", "out"]
    legacy = [*folders, "--format", "legacy", "--target-tp", "2", "--target-pp", "2", "--target-ep", "4"]
    meter.race_the_larger("megatron-reshard to legacy", [*CKPTJOBS, "megatron-reshard", *legacy], root)
    shutil.rmtree(root / "in")
    model.rename(root / "in")
    meter.race("hf-to-megatron", [*CKPTJOBS, "hf-to-megatron", *folders], root)
    meter.race_the_larger("hf-to-megatron to legacy", [*CKPTJOBS, "hf-to-megatron", *legacy], root)


def planning(root: Path, layers: int) -> None:
    chunks = synthetic_megatron.write(qwen3_moe(layers, 64, 16), root, sparse=True)
    for name, command in ("planning", [*TO_HF, "--dry-run"]), ("inspect", [*CKPTJOBS, "inspect", "in"]):
        seconds, mib = zip(*(meter.timed(command, root) for _ in range(3)), strict=True)
        print(f"{name:8} {chunks:7} chunks {min(seconds):6.2f} to {max(seconds):.2f} s   {max(mib):5.0f} MiB")


STEPS = {
    "2000": lambda root: planning(root, 5),
    "20000": lambda root: planning(root, 51),
    "200000": lambda root: planning(root, 510),
    "to-hf": to_hf,
    "to-megatron": to_megatron,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)}; the default is all")
    parser.add_argument("--folder", help="where the files go")
    options = parser.parse_args()
    for step in options.steps or STEPS:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            STEPS[step](Path(folder))
