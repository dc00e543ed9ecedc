"""Write a commented starting manifest for a checkpoint folder."""

import json
import os
from pathlib import Path
from typing import Annotated

from ckptjobs import jobs
from ckptjobs.core import exits, storage
from ckptjobs.core import options as base
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import Flags, Folder, ModelName, Positional
from ckptjobs.trainers import registry, runs
from ckptjobs.trainers.huggingface import run_settings
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.trainer import Trainer

_STARTER = """\
# `ckptjobs submit --dry-run` shows what this would do. `ckptjobs {job} --help` lists what can go under `options`.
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
_DEGREES = "    target_tp: 1                  # or a list, such as [4, 2]"
_OUTPUT_BY_DEGREE = "converted/{run}/{iteration}-tp{target_tp}"


class Options(base.Options):
    example = "runs/dense nightly.yaml --origin-hf-dir Qwen/Qwen3-8B"

    checkpoint: Annotated[Folder, Positional]
    """A training run's folder, or one checkpoint."""
    manifest: Annotated[Folder, Positional] = Path("ckptjobs.yaml")
    """The file to write. One that exists is never replaced."""
    origin_hf_dir: Annotated[ModelName | None, Flags(("--hf-checkpoint",))] = None
    """The Hugging Face model that training started from: a folder or a Hub id."""


def _newest_known(path: Path) -> tuple[Trainer, Save]:
    if not storage.exists(path):
        raise Refusal(path, "there is no such folder", "Name a training run's folder, or one checkpoint.")
    saves = sorted(runs.saves(path), key=lambda save: save.finished)
    for save in [*reversed(saves), runs.at(path)]:
        if trainer := registry.detect(save):
            return trainer, save
    raise registry.unknown(runs.at(path))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _seen_from(manifest: Path, path: Path) -> str:
    """Relative for what lies beside the manifest, so that the two can move together."""
    path, home = Path(os.path.abspath(path)), storage.real(manifest).parent
    return os.path.join(".", path.relative_to(home)) if path.is_relative_to(home) else str(path)


def _output_and_options(trainer: Trainer, save: Save, origin: str | None) -> tuple[str, str]:
    if trainer.job != "convert":
        has_degree = jobs.options_of(trainer.job).takes_target_tp({})
        return (_OUTPUT_BY_DEGREE, _DEGREES) if has_degree else ("converted/{run}/{iteration}", "")
    if trainer is HUGGING_FACE and save.iteration is None:  # a model that is to be trained
        return (
            _OUTPUT_BY_DEGREE,
            f"{_DEGREES}\n    options:\n      to: megatron",
        )
    lines = ["    options:", "      to: hf                      # or megatron, or dcp"]
    if origin:
        lines.append(f"      origin_hf_dir: {_quoted(origin)}    # a folder or a Hub id")
    return "hf/{run}/{iteration:07d}", "\n".join(lines)


def main(options: Options) -> int:
    folder, manifest, origin = options.checkpoint, options.manifest, options.origin_hf_dir
    trainer, save = _newest_known(folder)
    job = trainer.job
    lacks_origin = job == "convert" and not origin and not run_settings.saved_model(save.surroundings)
    if origin and storage.exists(Path(origin)):
        origin = _seen_from(manifest, Path(origin))
    output, rest = _output_and_options(trainer, save, "/path/to/the/origin" if lacks_origin else origin)
    text = _STARTER.format(
        name=_quoted(storage.real(folder).name or "run"),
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
    edit = "Set origin_hf_dir in it, then try" if lacks_origin else "Try"
    print(f"wrote {manifest}, for {trainer.name}'s saves. {edit}: ckptjobs submit --dry-run {manifest}")
    return exits.DONE
