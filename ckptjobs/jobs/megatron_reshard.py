"""Rewrite a Megatron checkpoint's weights at other parallel degrees, or in its other format."""

from collections.abc import Mapping
from dataclasses import replace

from ckptjobs.core.errors import Refusal, in_units, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.options import Folder, IterationOption
from ckptjobs.core.plan import Plan
from ckptjobs.core.sources import RESTORE
from ckptjobs.jobs.options import MegatronOutputOptions
from ckptjobs.trainers import megatron, runs
from ckptjobs.trainers.megatron import names, writer
from ckptjobs.trainers.megatron.checkpoint import Format, MegatronCheckpoint, Target, count_in

_KEPT = ("iteration", "num_floating_point_operations_so_far")


class Options(MegatronOutputOptions):
    input_dir: Folder
    """The checkpoint: a run's folder, where the tracker decides, or one iteration's."""
    iteration: IterationOption | None = None
    """Which iteration of a run to convert. The default is the tracker's."""
    format: Format | None = None
    """torch_dist or legacy. The default is legacy for a legacy source, and else torch_dist."""
    drop_optimizer: bool = False
    """Go on although the checkpoint has optimizer state, which the output will lack."""


def _require_whole(tensors: Mapping[str, Lazy], checkpoint: MegatronCheckpoint) -> None:
    """With no config to hold it against, this is all that can show a missing stage."""
    folder, args = checkpoint.folder, checkpoint.args
    layers = {int(layer[2]) for layer in map(names.LAYER.fullmatch, tensors) if layer and layer[1] == "decoder"}
    count = max(count_in(args, "num_layers", folder) or 1, names.layer_count(tensors))
    ends = [names.EMBEDDING, "decoder.final_layernorm.weight"]
    ends += [names.OUTPUT] if args.get("untie_embeddings_and_output_weights") else []
    if missing := [name for name in ends if name not in tensors]:
        raise Refusal(folder, f"it lacks {some(missing)}", RESTORE)
    if len(layers) != count:
        raise Refusal(folder, f"it holds {len(layers)} of {count} layers", RESTORE)
    if args.get("untie_embeddings_and_output_weights") is False and names.OUTPUT in tensors:
        raise Refusal(folder, f"its args tie {names.OUTPUT} to the embeddings, but they differ", RESTORE)


def plan(options: Options) -> Plan:
    save = runs.choose(options.input_dir, options.iteration, tracker=runs.TRACKER)
    source = save.source()
    checkpoint = megatron.read(save)
    if not options.drop_optimizer and (size := checkpoint.optimizer_bytes()):
        cause = f"it holds {in_units(size)} of optimizer state, and only weights can be resharded"
        raise Refusal(
            save.folder, cause, "Pass --drop-optimizer to leave it out. Training then starts its optimizer anew."
        )
    tensors = checkpoint.weights()
    _require_whole(tensors, checkpoint)

    degrees = options.degrees(tensors, checkpoint.degrees)
    spelling = checkpoint.spelling()
    if options.transformer_impl and spelling.transformer_engine != (engine := options.transformer_impl != "local"):
        spelling = replace(spelling, transformer_engine=engine, grouped=engine)
    common = {key: checkpoint.common[key] for key in _KEPT if key in checkpoint.common}
    counted = common.get("iteration")
    iteration = counted if save.iteration is None and type(counted) is int and 0 < counted < 1e18 else save.iteration
    kind = options.format or ("legacy" if checkpoint.format == "legacy" else "torch_dist")
    target = Target(kind, degrees, spelling, "release" if iteration is None else iteration, common)
    written = writer.write(tensors, checkpoint.args, target, save.folder)
    advice = options.advice("Load it with the model's flags and these:", written.layout)
    return Plan(source, written.units, writer.FILES, advice=advice)
