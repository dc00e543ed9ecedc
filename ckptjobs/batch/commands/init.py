"""Write a commented starting manifest for a checkpoint folder."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

from ckptjobs.core import exits
from ckptjobs.core import options as base
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import Flags, Folder, Origin, Positional
from ckptjobs.trainers import runs

_STARTER = """\
# `ckptjobs submit --dry-run` shows what this would do. docs/manifest.md describes every key.
version: 1
state_dir: state                  # the ledger and logs, where the nodes can write; paths are relative to this file

slurm:                            # for `ckptjobs submit`; `ckptjobs run` converts on this machine
  # partition: cpu
  # account: my-team
  cpus: 8
  mem: 8G
  time: 1:00:00                   # a job that runs out of time is requeued, and goes on where it was
  max_parallel: 4                 # spares the file system

# container: {{runtime: apptainer, image: ckptjobs.sif}}

runs:
  {name}:
    job: {job}
    input: {input}
    iterations: latest            # or all, [500, 1000], {{every: 2000, from: 10000}}
    output: {output}
{options}
    # keep: {{last: 5, every: 20000}}                # delete this manifest's other outputs
    # after: [sbatch, eval.sbatch, "{{output}}"]     # runs once for each new output
"""
_ORIGIN_KEYS = {"fsdp-to-hf": "origin_hf_dir", "megatron-to-hf": "hf_checkpoint"}


class Options(base.Options):
    checkpoint: Annotated[Folder, Positional]
    """A training run's folder, or one checkpoint."""
    manifest: Annotated[Folder, Positional] = Path("ckptjobs.yaml")
    """The file to write. One that exists is never replaced."""
    origin_hf_dir: Annotated[Origin | None, Flags(("--hf-checkpoint",))] = None
    """The Hugging Face model that training started from: a folder or a Hub id."""


def _job_for(save: runs.Save) -> str | None:
    signs = {
        "sat-reshard": r"mp_rank_[0-9]+_model_states\.pt",
        "megatron-to-hf": r"mp_rank_[0-9_]+|common\.pt|metadata\.json",
        "fsdp-to-hf": r".*\.metadata|.*\.distcp|model_world_size_.*",
        "hf-to-megatron": r".*\.safetensors",
    }
    return next((job for job, sign in signs.items() if any(re.fullmatch(sign, name) for name in save.names)), None)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _seen_from(manifest: Path, path: Path) -> str:
    """Relative for what lies beside the manifest, so that the two can move together."""
    path, home = Path(os.path.abspath(path)), manifest.resolve().parent
    return os.path.join(".", path.relative_to(home)) if path.is_relative_to(home) else str(path)


def main(options: Options) -> int:
    folder, manifest = options.checkpoint, options.manifest
    if not folder.is_dir():
        raise Refusal(folder, "this is no folder", "Name a training run's folder, or one checkpoint.")
    if not (job := next(filter(None, map(_job_for, [*reversed(runs.saves(folder)), runs.at(folder)])), None)):
        fix = "Name the folder that holds the iterations, or start from one of the manifests in jobs/."
        raise Refusal(folder, "this holds no checkpoint of a format that we know", fix)
    if job in _ORIGIN_KEYS:
        origin = options.origin_hf_dir or "/path/to/the/origin"
        origin = _seen_from(manifest, Path(origin)) if os.path.exists(origin) else origin
        rest = f"    options:\n      {_ORIGIN_KEYS[job]}: {_quoted(origin)}    # a folder or a Hub id"
        output = "hf/{run}/{iteration:07d}"
    else:
        rest = "    target_tp: 1                  # or a list, such as [4, 2]"
        output = "converted/{run}/{iteration}-tp{target_tp}"
    text = _STARTER.format(
        name=_quoted(folder.resolve().name or "run"),
        job=job,
        input=_quoted(_seen_from(manifest, folder).replace("{", "{{").replace("}", "}}")),
        output=output,
        options=rest,
    )
    try:
        data = text.encode()
        with open(manifest, "xb") as file:
            file.write(data)
    except UnicodeError:
        raise Refusal(
            ascii(str(folder)), "this path is not UTF-8, so a manifest cannot name it", "Rename it."
        ) from None
    except FileExistsError:
        raise Refusal(manifest, "this file exists", "Name another file after the checkpoint's folder.") from None
    edit = f"Set {_ORIGIN_KEYS[job]} in it, then try" if job in _ORIGIN_KEYS and not options.origin_hf_dir else "Try"
    print(f"wrote {manifest}, for {job}. {edit}: ckptjobs submit --dry-run {manifest}")
    return exits.DONE
