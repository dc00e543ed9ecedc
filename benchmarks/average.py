"""Time `average` beside mergekit, and beside reading the inputs and writing one output.

    python -m benchmarks.average [--gb 2] [--rounds 3] [--without-mergekit] [--folder DIR]

It needs free disk of six times the size, and the mergekit that `make test-all` installs. mergekit runs once.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import layers_for, write_hf
from benchmarks.meter import timed

SAVES = ["save-1", "save-2", "save-3", "save-4"]
READ_AND_WRITE = ["sh", "-c", "cat save-[234]/* > /dev/null && cp -r --reflink=never save-1 out"]


def show(name, seconds, mib):
    print(f"{name:44} {seconds:6.2f} s   {mib:5.0f} MiB", flush=True)


def mergekit(root):
    models = [{"model": name, "parameters": {"weight": 1.0}} for name in SAVES]
    config = {"merge_method": "linear", "models": models, "dtype": "float32", "out_dtype": "bfloat16"}
    (root / "merge.yaml").write_text(json.dumps(config))
    python = ["env", "HF_HUB_OFFLINE=1", f"PYTHONPATH={sys.prefix}/mergekit", sys.executable]
    return [*python, "-m", "mergekit.scripts.run_yaml", "merge.yaml", "out", "--no-write-model-card"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-mergekit", action="store_true")
    parser.add_argument("--folder")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=chosen.folder) as scratch:
        root = Path(scratch)
        for name in SAVES:
            write_hf(root / name, layers_for(chosen.gb))
        average = ["ckptjobs", "average", "--output-dir", "out"]
        rounds = [(timed(READ_AND_WRITE, root), timed([*average, *SAVES], root)) for _ in range(chosen.rounds)]
        for name, runs in zip(("read four, write one", "average of four"), zip(*rounds, strict=True), strict=True):
            show(name, min(runs)[0], max(mib for _, mib in runs))
        if not chosen.without_mergekit:
            (root / "out").rename(root / "ours")
            show("mergekit's linear", *timed(mergekit(root), root))
            subprocess.run(["ckptjobs", "diff", "ours", "out"], cwd=root, check=True)
        summary = ["sh", "-c", "ckptjobs diff save-1 save-2 --summary | grep 'relative change'"]
        show("diff --summary", *timed(summary, root))

        write_hf(root / "small", 2)
        for number in range(32):
            subprocess.run(["cp", "-rl", "small", f"link-{number}"], cwd=root, check=True)
        show("average of 32 links to one save of 0.5 GB", *timed([*average, *(f"link-{n}" for n in range(32))], root))


if __name__ == "__main__":
    main()
