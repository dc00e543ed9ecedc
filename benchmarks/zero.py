"""Time `deepspeed-to-hf` on ZeRO stage 3 in the files of 8 ranks, beside `cp` and DeepSpeed's `zero_to_fp32.py`.

    python -m benchmarks.zero [--gb 4] [--rounds 3] [--folder DIR]

The size is that of the masters, which is what must be read and what `cp` copies. With both moments the save is three
times that, and the run needs free disk of five times the size. Both outputs are compared with the model, untimed.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from benchmarks import jobs, meter
from tests.trainers.deepspeed.many_ranks import save_stage_3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder")
    chosen = parser.parse_args()
    script = Path(importlib.util.find_spec("deepspeed").origin).parent / "utils" / "zero_to_fp32.py"
    os.environ["DS_ACCELERATOR"] = "cpu"
    with tempfile.TemporaryDirectory(dir=chosen.folder) as scratch:
        root = Path(scratch)
        jobs.write_hf(root / "hf", jobs.layers_for(chosen.gb / 2), "float32")
        save_stage_3(load_file(root / "hf" / "model.safetensors"), root / "in", ranks=8)
        ours = ["ckptjobs", "deepspeed-to-hf", "--input-dir", "in", "--origin-hf-dir", "hf", "--output-dir", "out"]
        meter.race("deepspeed-to-hf", ours, root, chosen.rounds, copied="hf")
        subprocess.run(["ckptjobs", "diff", "hf", "out"], cwd=root, check=True)
        theirs = [sys.executable, "-P", script, "in", "out", "--safe_serialization"]
        meter.race("zero_to_fp32.py", theirs, root, chosen.rounds, copied="hf")
        subprocess.run(["cp", "hf/config.json", "out"], cwd=root, check=True)
        subprocess.run(["ckptjobs", "diff", "hf", "out"], cwd=root, check=True)


if __name__ == "__main__":
    main()
