"""Plans for a Megatron checkpoint: from a model under Hugging Face's names, or from another Megatron checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptjobs.core.errors import Refusal, some
from ckptjobs.engine.plan import Plan
from ckptjobs.formats import pickles
from ckptjobs.models.training import adam, muon
from ckptjobs.models.training.state import Tensors
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.storage.location import Location, located
from ckptjobs.storage.sources import RESTORE
from ckptjobs.targets.megatron import model_flags, writer
from ckptjobs.targets.megatron import optimizer as writing
from ckptjobs.targets.megatron.optimizer import Training
from ckptjobs.trainers.agreement import iteration_in
from ckptjobs.trainers.megatron import flags, huggingface, interleaving, names, without_origin
from ckptjobs.trainers.megatron.checkpoint import Degrees, Format, Target, count_in
from ckptjobs.trainers.megatron.optimizer.reading import SavedOptimizer
from ckptjobs.trainers.megatron.trainer import MegatronCheckpoint

_KEPT = ("iteration", "num_floating_point_operations_so_far")


class Layout:
    """What the user has asked for. None is the source's, or else the default."""

    def __init__(self, conversion: Conversion) -> None:
        self.asked, self.family = conversion, conversion.own_family()

    def degrees(self, tensors: Iterable[str], old: Degrees | None = None) -> Degrees:
        """TP cuts experts too, unless the source kept them whole or they have biases, which Megatron cannot cut."""
        old, experts = old or Degrees(), [name for name in tensors if names.is_routed(name)]
        were_whole = bool(experts) and old.etp == 1 and old.tp > 1
        tp = self.asked.target_tp or old.tp
        expert_tp = 1 if were_whole or any(name.endswith(".bias") for name in experts) else tp
        return Degrees(tp, self.asked.target_pp or old.pp, self.asked.target_ep or old.ep, expert_tp)

    def advice(self, lead: str, args: Mapping[str, Any]) -> str:
        loading = {"load": self.asked.output_dir, "no_load_optim": True, "no_load_rng": True}
        return f"{lead}\n{flags.command_line({**args, **loading})}"

    def resuming(self, plan: Plan, training: Training, lead: str, args: Mapping[str, Any]) -> Plan:
        """The plan, with what was carried and how to go on, for the user and for the receipt."""
        adam.require_no_changes(training.changes, plan.source.path, self.asked.allow_hyperparameter_changes)
        left_behind = [*training.left_behind, *training.changes]
        resume = flags.command_line({**args, **training.flags, "load": self.asked.output_dir, "no_load_rng": True})
        account = adam.account(training.optimizer, left_behind, " ".join(resume.replace("\\\n", "").split()))
        advice = f"{adam.report(training.optimizer, left_behind)}\n{lead}\n{resume}"
        return replace(plan, details={**plan.details, **account}, advice=advice)


def _imported(model: TrainedModel, layout: Layout) -> tuple[huggingface.Imported, Target]:
    imported = huggingface.from_hf(model.state.weights, model.config, model.origin.name, layout.family)
    transformer_engine = layout.asked.transformer_impl != "local"
    spelling = names.Spelling(transformer_engine, grouped=transformer_engine, prefix=imported.prefix)
    degrees = layout.degrees(imported.tensors)
    if imported.args.get("expert_tensor_parallel_size") == 1:
        degrees = replace(degrees, etp=1)
    return imported, Target(layout.asked.format or "torch_dist", degrees, spelling, family=imported.model.family)


def _saved_args(imported: huggingface.Imported) -> dict[str, Any]:
    keys = imported.model.saved_keys()
    return {**huggingface.ALWAYS_SAVED, **imported.args, **({without_origin.SAVED_KEYS: keys} if keys else {})}


def plan(model: TrainedModel, layout: Layout) -> Plan:
    """A `release` checkpoint, which training starts from."""
    origin = model.origin
    imported, target = _imported(model, layout)
    written = writer.write(imported.tensors, _saved_args(imported), target, located(origin.name))
    built = model_flags.of(imported, layout.asked.allow_incomplete_flags)
    advice = layout.advice(f"Train it with {built.trainer}:", {**built.args, **written.layout})
    computed = huggingface.computed(imported.model, model.state.weights, to_megatron=True)
    details = {**model.details, **built.details, **computed}
    return Plan(model.source, written.units, writer.FILES, [origin.folder], details, advice)


def plan_with_optimizer(model: TrainedModel, layout: Layout) -> Plan:
    """Another trainer's run, at the iteration of its optimizer's step."""
    origin, optimizer, samples = model.origin, model.state.optimizer, layout.asked.consumed_samples
    assert optimizer is not None
    imported, target = _imported(model, layout)
    huggingface.require_only_moves(imported.model, model.source.path)
    optimizer = optimizer.rearranged(lambda tensors: imported.model.to_megatron(tensors, origin.name)[0])
    muon.require_same_matrices(optimizer, optimizer.membership, model.source.path)
    muon.require_none(optimizer, "Megatron", model.source.path)
    training = writing.made(optimizer if samples is None else replace(optimizer, samples=samples), target.degrees)
    target = replace(target, iteration=optimizer.step, common=training.common, slots=training.slots)
    dtype = pickles.named("torch", imported.tensors[names.EMBEDDING].dtype.name)
    args = {**_saved_args(imported), **training.args, "params_dtype": dtype}
    written = writer.write(imported.tensors, args, target, located(origin.name))
    built = model_flags.of(imported, layout.asked.allow_incomplete_flags)
    made = Plan(model.source, written.units, writer.FILES, [origin.folder], {**model.details, **built.details})
    lead = f"The flags hold the rate where it was. Put those of your schedule after them.\nResume with {built.trainer}:"
    return layout.resuming(made, training, lead, {**built.args, **written.layout})


def _require_whole(tensors: Tensors, args: Mapping[str, Any], folder: Location) -> None:
    """With no config to compare it with, this is all that can show a missing stage."""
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


def _resharded(checkpoint: MegatronCheckpoint, layout: Layout, format: Format | None) -> tuple[Tensors, Target]:
    files, save = checkpoint.files, checkpoint.save
    tensors = files.weights_as_saved(lambda name: False, layout.family, files.args)
    _require_whole(tensors, files.args, save.folder)
    spelling = files.spelling()
    transformer_engine = layout.asked.transformer_impl != "local"
    if layout.asked.transformer_impl and spelling.transformer_engine != transformer_engine:
        spelling = replace(spelling, transformer_engine=transformer_engine, grouped=transformer_engine)
    common = {key: files.common[key] for key in _KEPT if key in files.common}
    if interleaving.is_in_args(files) and "checkpoint_version" in files.common:  # it tells the order of the rows
        common["checkpoint_version"] = files.common["checkpoint_version"]
    return tensors, Target(
        format or ("legacy" if files.format == "legacy" else "torch_dist"),
        layout.degrees(tensors, files.degrees),
        spelling,
        iteration_in(common.get("iteration")) if save.iteration is None else save.iteration,
        common,
        layout.family,
    )


def reshard(checkpoint: MegatronCheckpoint, layout: Layout) -> Plan:
    """The same weights, iteration and `args` at other degrees. It needs no origin, and so no known family."""
    tensors, target = _resharded(checkpoint, layout, layout.asked.format)
    tensors = interleaving.for_degrees(tensors, checkpoint.files, layout.asked.glu_rows, target.degrees)
    written = writer.write(tensors, checkpoint.files.args, target, checkpoint.save.folder)
    advice = layout.advice("Load it with the model's flags and these:", written.layout)
    return Plan(checkpoint.save.source, written.units, writer.FILES, advice=advice)


def reshard_with_optimizer(checkpoint: MegatronCheckpoint, layout: Layout) -> Plan:
    """`reshard` to torch_dist, with the optimizer, its schedule and the count of samples."""
    source = SavedOptimizer(checkpoint.files)
    tensors, target = _resharded(checkpoint, layout, "torch_dist")
    reordered = partial(
        interleaving.for_degrees, files=source.files, stated=layout.asked.glu_rows, degrees=target.degrees
    )
    training = writing.kept(source, source.read(tensors, layout.family).rearranged(reordered), target.degrees)
    target = replace(target, common={**target.common, **training.common}, slots=training.slots)
    if target.iteration == "release":  # from which Megatron loads no optimizer
        target = replace(target, iteration=training.optimizer.step)
    written = writer.write(reordered(tensors), {**source.args, **training.args}, target, checkpoint.save.folder)
    made = Plan(checkpoint.save.source, written.units, writer.FILES)
    return layout.resuming(
        made, training, "Resume with the run's own flags, and these in place of theirs:", written.layout
    )
