"""How a conversion of 2 GB scales with `slurm.tasks`: `python -m benchmarks.tasks FOLDER 1 2 4`.

It submits to the Slurm on PATH. FOLDER is on the file system that is to be measured. The input is written there if it
is absent, so it can be made beforehand, with no numbers, through a quicker mount.
"""

import json
import shutil
import subprocess
import sys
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
    root = Path(sys.argv[1]).absolute()
    if not (root / "in").exists():
        synthetic_megatron.write(qwen3_moe(2, 2048, 512), root, sparse=False)
    for tasks in map(int, sys.argv[2:]):
        seconds = submitted(root, tasks)
        print(f"{tasks} tasks: {meter.size_of(root / 'out') / 1e9:.2f} GB in {seconds:.1f} s", flush=True)
        shutil.rmtree(root / "out")
