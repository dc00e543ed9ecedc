"""Megatron-Bridge's LoRA as peft's: each pair of factors under the names of the weights that its layer becomes.

A fused layer has one A for all its parts, and B's rows are ordered as the layer's. So the family's own rule cuts B.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.hf.origin import RIGHT_ORIGIN, Origin
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models.families import START_A_FAMILY, family_of
from ckptjobs.models.family import EXPERT
from ckptjobs.models.model import Model
from ckptjobs.models.moves import Move
from ckptjobs.models.training.state import State, Tensors
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.tensors.lazy import Lazy, join, stack
from ckptjobs.trainers.megatron import huggingface, interleaving, names, run_config
from ckptjobs.trainers.megatron.checkpoint import MegatronFiles, Skip
from ckptjobs.trainers.trainer import Selection

_ADAPTER = ".adapter."
_FACTOR = re.compile(r"(.+)\.adapter\.linear_(in|out)\.weight")
_PLAIN_CLASSES = ("LoRA", "VLMLoRA")
_SIGNS = {"weight_magnitude": "DoRA", "adapter.adapter_": "CanonicalLoRA", ".adapters.": "MultiLoRA"}
"""A part of a tensor's name -> the form that has it."""
_BY_BRIDGE = "Merge it with Megatron-Bridge's export_hf_weights."


class Pair(NamedTuple):
    a: Lazy
    b: Lazy


@dataclass
class _PeftNames:
    tensors: dict[str, Lazy] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    """peft's `target_parameters`: the weights that belong to no linear layer."""

    def add(self, module: str, pair: Pair) -> None:
        self.tensors |= {f"{module}.lora_A.weight": pair.a, f"{module}.lora_B.weight": pair.b}

    def add_parameter(self, name: str, pair: Pair) -> None:
        """peft wraps a module once for each parameter, so the one before moves inside."""
        module = name.rpartition(".")[0]
        for side in (f"lora_{side}.weight" for side in "AB"):
            if f"{module}.{side}" in self.tensors:
                self.tensors[f"{module}.base_layer.{side}"] = self.tensors[f"{module}.{side}"]
        self.add(module, pair)
        self.parameters.append(name)


def is_among(saved: Iterable[str]) -> bool:
    return any(_FACTOR.match(name) or any(sign in name for sign in _SIGNS) for name in saved)


def find(files: MegatronFiles, origin: Origin, selection: Selection, skip: Skip) -> Found:
    """The factors, and whatever else the save holds, such as a router's bias."""
    where, peft = files.folder, run_config.section_beside(files.folder, "peft")
    _require_plain_lora(files, peft)
    family, config = family_of(origin.config, origin.name, selection.family)
    saved = files.weights_as_saved(skip, family, files.args)
    base = {name: tensor for name, tensor in saved.items() if not _FACTOR.fullmatch(name)}
    pairs = _pairs(saved, where)
    model = Model(
        family,
        config,
        megatron_names=names.patterns([*base, *pairs, *_implied_names(files.args)]),
        argument_names=files.args,
        on_disk=origin.headers,
        vocab_size=origin.vocab_size,
    )
    differences = huggingface.compare_args(files, model.args, model, selection.megatron_flags)
    rank = peft.get("dim") if type(peft.get("dim")) is int else None
    factors = _as_pefts(pairs, model, rank, where)
    others = huggingface.to_hf(model, base, str(where), origin.headers) if base else {}
    settings = {"lora_alpha": peft.get("alpha"), "lora_dropout": peft.get("dropout")}
    settings |= {"task_type": "CAUSAL_LM", "target_parameters": factors.parameters or None}
    return Found(
        State(others | factors.tensors),
        on_disk=False,
        differences=differences,
        adapter_settings={key: value for key, value in settings.items() if value is not None},
    )


def _require_plain_lora(files: MegatronFiles, peft: Mapping[str, Any]) -> None:
    saved, stated = files.saved_names(), run_config.name_of(peft)
    form = next((form for sign, form in _SIGNS.items() if any(sign in name for name in saved)), None)
    if stated and stated not in _PLAIN_CLASSES:
        form = stated
    if peft.get("experts_shared_outer_loras"):
        form = "LoRA with experts_shared_outer_loras"
    if interleaving.is_in_args(files) and any("experts." in name and _ADAPTER in name for name in saved):
        form = "LoRA on experts with interleaved gate and up rows"
    if files.format != "torch_dist":
        form = f"LoRA in the {files.format} format"
    if form:
        raise Refusal(files.folder, f"it holds Megatron-Bridge's {form:.80}, which we do not read", _BY_BRIDGE)


def _implied_names(args: Mapping[str, Any]) -> list[str]:
    """A family chooses among its layouts by some of the base's names, which the save lacks."""
    implied = [f"{names.HYBRID_FINAL_NORM}weight"] if args.get("hybrid_override_pattern") else []
    implied += [f"{names.HYBRID_FINAL_NORM}weight"] if args.get("hybrid_layer_pattern") else []
    return implied + ([f"{names.DECODER}0.mlp.router.weight"] if args.get("num_experts") else [])


def _pairs(saved: Tensors, where: Location) -> dict[str, Pair]:
    """By the canonical name of the weight that they adapt."""
    factors = [factor for factor in map(_FACTOR.fullmatch, saved) if factor]
    a, b = (
        names.canonical(((f"{factor[1]}.weight", saved[factor[0]]) for factor in factors if factor[2] == side), where)
        for side in ("in", "out")
    )
    if lone := sorted(a.keys() ^ b.keys(), key=natural):
        raise Refusal(where, f"it holds only one of the two LoRA factors of {some(lone)}", RESTORE)
    return {name: Pair(a[name], b[name]) for name in a}


def _as_pefts(pairs: Mapping[str, Pair], model: Model, rank: int | None, where: Location) -> _PeftNames:
    made, left = _PeftNames(), dict(pairs)
    for move in model.moves:
        name = next(iter(move.megatron.tensors))
        if name in left and _only_cuts_rows(move):
            _add(made, move, _at_rank(_fitted(left.pop(name), move, name, where), rank))
    for ours, theirs in sorted(model.towers.items(), reverse=True):
        for name in _under(ours, left):
            made.add(theirs + name.removeprefix(ours).removesuffix(".weight"), left.pop(name))
    if left:
        modules = some(name.removesuffix(".weight") for name in sorted(left, key=natural))
        cause = f"we know no weight of a {model.family.name} model for its LoRA factors of {modules}"
        raise Refusal(where, cause, f"{RIGHT_ORIGIN} {_BY_BRIDGE} {START_A_FAMILY}")
    return made


def _under(prefix: str, weights: Collection[str]) -> list[str]:
    return [name for name in weights if name.startswith(prefix)]


def _only_cuts_rows(move: Move) -> bool:
    form = move.hf
    if len(move.shape) < 2 or len(move.megatron.tensors) > 1 or not form.tensors:
        return False
    if move.minus_one or form.unsqueezed or form.shards or form.unused:
        return False
    return move.axis == len(move.shape) - 2 or len(move.sizes) == 1


def _fitted(pair: Pair, move: Move, name: str, where: Location) -> Pair:
    """With a pair for each expert. Older releases save a shared one once."""
    *experts, rows, columns = move.shape
    if experts and pair.a.ndim == pair.b.ndim == 2:
        pair = Pair(stack([pair.a] * experts[0]), stack([pair.b] * experts[0]))
    rank = pair.b.shape[-1] if pair.b.ndim else 0
    if not rank or (pair.a.shape, pair.b.shape) != ((*experts, rank, columns), (*experts, rows, rank)):
        cause = f"the LoRA factors {pair.a} and {pair.b} do not fit {name}, which is {list(move.shape)} in the origin"
        raise Refusal(where, cause, RIGHT_ORIGIN)
    return pair


def _at_rank(pair: Pair, rank: int | None) -> Pair:
    """`normalize_moe_lora` gives experts a lower rank, and so a higher scale, while servers have one scale for all.

    Factors that are repeated k times have k times the product, which makes up for the lower scale exactly.
    """
    own = pair.b.shape[-1]
    if rank is None or rank <= own or rank % own or rank > pair.b.shape[-2]:
        return pair
    return Pair(join([pair.a] * (rank // own), -2), join([pair.b] * (rank // own), -1))


def _add(made: _PeftNames, move: Move, pair: Pair) -> None:
    [name] = move.megatron.tensors
    sizes = move.sizes if len(move.sizes) > 1 else dict.fromkeys(move.sizes, pair.b.shape[-2])
    rows = replace(move, hf=replace(move.hf, transposed=False), shape=pair.b.shape, axis=pair.b.ndim - 2, sizes=sizes)
    parts = rows.to_hf({name: pair.b})
    if move.hf.by_expert:
        for pattern in move.hf.tensors:
            for expert, a in enumerate(pair.a.unstack()):
                weight = pattern.replace(EXPERT, str(expert))
                made.add(weight.removesuffix(".weight"), Pair(a, parts[weight]))
        return
    for weight, b in parts.items():
        if b.ndim == 3:
            made.add_parameter(weight, _of_stack(Pair(pair.a, b)))
        elif ".router." in name:
            made.add_parameter(weight, Pair(pair.a, b))
        else:
            made.add(weight.removesuffix(".weight"), Pair(pair.a, b))


def _of_stack(pair: Pair) -> Pair:
    """In peft, A has each expert's rows together, while B's columns take the experts in turn."""
    experts, rows, rank = pair.b.shape
    return Pair(join(pair.a.unstack()), pair.b.permute(1, 2, 0).reshape(rows, rank * experts))
