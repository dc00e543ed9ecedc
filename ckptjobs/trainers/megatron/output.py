"""Megatron as a target: from a model under Hugging Face's names, or from another Megatron checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.core.plan import Plan
from ckptjobs.core.sources import RESTORE
from ckptjobs.formats import pickles
from ckptjobs.models.family import Family
from ckptjobs.trainers import adam
from ckptjobs.trainers.agreement import iteration_in
from ckptjobs.trainers.huggingface.export import Export
from ckptjobs.trainers.megatron import flags, huggingface, names, writer
from ckptjobs.trainers.megatron.checkpoint import Degrees, Format, Target, count_in
from ckptjobs.trainers.megatron.optimizer import writing
from ckptjobs.trainers.megatron.optimizer.reading import SavedOptimizer
from ckptjobs.trainers.megatron.optimizer.writing import Training
from ckptjobs.trainers.megatron.trainer import MegatronCheckpoint
from ckptjobs.trainers.state import Tensors

Layers = Literal["transformer_engine", "local"]

_KEPT = ("iteration", "num_floating_point_operations_so_far")


@dataclass(frozen=True)
class Layout:
    """What the user has asked for. None is the source's, or else the default."""

    folder: Path
    format: Format | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    layers: Layers | None = None
    family: Family | None = None

    def degrees(self, tensors: Iterable[str], old: Degrees | None = None) -> Degrees:
        """TP cuts experts too, unless the source kept them whole or they have biases, which Megatron cannot cut."""
        old, experts = old or Degrees(), [name for name in tensors if names.is_routed(name)]
        were_whole = bool(experts) and old.etp == 1 and old.tp > 1
        tp = self.tp or old.tp
        expert_tp = 1 if were_whole or any(name.endswith(".bias") for name in experts) else tp
        return Degrees(tp, self.pp or old.pp, self.ep or old.ep, expert_tp)

    def advice(self, lead: str, args: Mapping[str, Any]) -> str:
        loading = {"load": self.folder, "no_load_optim": True, "no_load_rng": True}
        return f"{lead}\n{flags.command_line({**args, **loading})}"

    def resuming(self, plan: Plan, training: Training, lead: str, args: Mapping[str, Any]) -> Plan:
        """The plan, with what was carried and how to go on, for the user and for the receipt."""
        resume = flags.command_line({**args, **training.flags, "load": self.folder, "no_load_rng": True})
        account = adam.account(training.optimizer, training.left_behind, " ".join(resume.replace("\\\n", "").split()))
        advice = f"{adam.report(training.optimizer, training.left_behind)}\n{lead}\n{resume}"
        return replace(plan, details={**plan.details, **account}, advice=advice)


def _imported(model: Export, layout: Layout) -> tuple[huggingface.Imported, Target]:
    imported = huggingface.from_hf(model.state.weights, model.config, model.origin.name, layout.family)
    transformer_engine = layout.layers != "local"
    spelling = names.Spelling(transformer_engine, grouped=transformer_engine, prefix=imported.prefix)
    degrees = layout.degrees(imported.tensors)
    if imported.args.get("expert_tensor_parallel_size") == 1:
        degrees = replace(degrees, etp=1)
    return imported, Target(layout.format or "torch_dist", degrees, spelling, family=imported.model.family)


def _model_flags(imported: huggingface.Imported) -> Mapping[str, Any]:
    """There are none for a model that only Bridge builds: the parser would reject them, or build another model."""
    if any("Megatron-Bridge" in what for what in imported.model.beyond_flags()):
        return {}
    if imported.args.get("multi_latent_attention") and not imported.args.get("q_lora_rank"):
        log.warning(
            "from 0.19 on, Megatron's command line puts a norm into linear_q_proj that this model lacks, "
            "and then cannot load it. Train it with Megatron-Bridge or an earlier Megatron"
        )
    last = f"decoder.layers.{names.layer_count(imported.tensors) - 1}."
    routed = [name for name in imported.tensors if names.is_routed(name)]
    sparse = {prefix for prefix in (last, "mtp.") for name in routed if name.startswith(prefix)}
    if imported.args.get("mtp_num_layers") and sparse == {last}:
        log.warning(
            "Megatron's command line gives the multi-token-prediction layer experts that this model lacks, "
            "and then cannot load it. Train it with Megatron-Bridge, or leave out --mtp-num-layers"
        )
    return imported.args


def plan(model: Export, layout: Layout) -> Plan:
    """A `release` checkpoint, which training starts from."""
    origin = model.origin
    imported, target = _imported(model, layout)
    written = writer.write(imported.tensors, huggingface.ALWAYS_SAVED | imported.args, target, Path(origin.name))
    advice = layout.advice("Train it with these flags:", {**_model_flags(imported), **written.layout})
    details = model.details | huggingface.computed(imported.model, model.state.weights, to_megatron=True)
    return Plan(model.source, written.units, writer.FILES, [origin.folder], details, advice)


def plan_with_optimizer(model: Export, layout: Layout, samples: int | None) -> Plan:
    """Another trainer's run, at the iteration of its optimizer's step. `samples` overrules the source's count."""
    origin, optimizer = model.origin, model.state.optimizer
    assert optimizer is not None
    imported, target = _imported(model, layout)
    huggingface.require_only_moves(imported.model, model.source.path)
    optimizer = optimizer.rearranged(lambda tensors: imported.model.to_megatron(tensors, origin.name)[0])
    training = writing.made(optimizer if samples is None else replace(optimizer, samples=samples), target.degrees)
    target = replace(target, iteration=optimizer.step, common=training.common, slots=training.slots)
    dtype = pickles.named("torch", imported.tensors[names.EMBEDDING].dtype.name)
    args = {**huggingface.ALWAYS_SAVED, **imported.args, **training.args, "params_dtype": dtype}
    written = writer.write(imported.tensors, args, target, Path(origin.name))
    made = Plan(model.source, written.units, writer.FILES, [origin.folder], model.details)
    return layout.resuming(made, training, "Resume with these flags:", {**_model_flags(imported), **written.layout})


def _require_whole(tensors: Tensors, args: Mapping[str, Any], folder: Path) -> None:
    """With no config to hold it against, this is all that can show a missing stage."""
    layers = {int(layer[2]) for layer in map(names.LAYER.fullmatch, tensors) if layer and layer[1] == "decoder"}
    count = max(count_in(args, "num_layers", folder) or 1, names.layer_count(tensors))
    ends = [names.EMBEDDING, names.final_norm(tensors)]
    if args.get("untie_embeddings_and_output_weights"):
        ends.append(names.OUTPUT)
    if missing := [name for name in ends if name not in tensors]:
        raise Refusal(folder, f"it lacks {some(missing)}", RESTORE)
    if len(layers) != count:
        raise Refusal(folder, f"it holds {len(layers)} of {count} layers", RESTORE)
    if args.get("untie_embeddings_and_output_weights") is False and names.OUTPUT in tensors:
        raise Refusal(folder, f"its args tie {names.OUTPUT} to the embeddings, but they differ", RESTORE)


def _resharded(checkpoint: MegatronCheckpoint, layout: Layout) -> tuple[Tensors, Target]:
    files, save = checkpoint.files, checkpoint.save
    tensors = files.weights(layout.family)
    _require_whole(tensors, files.args, save.folder)
    spelling = files.spelling()
    transformer_engine = layout.layers != "local"
    if layout.layers and spelling.transformer_engine != transformer_engine:
        spelling = replace(spelling, transformer_engine=transformer_engine, grouped=transformer_engine)
    common = {key: files.common[key] for key in _KEPT if key in files.common}
    return tensors, Target(
        layout.format or ("legacy" if files.format == "legacy" else "torch_dist"),
        layout.degrees(tensors, files.degrees),
        spelling,
        iteration_in(common.get("iteration")) if save.iteration is None else save.iteration,
        common,
        layout.family,
    )


def reshard(checkpoint: MegatronCheckpoint, layout: Layout) -> Plan:
    """The same weights, iteration and `args` at other degrees. It needs no origin, and so no known family."""
    tensors, target = _resharded(checkpoint, layout)
    written = writer.write(tensors, checkpoint.files.args, target, checkpoint.save.folder)
    advice = layout.advice("Load it with the model's flags and these:", written.layout)
    return Plan(checkpoint.save.source, written.units, writer.FILES, advice=advice)


def reshard_with_optimizer(checkpoint: MegatronCheckpoint, layout: Layout) -> Plan:
    """`reshard` to torch_dist, with the optimizer, its schedule and the count of samples."""
    source = SavedOptimizer(checkpoint.files)
    tensors, target = _resharded(checkpoint, replace(layout, format="torch_dist"))
    training = writing.kept(source, source.read(tensors, layout.family), target.degrees)
    target = replace(target, common={**target.common, **training.common}, slots=training.slots)
    if target.iteration == "release":  # from which Megatron loads no optimizer
        target = replace(target, iteration=training.optimizer.step)
    written = writer.write(tensors, {**source.args, **training.args}, target, checkpoint.save.folder)
    made = Plan(checkpoint.save.source, written.units, writer.FILES)
    return layout.resuming(
        made, training, "Resume with the run's own flags, and these in place of theirs:", written.layout
    )
