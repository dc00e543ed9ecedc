"""The jobs and the tools, called from Python. They give values, and print nothing."""

import os
from dataclasses import asdict
from typing import Any

from ckptjobs import jobs
from ckptjobs.core.errors import Refusal, log
from ckptjobs.engine import receipt
from ckptjobs.engine.execute import Context
from ckptjobs.engine.plan import Plan

_Path = str | os.PathLike[str]


def convert(job: str, /, **options: object) -> dict[str, Any] | None:
    """Run a job, named as on the command line, with its flags as keywords: `convert("sat-reshard", target_tp=2, ...)`.

    Gives the receipt, or for a dry run what would be written, or else None. Raises `Refusal` on bad input,
    `Difference` where a comparison finds one, and `OSError` where the machine fails.
    """
    job = job.lower()
    if job not in jobs.JOBS:
        raise Refusal(job, "there is no such job", f"The jobs are {', '.join(jobs.JOBS)}.")
    plans: list[Plan] = []
    written = jobs.run(job, jobs.options_of(job).of(options), Context(tell=log.info, foreseen=plans.append))
    if plans:
        return _forecast(job, plans[0])
    return {"version": receipt.FORMAT, **asdict(written)} if written else None


def _forecast(job: str, plan: Plan) -> dict[str, Any]:
    return {
        "dry_run": True,
        "job": job,
        "source": asdict(plan.source),
        "files": {file.name: {"size": file.size} for file in plan.files},
        "size": sum(file.size for file in plan.files),
        "details": plan.account,
    }


def inspect(path: _Path, **options: object) -> dict[str, Any]:
    """What `ckptjobs inspect --json` prints. Its flags are keywords."""
    from ckptjobs.tools import inspect as tool

    return tool.facts_of(tool.Options.of({"path": path, **options}))


def diff(a: _Path, b: _Path, **options: object) -> dict[str, Any]:
    """What `ckptjobs diff --json` prints. Its flags are keywords. A difference is a result, and is not raised."""
    from ckptjobs.tools import diff as tool

    return tool.compared(tool.Options.of({"a": a, "b": b, **options}))


def verify(output: _Path, **options: object) -> dict[str, Any]:
    """What `ckptjobs verify --json` prints for an output or a manifest. A fault is a result, and is not raised."""
    from ckptjobs.batch.commands import verify as tool

    return tool.verified(tool.Options.of({"output": output, **options}))


def update_checkpoint(
    input_dir: str | os.PathLike[str], output_dir: str | os.PathLike[str], overwrite_ok: bool = False
) -> None:
    """`permute-qkv` on the tracker's iteration. The refusal of an existing output is a `FileExistsError` too."""
    convert("permute-qkv", input_dir=input_dir, output_dir=output_dir, overwrite_ok=overwrite_ok)
