"""Time conversions of many tiny tensors, where the cost of each tensor is all that counts.

    python -m benchmarks.tiny [COUNT ...] [--folder DIR]

The model is a Qwen3-MoE that is 16 wide, with 256 experts in each of as many layers as give COUNT tensors.
"""

import argparse
import json
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks.meter import timed
from benchmarks.moe import qwen3_moe
from ckptjobs.models.model import shapes_on_disk

EXPERTS = 256
JOBS = {"DCP to Hugging Face": "dcp out --origin-hf-dir hf", "Hugging Face to Megatron": "hf out --to megatron"}


def write(root: Path, count: int) -> int:
    config = qwen3_moe(round(count / (3 * EXPERTS + 9)), 16, 8) | {"num_experts": EXPERTS, "vocab_size": 128}
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes_on_disk(config).items()}
    (root / "hf").mkdir()
    save_file(tensors, root / "hf" / "model.safetensors")
    (root / "hf" / "config.json").write_text(json.dumps(config))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(tensors, checkpoint_id=root / "dcp", no_dist=True)
    return len(tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--folder")
    options = parser.parse_args()
    for count in options.counts:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            written = write(Path(scratch), count)
            for name, words in JOBS.items():
                seconds, mib = min(timed(["ckptjobs", "convert", *words.split()], Path(scratch)) for _ in range(3))
                print(f"{name:25} {written:7} tensors {seconds:6.2f} s {mib:5.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
