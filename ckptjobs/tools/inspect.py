"""Describe a checkpoint from its headers, and give the command that would convert it."""

import json
import shlex
from collections import Counter
from collections.abc import Collection
from math import prod
from typing import Annotated, Any

from ckptjobs import jobs
from ckptjobs.core import options
from ckptjobs.core.errors import Refusal, in_units, natural
from ckptjobs.engine import receipt
from ckptjobs.hf import compare_configs, folder
from ckptjobs.hf.weights import adapter_config
from ckptjobs.models import lora
from ckptjobs.pipeline import sources
from ckptjobs.storage.location import located
from ckptjobs.storage.sources import read_json
from ckptjobs.trainers import runs
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.trainer import Checkpoint, Trainer

_DEGREES = ("tp", "pp", "ep", "ranks")


class Options(options.Options):
    example = "runs/dense --tensors"

    path: Annotated[options.Folder, options.Positional]
    """A run's folder, an iteration's folder, or a Hugging Face model's folder or Hub id."""
    iteration: options.IterationOption | None = None
    """Which iteration of a run to describe. The default is the tracker's."""
    tensors: bool = False
    """List each tensor too."""
    json_: bool = False
    """Print JSON."""


def _convert_flags(trainer: Trainer, checkpoint: Checkpoint, names: Collection[str]) -> list[str]:
    origin = [] if compare_configs.saved_model(checkpoint.surroundings) else ["--origin-hf-dir", "ORIGIN"]
    if not checkpoint.has_lora:
        return origin or (["--to", "dcp"] if trainer is HUGGING_FACE else [])
    config = adapter_config.locate(checkpoint.surroundings, lora.adapter_names(names))
    if config and read_json(config).get("base_model_name_or_path"):
        origin = []
    elif lora.lacks_base(names) and not folder.has_weights(checkpoint.save.names):
        origin = ["--origin-hf-dir", "ORIGIN"]
    return [*origin, "--lora", "merge"]


def _command(trainer: Trainer, checkpoint: Checkpoint, names: Collection[str], chosen: Options) -> str:
    job = trainer.job_for(checkpoint.save)
    words = ["ckptjobs", job, "--input-dir", str(chosen.path), "--output-dir", "OUT"]
    if job != "convert":
        words += ["--target-tp", "N"] if jobs.options_of(job).takes_target_tp({}) else []
    else:
        words += _convert_flags(trainer, checkpoint, names)
    if chosen.iteration is not None:
        words += ["--iteration", str(chosen.iteration)]
    return shlex.join(words)


def _optimizer(checkpoint: Checkpoint) -> dict[str, Any]:
    """By headers. Whether the masters match the weights shows only when they are read."""
    try:
        optimizer = checkpoint.read_optimizer()
    except Refusal as refusal:
        return {"movable": False, "why": refusal.cause}
    form = f"{optimizer.form}, with Muon" if optimizer.has_muon else optimizer.form
    return {"movable": True, "form": form, "step": optimizer.step, "groups": len(optimizer.groups)}


def _optimizer_row(facts: dict[str, Any]) -> str:
    optimizer = facts["optimizer"]
    if optimizer is None:
        return "none"
    size = in_units(facts["optimizer_bytes"])
    if not optimizer["movable"]:
        return f"{size}; it cannot be moved: {optimizer['why']}"
    form = f" ({optimizer['form']})" if optimizer["form"] else ""
    return f"{size}, Adam{form} at step {optimizer['step']}; `ckptjobs migrate` can move it"


def facts_of(chosen: Options) -> dict[str, Any]:
    trainer, found = sources.open_any(chosen.path, chosen.iteration, values=False)
    described = found.describe()
    model = described.model
    by_dtype: Counter[str] = Counter()
    for tensor in model.values():
        by_dtype[tensor.dtype.name] += prod(tensor.shape)
    made = receipt.read(chosen.path)
    saves = runs.saves(chosen.path) if found.save.home != chosen.path else []
    facts = {
        "path": str(found.save.folder),
        "trainer": trainer.name,
        "format": described.format,
        "iteration": found.save.iteration,
        "iterations": [{"iteration": save.iteration, "finished": save.finished} for save in saves],
        **{degree: getattr(described, degree) for degree in _DEGREES},
        "family": described.family,
        "parameters": by_dtype.total(),
        "dtypes": dict(by_dtype.most_common()),
        "model_bytes": sum(tensor.nbytes for tensor in model.values()),
        "optimizer_bytes": described.optimizer_bytes,
        "optimizer": _optimizer(found) if described.optimizer_bytes else None,
        "written_by": made and made.job,
        "command": _command(trainer, found, model, chosen),
    }
    if chosen.tensors:
        names = sorted(model, key=natural)
        facts["tensors"] = [{"name": n, "dtype": model[n].dtype.name, "shape": [*model[n].shape]} for n in names]
    return facts


def _show(facts: dict[str, Any]) -> None:
    for tensor in facts.get("tensors", ()):
        print(f"{tensor['name']}  {tensor['dtype']} {list(tensor['shape'])}")
    saves = [f"{save['iteration']}{'' if save['finished'] else ' (unfinished)'}" for save in facts["iterations"]]
    rows = {
        "path": located(facts["path"]),
        "format": f"{facts['format']} ({facts['trainer']})",
        "iteration": facts["iteration"],
        "iterations": ", ".join(saves) or None,
        "degrees": ", ".join(f"{name} {facts[name]}" for name in _DEGREES if facts[name]) or None,
        "family": facts["family"] or "not stated",
        "parameters": f"{facts['parameters']:,}",
        "dtypes": ", ".join(f"{name} ({count:,})" for name, count in facts["dtypes"].items()),
        "model": in_units(facts["model_bytes"]),
        "optimizer": _optimizer_row(facts),
        "written by": facts["written_by"],
        "convert": facts["command"],
    }
    print("\n".join(f"{name:12}{value}" for name, value in rows.items() if value is not None))


def main(chosen: Options) -> int:
    facts = facts_of(chosen)
    if chosen.json_:
        print(json.dumps(facts, indent=2))
    else:
        _show(facts)
    return 0
