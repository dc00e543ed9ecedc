"""The jobs, called from Python."""

import os
from dataclasses import asdict
from typing import Any

from ckptjobs import jobs
from ckptjobs.core import receipt
from ckptjobs.core.errors import Refusal


def convert(job: str, /, **options: object) -> dict[str, Any] | None:
    """Run a job, named as on the command line, with its flags as keywords: `convert("sat-reshard", target_tp=2, ...)`.

    Gives the receipt, or None where nothing was written. Raises `Refusal` on bad input, `Difference` where a
    comparison finds one, and `OSError` where the machine fails.
    """
    if job not in jobs.JOBS:
        raise Refusal(job, "there is no such job", f"The jobs are {', '.join(jobs.JOBS)}.")
    written = jobs.run(job, jobs.options_of(job).of(options))
    return {"version": receipt.FORMAT, **asdict(written)} if written else None


def update_checkpoint(
    input_dir: str | os.PathLike[str], output_dir: str | os.PathLike[str], overwrite_ok: bool = False
) -> None:
    """`permute-qkv` on the tracker's iteration. The refusal of an existing output is a `FileExistsError` too."""
    convert("permute-qkv", input_dir=input_dir, output_dir=output_dir, overwrite_ok=overwrite_ok)
