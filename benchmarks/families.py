"""The peak memory of converting a tiny model of each family: `python -m benchmarks.families [MODEL_TYPE ...]`.

So this is a job's fixed cost, most of which is transformers where a job starts that. The models are the tests' own.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch.distributed.checkpoint as dcp
import transformers

from benchmarks.meter import timed
from tests.trainers.megatron.bridge.models import BRIDGED

JOBS = {
    "to Megatron": "hf megatron --to megatron --allow-incomplete-flags",
    "from Megatron": "megatron out --origin-hf-dir hf --allow-origin-mismatch",
    "from FSDP": "fsdp out --origin-hf-dir saved",
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or BRIDGED:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            BRIDGED[name].save(root)
            (root / "as transformers saves it").rename(root / "saved")
            dcp.save(BRIDGED[name].build().state_dict(), checkpoint_id=root / "fsdp", no_dist=True)
            runs = {job: timed(["ckptjobs", "convert", *words.split()], root) for job, words in JOBS.items()}
            print(f"{name:24}", *(f"{job} {s:4.1f} s {mib:3.0f} MiB " for job, (s, mib) in runs.items()), flush=True)
