"""Describe a checkpoint from its headers, and give the command that would convert it."""

import json
import shlex
from collections import Counter
from math import prod
from pathlib import Path
from typing import Annotated, Any

from ckptjobs.core import options, receipt
from ckptjobs.core.errors import in_units, natural
from ckptjobs.tools import opening
from ckptjobs.trainers import runs

_COMMANDS = {
    "fsdp": "fsdp-to-hf --input-dir {} --origin-hf-dir ORIGIN --output-dir OUT",
    "megatron": "megatron-to-hf --load {} --hf-checkpoint ORIGIN --output-dir OUT",
    "megatron-llm": "permute-qkv --input-dir {} --output-dir OUT",
    "sat": "sat-reshard --input-folder {} --output-folder OUT --target-tp N",
    "hf": "hf-to-dcp --input-dir {} --output-dir OUT",
}
_DEGREES = ("tp", "pp", "ep", "ranks")


class Options(options.Options):
    path: Annotated[options.Folder, options.Positional]
    """A run's folder, an iteration's folder or a Hugging Face model."""
    iteration: options.IterationOption | None = None
    """Which iteration of a run to describe. The default is the tracker's."""
    tensors: bool = False
    """List each tensor too."""
    json_: bool = False
    """Print JSON."""


def _command(found: opening.Checkpoint, chosen: Options, form: str) -> str | None:
    if form == "peft":
        return None
    command = "ckptjobs " + _COMMANDS[found.kind].format(shlex.quote(str(chosen.path)))
    return command if chosen.iteration is None else f"{command} --iteration {chosen.iteration}"


def _facts(chosen: Options) -> dict[str, Any]:
    found = opening.read(chosen.path, chosen.iteration)
    described = found.describe()
    model = described.get("model") or found.tensors
    by_dtype: Counter[str] = Counter()
    for tensor in model.values():
        by_dtype[tensor.dtype.name] += prod(tensor.shape)
    made = receipt.read(chosen.path)
    saves = runs.saves(chosen.path) if found.save.home != chosen.path else []
    facts = {
        "path": str(found.save.folder),
        "format": described["format"],
        "iteration": found.save.iteration,
        "iterations": [{"iteration": save.iteration, "finished": save.finished} for save in saves],
        **{degree: described.get(degree) for degree in _DEGREES},
        "family": described.get("family"),
        "parameters": by_dtype.total(),
        "dtypes": dict(by_dtype.most_common()),
        "model_bytes": sum(tensor.nbytes for tensor in model.values()),
        "optimizer_bytes": described.get("optimizer_bytes", 0),
        "written_by": made and made.job,
        "command": _command(found, chosen, described["format"]),
    }
    if chosen.tensors:
        names = sorted(model, key=natural)
        facts["tensors"] = [{"name": n, "dtype": model[n].dtype.name, "shape": model[n].shape} for n in names]
    return facts


def _show(facts: dict[str, Any]) -> None:
    for tensor in facts.get("tensors", ()):
        print(f"{tensor['name']}  {tensor['dtype']} {list(tensor['shape'])}")
    saves = [f"{save['iteration']}{'' if save['finished'] else ' (unfinished)'}" for save in facts["iterations"]]
    rows = {
        "path": Path(facts["path"]),
        "format": facts["format"],
        "iteration": facts["iteration"],
        "iterations": ", ".join(saves) or None,
        "degrees": ", ".join(f"{name} {facts[name]}" for name in _DEGREES if facts[name]) or None,
        "family": facts["family"] or "not stated",
        "parameters": f"{facts['parameters']:,}",
        "dtypes": ", ".join(f"{name} ({count:,})" for name, count in facts["dtypes"].items()),
        "model": in_units(facts["model_bytes"]),
        "optimizer": in_units(facts["optimizer_bytes"]) if facts["optimizer_bytes"] else "none",
        "written by": facts["written_by"],
        "convert": facts["command"],
    }
    print("\n".join(f"{name:12}{value}" for name, value in rows.items() if value is not None))


def main(chosen: Options) -> int:
    facts = _facts(chosen)
    if chosen.json_:
        print(json.dumps(facts, indent=2))
    else:
        _show(facts)
    return 0
