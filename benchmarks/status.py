"""Time `status` and a `submit` with nothing to do, on a manifest whose items are all done.

    python -m benchmarks.status [--items 1000] [--folder DIR]

Each item is a real, tiny DCP checkpoint with a real output, receipt and ledger entry. Times include starting Python.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers

from ckptjobs import jobs
from ckptjobs.batch import manifest
from ckptjobs.batch.ledger import Ledger, provenance
from ckptjobs.batch.scheduling import attempts
from ckptjobs.batch.status import survey
from ckptjobs.engine.execute import Context

MANIFEST = """\
version: 1
runs:
  dense:
    job: fsdp-to-hf
    input: runs/dense
    iterations: all
    output: hf/{run}/{iteration:07d}
    options: {origin_hf_dir: base}
"""


def train(home: Path, items: int) -> None:
    config = transformers.LlamaConfig(
        hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1, vocab_size=8
    )
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.save_pretrained(home / "base")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(model.state_dict(), checkpoint_id=home / "first", no_dist=True)
    for iteration in range(1, items + 1):
        shutil.copytree(home / "first", home / f"runs/dense/iter_{iteration:07d}")
    (home / "runs/dense/latest_checkpointed_iteration.txt").write_text(str(items))


def convert(path: Path) -> None:
    """As `ckptjobs run` would, but in this process: starting new ones for each item would take many minutes."""
    with Ledger.locked(manifest.load(path)) as ledger:
        for number, row in enumerate(survey.take(ledger).rows):
            assert row.save
            item, record = row.item, attempts.begin(row, attempts.new_batch(), lane="")
            options = {**item.variant.folders, "input_dir": row.save.home, "output_dir": item.output}
            context = Context(batch=provenance.stamp(item, row.save, record.attempt, None))
            jobs.run(item.run.job, jobs.options_of(item.run.job).of(options), context)
            ledger.put(replace(record, jobs=(str(number),), ending="done"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1000)
    parser.add_argument("--folder", help="where to work; the default is the temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path = Path(folder, "nightly.yaml")
        path.write_text(MANIFEST)
        train(path.parent, arguments.items)
        convert(path)
        for command, ending in (("status", f"{arguments.items} done\n"), ("submit", "nothing to submit\n")):
            seconds = []
            for _ in range(9):
                began = time.perf_counter()
                said = subprocess.check_output([sys.executable, "-m", "ckptjobs", command, path], text=True)
                seconds.append(time.perf_counter() - began)
                assert said.endswith(ending), said
            middle, best = statistics.median(seconds), min(seconds)
            print(f"{command}, {arguments.items} items: median {middle:.2f} s, best {best:.2f} s of {len(seconds)}")


if __name__ == "__main__":
    main()
