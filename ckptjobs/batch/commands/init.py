"""Write a commented starting manifest for a checkpoint folder, or add that run to a manifest."""

import json
import os
import re
import stat
import textwrap
from pathlib import Path
from typing import Annotated

from ckptjobs import jobs, storage
from ckptjobs.batch.ledger import rewrite
from ckptjobs.batch.manifest import editing, parse
from ckptjobs.core import exits, yaml_tree
from ckptjobs.core import options as base
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import Flags, Folder, LocalPath, ModelName, Positional
from ckptjobs.hf import compare_configs
from ckptjobs.hf.file_names import ADAPTER_CONFIG, LOGS
from ckptjobs.storage.location import Location, Url
from ckptjobs.trainers import registry, runs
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
"""
_RUN = """\
{name}:
  job: {job}
  input: {input}
  iterations: latest            # or all, best, final, [500, 1000], {{every: 2000, from: 10000}}
  output: {output}
{options}
"""
_IDEAS = """\
    # keep: {last: 5, every: 20000}                # delete this manifest's other outputs
    # after: [sbatch, eval.sbatch, "{output}", "{results}"]    # for each new output; write only to {results}
    # link: serve/{run}                            # always leads to the newest output
    # max_age: 2d                                  # `status` fails if no new output comes
    # on_failure: [./alert.sh, "{run}", "{reason}"]
"""
_SETTINGS = re.compile(r"\..*|.*\.(jsonl?|ya?ml|toml|txt|md|sh|sbatch|py)", re.DOTALL)
_DEGREES = "  target_tp: 1                  # or a list, such as [4, 2]"
_OUTPUT_BY_DEGREE = "converted/{run}/{iteration}-tp{target_tp}"


class Options(base.Options):
    example = "runs/dense nightly.yaml --origin-hf-dir Qwen/Qwen3-8B"

    checkpoint: Annotated[Folder, Positional]
    """A training run's folder, or one checkpoint."""
    manifest: Annotated[LocalPath, Positional] = Path("ckptjobs.yaml")
    """The file to write. One that exists is never replaced."""
    origin_hf_dir: Annotated[ModelName | None, Flags(("--hf-checkpoint",))] = None
    """The Hugging Face model that training started from: a folder or a Hub id."""
    add: bool = False
    """Add the run to the manifest, which must exist. All else in the file stays as it is."""
    name: str | None = None
    """The run's name. The default is its folder's."""


def _newest_known(path: Location) -> tuple[Trainer, Save] | None:
    """None for a run that has not saved yet. Its folder may hold logs and settings."""
    if not storage.exists(path):
        raise Refusal(path, "there is no such folder", "Name a training run's folder, or one checkpoint.")
    saves = sorted(runs.saves(path), key=lambda save: save.finished)
    for save in [*reversed(saves), runs.at(path)]:
        if trainer := registry.detect(save):
            return trainer, save
    others = [name for name in storage.names(path) if not (LOGS.fullmatch(name) or _SETTINGS.fullmatch(name))]
    if others or storage.is_file(path):
        raise registry.unknown(runs.at(path))
    return None


def _has_lora(trainer: Trainer, save: Save) -> bool:
    if "lora" not in trainer.options or not save.finished:
        return False
    return trainer.read(save).has_lora


def _names_its_origin(save: Save) -> bool:
    return bool(compare_configs.saved_model(save.surroundings)) or ADAPTER_CONFIG in save.parts


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _seen_from(manifest: Path, path: Location) -> str:
    """Relative for what is beside the manifest, so that the two can move together."""
    if isinstance(path, Url):
        return str(path)
    path, home = Path(os.path.abspath(path)), storage.real(manifest).parent
    return os.path.join(".", path.relative_to(home)) if path.is_relative_to(home) else str(path)


def _output_and_options(
    job: str, found: tuple[Trainer, Save] | None, origin: str | None, has_lora: bool
) -> tuple[str, str]:
    trainer, save = found or (None, None)
    if job != "convert":
        has_degree = jobs.options_of(job).takes_target_tp({})
        return (_OUTPUT_BY_DEGREE, _DEGREES) if has_degree else ("converted/{run}/{iteration}", "")
    if trainer is HUGGING_FACE and save and save.iteration is None and not has_lora:  # a model that is to be trained
        return (
            _OUTPUT_BY_DEGREE,
            f"{_DEGREES}\n  options:\n    to: megatron",
        )
    lines = ["  options:", "    to: hf                      # or megatron, or dcp"]
    if origin:
        lines.append(f"    origin_hf_dir: {_quoted(origin)}    # a folder or a Hub id")
    elif not found:
        lines.append("    # origin_hf_dir: Qwen/Qwen3-8B    # needed unless the trainer saves the model's config")
    if has_lora:
        lines.append("    lora: merge                 # or adapter, to write the adapter alone")
    return "hf/{run}/{iteration:07d}", "\n".join(lines)


def _entry(options: Options) -> tuple[str, str, str, Trainer | None, bool]:
    """The run's name and YAML, its job and trainer, and whether the origin is still to be filled in."""
    folder, manifest, origin = options.checkpoint, options.manifest, options.origin_hf_dir
    found = _newest_known(folder)
    trainer, has_lora = found[0] if found else None, bool(found and _has_lora(*found))
    job = found[0].job_for(found[1], has_origin=bool(origin)) if found else "convert"
    lacks_origin = bool(found and job == "convert" and not origin and not _names_its_origin(found[1]))
    if origin and storage.exists(Path(origin)):
        origin = _seen_from(manifest, Path(origin))
    output, rest = _output_and_options(job, found, "/path/to/the/origin" if lacks_origin else origin, has_lora)
    name = options.name or storage.real(folder).name or "run"
    spelt = _quoted(_seen_from(manifest, folder).replace("{", "{{").replace("}", "}}"))
    text = _RUN.format(name=_quoted(name), job=job, input=spelt, output=output, options=rest)
    try:
        text.encode()
    except UnicodeError:
        raise Refusal(
            ascii(str(folder)), "this path is not UTF-8, so a manifest cannot name it", "Rename it."
        ) from None
    return name, text.rstrip() + "\n", job, trainer, lacks_origin


def _create(path: Path, entry: str, job: str) -> None:
    data = (_STARTER.format(job=job) + textwrap.indent(entry, "  ") + _IDEAS).encode()
    try:
        with open(path, "xb") as file:
            file.write(data)
    except FileExistsError:
        raise Refusal(path, "this file exists", "Pass --add to add the run to it, or name another file.") from None


def _add(path: Path, name: str, entry: str) -> None:
    """The manifest's `defaults` decide which iterations go where, if they say."""
    data = storage.read_bytes(path, yaml_tree.MOST_BYTES + 1)
    if name in parse(data, path).runs:
        raise Refusal(path, f"it has a run {name!r} already", "Choose another name with --name.")
    defaults = yaml_tree.parse(data, path, "manifest").mapping().get("defaults")
    given = {key: str(node.value) for key, node in (defaults.mapping() if defaults else {}).items() if node.value}
    lines = entry.splitlines(keepends=True)
    if "{run}" in given.get("output", "") and "{target_tp" not in entry:
        lines = [line for line in lines if not line.startswith("  output:")]
    if "iterations" in given:
        lines = [line for line in lines if not line.startswith("  iterations:")]
    mode = stat.S_IMODE(storage.retried(path.stat).st_mode)
    rewrite(path, editing.with_run(data, path, "".join(lines)))
    path.chmod(mode)


def main(options: Options) -> int:
    manifest = options.manifest
    name, entry, job, trainer, lacks_origin = _entry(options)
    if options.add:
        _add(storage.real(manifest), name, entry)
    else:
        _create(manifest, entry, job)
    did = f"added the run {name!r} to {manifest}" if options.add else f"wrote {manifest}"
    edit = "Set origin_hf_dir in it, then try" if lacks_origin else "Try"
    saves = f"{trainer.name}'s saves" if trainer else "a run that has not saved yet"
    print(f"{did}, for {saves}. {edit}: ckptjobs submit --dry-run {manifest}")
    return exits.DONE
