"""How a conversion scales with `slurm.tasks`: `python -m benchmarks.tasks FOLDER [TASKS ...]`.

It submits to the Slurm on PATH. FOLDER is on the file system that is to be measured, and gets 2 GB in and 2 GB out.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import meter, synthetic_megatron
from benchmarks.moe import qwen3_moe

OPTIONS = {"origin_hf_dir": "origin", "max_shard_size": "125MB"}


def submitted(root: Path, tasks: int) -> float:
    """The seconds until the output is published."""
    run = {"job": "convert", "input": "in", "output": "out", "options": OPTIONS, "slurm": {"tasks": tasks, "cpus": 1}}
    run["slurm"] |= {"mem": "1G", "time": "20"}
    manifest = root / f"tasks-{tasks}.yaml"
    manifest.write_text(json.dumps({"version": 1, "runs": {"moe": run}}))
    began = time.perf_counter()
    subprocess.run(["ckptjobs", "submit", manifest, "--wait"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        root = Path(scratch)
        synthetic_megatron.write(qwen3_moe(2, 2048, 512), root, sparse=False)
        size = meter.size_of(root / "in")
        for tasks in map(int, sys.argv[2:] or (1, 2, 4)):
            seconds = submitted(root, tasks)
            print(f"{tasks} tasks: {size / 1e9:.2f} GB in {seconds:.1f} s", flush=True)
            shutil.rmtree(root / "out")
