"""Time each scheme of `--quantize` beside `cp` of the input and llmcompressor's `model_free_ptq`, in one run.

    python -m benchmarks.quantize [--gb 4] [--rounds 3] [--folder DIR] [--limit SECONDS] [SCHEME ...]

It needs free disk of three times the size. llmcompressor runs once, with a worker for each of two cores, on shards of
500 MB: it holds several copies of a shard for each worker.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import jobs, meter
from ckptjobs import convert
from ckptjobs.models.quantization.registry import SCHEMES

REFERENCE = Path(__file__).parents[1] / "tests" / "pipeline" / "quantization" / "reference.py"


def write_input(root, gb):
    jobs.write_hf(root / "whole", jobs.layers_for(gb))
    convert("convert", input_dir=root / "whole", output_dir=root / "in", max_shard_size="500MB")
    (root / "whole" / "model.safetensors").unlink()


def time_llmcompressor(root, scheme, limit):
    limited = ["sh", "-c", 'timeout "$@" || [ $? = 124 ]', "sh", limit]
    command = [sys.executable, REFERENCE, "in", "out", scheme, "lm_head", "model.embed_tokens"]
    seconds, peak = meter.timed([*limited, *command], root)
    stopped = "   stopped at the limit" if seconds >= limit else ""
    print(f"{'    by llmcompressor':40} {seconds:6.2f} s {peak:34.0f} MiB{stopped}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=list(SCHEMES))
    parser.add_argument("--gb", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder")
    parser.add_argument("--limit", type=int, default=3600, help="stop llmcompressor after so many seconds")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=chosen.folder) as scratch:
        root = Path(scratch)
        write_input(root, chosen.gb)
        for scheme in chosen.schemes:
            meter.race(scheme, ["ckptjobs", "convert", "in", "out", "--quantize", scheme], root, chosen.rounds)
            if scheme != "fp8":
                time_llmcompressor(root, scheme, chosen.limit)


if __name__ == "__main__":
    main()
