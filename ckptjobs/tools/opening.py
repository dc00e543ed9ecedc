"""Any checkpoint that we can read, told apart by its files and opened as whole tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.receipt import Iteration
from ckptjobs.formats import dcp, dcp_safetensors, safetensors_file
from ckptjobs.trainers import megatron, runs
from ckptjobs.trainers.fsdp import rank_files as verl
from ckptjobs.trainers.fsdp import trainer as fsdp
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.huggingface import matching as fsdp_model
from ckptjobs.trainers.huggingface import prefixes as wrappers
from ckptjobs.trainers.huggingface.expected import Target
from ckptjobs.trainers.megatron import huggingface as megatron_model
from ckptjobs.trainers.megatron_llm import trainer as megatron_llm_model
from ckptjobs.trainers.sat import trainer as sat_model

Tensors = Mapping[str, Lazy]


@dataclass
class Checkpoint:
    save: runs.Save
    kind: str
    """Whose names the tensors have: `hf`, `fsdp`, `megatron`, `megatron-llm` or `sat`."""
    read_tensors: Callable[[], Tensors]
    describe: Callable[[], dict[str, Any]]
    """`format`, and what is known of `tp`, `pp`, `ep`, `ranks`, `family` and `optimizer_bytes`."""
    copies: Callable[[], Mapping[str, list[Lazy]]] = field(default=dict)
    """What other ranks hold of the tensors that are replicated."""
    read_as_hf: Callable[[Target, str | None], Tensors] | None = None
    """Renames the tensors of a kind that is not `hf`, where that can be done."""

    @cached_property
    def tensors(self) -> Tensors:
        return self.read_tensors()

    def as_hf(self, target: Target, prefix: str | None) -> Tensors:
        """The model's tensors under the names that the origin has on disk."""
        if self.kind == "hf":
            return self.tensors
        if self.read_as_hf is None:
            cause = f"a {self.kind} checkpoint has no Hugging Face names"
            raise Refusal(self.save.folder, cause, "Use it with a checkpoint of its own kind, and without an origin.")
        return self.read_as_hf(target, prefix)


def _bytes_under(paths: list[Path]) -> int:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())


def _fsdp(save: runs.Save) -> Checkpoint:
    found = fsdp.read(save)

    def describe() -> dict[str, Any]:
        inside = sum(
            t.nbytes for name, t in found.headers.items() if "optim" in name and wrappers.is_trainer_state(name)
        )
        beside = [*save.folder.glob("optim_world_size_*.pt"), *save.home.glob("optimizer*")]
        origin = save.folder / "huggingface"
        family = hf.Model(origin).config.get("model_type") if (origin / hf.CONFIG).exists() else None
        return {
            "format": found.format,
            "ranks": found.ranks,
            "family": family,
            "optimizer_bytes": inside + _bytes_under(beside),
            "model": {name: t for name, t in found.headers.items() if not wrappers.is_trainer_state(name)},
        }

    def as_hf(target: Target, prefix: str | None) -> Tensors:
        model = fsdp_model.find(found.tensors, target, prefix, save.folder)
        return fsdp_model.to_disk(model, model.tensors, target) | {n: found.tensors[n] for n in model.match.beside}

    return Checkpoint(save, "fsdp", lambda: found.tensors, describe, lambda: found.copies, as_hf)


def _megatron(save: runs.Save) -> Checkpoint:
    """It needs no `copies`: reading the tensors compares them."""
    found = cache(lambda: megatron.read(save))

    def as_hf(target: Target, prefix: str | None) -> Tensors:
        origin = target.origin
        return megatron_model.convert(found(), origin.config, "the Hugging Face model", on_disk=origin.headers).tensors

    return Checkpoint(
        save,
        "megatron",
        lambda: megatron_model.tensors(found()),
        lambda: megatron_model.describe(found()),
        read_as_hf=as_hf,
    )


def _hf(save: runs.Save) -> Checkpoint:
    model = hf.Model(save.folder)

    def describe() -> dict[str, Any]:
        return {"format": "hf", "family": model.config.get("model_type")}

    return Checkpoint(save, "hf", lambda: model.require_tensors("there is nothing to read"), describe)


def _adapter(save: runs.Save) -> Checkpoint:
    tensors = safetensors_file.read(save.folder / hf.ADAPTER_WEIGHTS).tensors
    return Checkpoint(save, "hf", lambda: tensors, lambda: {"format": "peft"})


def read(path: Path, iteration: Iteration | None = None) -> Checkpoint:
    is_model = (path / hf.CONFIG).is_file() and not dcp.index_files(path) and bool(hf.weight_files(path))
    save = runs.Save(path) if is_model and iteration is None else runs.choose(path, iteration)
    for kind, model in (("sat", sat_model), ("megatron-llm", megatron_llm_model)):
        if model.recognises(save):
            return _ranks(save, kind, model)
    if megatron.is_megatron(save):
        return _megatron(save)
    sharded = dcp.index_files(save.folder) or verl.world_sizes(save.names) or dcp_safetensors.ranks_in(save.names)
    if not sharded and hf.CONFIG in save.names:
        return _hf(save)
    if not sharded and hf.ADAPTER_WEIGHTS in save.names:
        return _adapter(save)
    if sharded or any(name.endswith((".distcp", ".safetensors")) for name in save.names):
        return _fsdp(save)
    fix = "Name a run's folder, an iteration's folder or a Hugging Face model."
    raise Refusal(save.folder, "it holds no checkpoint in a format that we read", fix)


def _ranks(save: runs.Save, kind: str, model: Any) -> Checkpoint:
    """`model` is a module with the functions `tensors`, `describe` and `copies`."""
    return Checkpoint(
        save,
        kind,
        lambda: model.tensors(save),
        lambda: {"format": kind} | model.describe(save),
        lambda: model.copies(save),
    )
