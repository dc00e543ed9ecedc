"""Laying out whole tensors as a Megatron checkpoint of either format, at any degrees."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.engine.plan import File, Unit, alone
from ckptjobs.formats import dcp_writer, pickles
from ckptjobs.storage.location import Location
from ckptjobs.targets.megatron import dist_writer
from ckptjobs.tensors.lazy import Lazy, join, zeros
from ckptjobs.trainers.megatron import legacy, legacy_writer, names, window_stacks
from ckptjobs.trainers.megatron.checkpoint import DEGREE_ARGS, Target, count_in
from ckptjobs.trainers.megatron.cuts import Cuts
from ckptjobs.trainers.megatron.names import EMBEDDING, OUTPUT
from ckptjobs.trainers.save import TRACKER, megatron_folder, order

FILES = (
    TRACKER,
    rf"(?P<iteration>iter_[0-9]+|release)/({dcp_writer.FILES}|metadata\.json|common\.pt)",
    rf"(?P<iteration>iter_[0-9]+|release)/{legacy.RANK_FOLDER.pattern}/(?P<weights>model_optim_rng|distrib_optim)\.pt",
)
"""`Plan.replaces` for such an output."""

_PIPELINE_ARGS: Mapping[str, object] = {
    "virtual_pipeline_model_parallel_size": None,
    "num_layers_per_virtual_pipeline_stage": None,
    "num_virtual_stages_per_pipeline_rank": None,
    "pipeline_model_parallel_layout": None,
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
}


@dataclass(frozen=True)
class Written:
    units: list[Unit]
    layout: dict[str, Any]
    """The arguments that Megatron needs, besides the model's, to load this."""


def write(tensors: Mapping[str, Lazy], args: Mapping[str, Any], target: Target, where: Location) -> Written:
    """`tensors` have canonical names. `args` are the model's, and are saved if they have all that Megatron checks."""
    degrees = target.degrees
    if degrees.tp * degrees.pp * degrees.ep > limits.RANKS:
        fix = "Lower --target-tp, --target-pp or --target-ep."
        raise Refusal(where, f"{degrees} is past the limit of {limits.RANKS} ranks", fix)
    multiple = (count_in(args, "make_vocab_size_divisible_by", where) or 128) * degrees.tp
    padded = _padded(tensors, multiple, where)
    cuts = Cuts(padded, target.family)
    _require_divisible(padded, args, target, where)
    _require_cuts(padded, cuts, target, where)
    stages = _stages(names.layer_count(padded), degrees.pp)
    layout: dict[str, Any] = {DEGREE_ARGS[name]: degree for name, degree in asdict(degrees).items()}
    layout |= {"padded_vocab_size": padded[EMBEDDING].shape[0], "ckpt_format": target.format.replace("legacy", "torch")}
    if len(stages[-1]) != len(stages[0]):
        layout["decoder_last_pipeline_num_layers"] = len(stages[-1])
    if target.format == "legacy":
        layout["transformer_impl"] = "transformer_engine" if target.spelling.transformer_engine else "local"
        layout["moe_grouped_gemm"] = target.spelling.grouped and any(names.is_routed(name) for name in padded)

    keys = None if target.format == "legacy" else _keys(padded, args, target, cuts, where)
    if keys and names.DECODER not in keys.stacked and _is_all_experts(padded, args):
        layout["moe_layer_freq"] = [1] * args["num_layers"]  # only a list has Megatron look for numbered keys

    common = {"checkpoint_version": 3.0, "iteration": max(order(target.iteration), 0), **target.common}
    if args.keys() >= {"num_layers", "hidden_size", "num_attention_heads"}:
        saved = {**args, **_PIPELINE_ARGS, **layout, "no_save_optim": not target.slots, "no_save_rng": True}
        saved |= {"transformer_pipeline_model_parallel_size": degrees.pp, "use_dist_ckpt": target.format != "legacy"}
        common["args"] = pickles.instance("argparse", "Namespace", saved)
    folder = megatron_folder(target.iteration) + "/"
    if keys is None:
        units = legacy_writer.units(padded, common, target, cuts, stages, folder)
    else:
        slots = {kind: _padded(slot, multiple, where) for kind, slot in target.slots.items()}
        units = alone(dist_writer.files(padded, slots, common, keys, folder))
    return Written([*units, (File(TRACKER, [str(target.iteration).encode()]),)], layout)


def _is_all_experts(tensors: Mapping[str, Lazy], args: Mapping[str, Any]) -> bool:
    """A hybrid model has numbered keys in any case. Some count attention and experts as two layers."""
    has_pattern = args.get("hybrid_override_pattern") or args.get("hybrid_layer_pattern")
    is_hybrid = has_pattern or names.layer_count(tensors) != args.get("num_layers")
    return bool(args.get("num_experts")) and args.get("moe_layer_freq") == 1 and not is_hybrid


def _keys(
    tensors: Mapping[str, Lazy], args: Mapping[str, Any], target: Target, cuts: Cuts, where: Location
) -> dist_writer.Keys:
    periods = (args.get(name) for name in ("moe_layer_freq", "linear_attention_freq"))
    unlike = args.get("hetereogenous_dist_checkpoint") or any(period not in (None, 0, 1) for period in periods)
    hybrid = names.final_norm(tensors).startswith(names.HYBRID_FINAL_NORM)
    windows = window_stacks.window_layers(args, where) if cuts.family.stacked_by_window else []
    if windows and len(windows) != names.layer_count(tensors):
        raise Refusal(where, f"its args name the windows of {len(windows)} layers", "Convert it with its origin.")
    return dist_writer.Keys.of(tensors, target, cuts, bool(target.spelling.numbered or unlike or hybrid), windows)


def _padded(tensors: Mapping[str, Lazy], multiple: int, where: Location) -> dict[str, Lazy]:
    result = dict(tensors)
    for name in tensors.keys() & {EMBEDDING, OUTPUT}:
        tensor = tensors[name]
        if tensor.ndim != 2 or tensor.shape != tensors.get(EMBEDDING, tensor).shape or multiple > 1 << 24:
            cause = f"{name} is {tensor}, which is no vocabulary that can be padded to a multiple of {multiple} rows"
            raise Refusal(where, cause, "Only language models convert.")
        if extra := -tensor.shape[0] % multiple:
            result[name] = join([tensor, zeros(tensor.dtype, (extra, tensor.shape[1]))])
    return result


def _require_divisible(tensors: Mapping[str, Lazy], args: Mapping[str, Any], target: Target, where: Location) -> None:
    tp, pp, ep = target.degrees.tp, target.degrees.pp, target.degrees.ep

    def refuse(cause: str, flag: str) -> Refusal:
        return Refusal(where, cause, f"Choose another --target-{flag}.")

    heads = count_in(args, "num_attention_heads", where)
    if heads and heads % tp:
        raise refuse(f"its {heads} attention heads do not divide by TP {tp}", "tp")
    groups = count_in(args, "num_query_groups", where) if args.get("group_query_attention") else None
    if groups and groups % tp and tp % groups:
        raise refuse(f"its {groups} key-value heads neither divide by TP {tp} nor divide it", "tp")
    layers = names.layer_count(tensors)
    if pp > layers:
        raise refuse(f"its {layers} layers cannot fill PP {pp}", "pp")
    experts = {tensor.shape[0] if tensor.ndim else 1 for name, tensor in tensors.items() if names.is_routed(name)}
    if max(experts, default=0) * layers > limits.TENSORS:
        raise Refusal(where, f"its experts number more than {limits.TENSORS}", "Use an undamaged checkpoint.")
    if ep > 1 and not experts:
        raise refuse(f"it has no experts to spread over EP {ep}", "ep")
    if any(count % ep for count in experts):
        raise refuse(f"its {some(experts)} experts do not divide by EP {ep}", "ep")


def _require_cuts(tensors: Mapping[str, Lazy], cuts: Cuts, target: Target, where: Location) -> None:
    known = {name: cuts.of(name, tensors, target.spelling.transformer_engine) for name in tensors}
    if unknown := [name for name, cut in known.items() if cut is None]:
        cause = f"we do not know how Megatron cuts these tensors: {some(unknown)}"
        raise Refusal(where, cause, "Let Megatron itself load and save this model.")
    uneven = (name for name, cut in known.items() if cut and not cut.divides(tensors[name], target.degrees.of(name)))
    if listed := some(f"{name} ({tensors[name]})" for name in uneven):
        cause = f"these tensors do not divide by TP {target.degrees.tp}: {listed}"
        raise Refusal(where, cause, "Choose another --target-tp.")


def _stages(layers: int, pp: int) -> list[range]:
    """Megatron gives all stages but the last as many layers each."""
    each = -(-layers // pp)
    if each * (pp - 1) >= layers:
        each -= 1
    return [range(*ends) for ends in pairwise([*range(0, each * pp, each), layers])]
