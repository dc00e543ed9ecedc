"""Laying out the legacy format: a file for each rank."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, filterfalse
from math import lcm
from typing import Any

from ckptjobs.engine.plan import File, Unit, together
from ckptjobs.formats import torch_file
from ckptjobs.tensors.lazy import Lazy, join
from ckptjobs.trainers.megatron import legacy, names
from ckptjobs.trainers.megatron.checkpoint import Degrees, Target
from ckptjobs.trainers.megatron.cuts import Cuts
from ckptjobs.trainers.megatron.names import EMBEDDING, EXPERTS, EXTRA_STATE, LAYER, OUTPUT
from ckptjobs.trainers.tensor_parallel import WHOLE, Cut


def units(
    tensors: Mapping[str, Lazy], common: Mapping[str, Any], target: Target, cuts: Cuts, stages: list[range], folder: str
) -> list[Unit]:
    degrees = target.degrees
    result = []
    for stage, layers in enumerate(stages):
        held = dict(_of_stage(tensors, layers, first=stage == 0, last=stage == degrees.pp - 1))
        model = _rank_models(held, target, cuts)
        models = {
            f"{folder}{legacy.rank_folder(degrees, stage, rank)}/{legacy.RANK_FILE}": {
                key: ranks[rank % len(ranks)] for key, ranks in model.items()
            }
            for rank in range(lcm(degrees.tp, degrees.ep * degrees.etp))
        }
        files = _files(models, common)
        for first in range(0, len(files), degrees.tp):
            result += together(files[first : first + degrees.tp])
    return result


def _files(models: Mapping[str, Mapping[str, Lazy | None]], common: Mapping[str, Any]) -> list[File]:
    """A stage's ranks have the same names and shapes, so one layout serves all."""
    first = next(iter(models.values()))
    tensors = list(filter(None, first.values()))
    if len(set(tensors)) < len(tensors):  # two names share a storage there, which they need not on other ranks
        return [torch_file.file(path, {**common, "model": model}) for path, model in models.items()]
    layout = torch_file.parts({**common, "model": first})
    files = []
    for path, model in models.items():
        own = {id(tensor): model[name] for name, tensor in first.items()}
        parts = [own.get(id(part)) or part for part in layout]
        files.append(File(path, parts, partial(torch_file.tensor_names, {"model": model})))
        assert model.keys() == first.keys() and files[-1].size == files[0].size
    return files


def _of_stage(tensors: Mapping[str, Lazy], layers: range, first: bool, last: bool) -> Iterator[tuple[str, Lazy]]:
    for name, tensor in tensors.items():
        layer = LAYER.fullmatch(name)
        if layer and layer[1] == "decoder":
            if int(layer[2]) in layers:
                yield f"decoder.layers.{int(layer[2]) - layers.start}.{layer[3]}", tensor
            continue
        beside = names.BESIDE_LAYER.fullmatch(name)
        if beside:
            on_this_stage = int(beside[1]) in layers
        elif name.startswith(names.INPUTS) or not names.in_language_model(name):
            on_this_stage = first
        else:
            on_this_stage = last
        if on_this_stage:
            yield name, tensor
    if last and not first:
        if OUTPUT not in tensors:
            yield OUTPUT, tensors[EMBEDDING]
        if names.layer_count(tensors, "mtp"):
            yield EMBEDDING, tensors[EMBEDDING]


def shards(
    tensors: Mapping[str, Lazy], degrees: Degrees, cuts: Cuts, transformer_engine: bool
) -> dict[str, list[Lazy]]:
    """What each tensor-parallel rank holds of each tensor."""
    held = {}
    for name, tensor in tensors.items():
        cut = cuts.of(name, tensors, transformer_engine) or WHOLE
        held[name] = cut.split(tensor, degrees.of(name))
    for fused, parts in dict(filter(None, map(cuts.fused, tensors))).items():
        by_rank = zip(*map(held.pop, parts), strict=True)
        held[fused] = [join(rank) for rank in by_rank]
    return held


def _local_experts(stacked: Lazy, cut: Cut, degrees: Degrees) -> list[list[Lazy]]:
    """For each of a rank's experts, what each rank holds. Unstacking first leaves the fewest steps to a file."""
    of_one = cut._replace(axis=cut.axis and cut.axis - 1)
    experts = [of_one.split(expert, degrees.etp) for expert in stacked.unstack()]
    local = len(experts) // degrees.ep
    return [list(chain.from_iterable(experts[number::local])) for number in range(local)]


def _rank_models(tensors: Mapping[str, Lazy], target: Target, cuts: Cuts) -> dict[str, Sequence[Lazy | None]]:
    """The keys of a stage's files, each with its value on the first ranks, which the others repeat."""
    spelling = target.spelling
    held = shards(tensors, target.degrees, cuts, spelling.transformer_engine)
    model: dict[str, Sequence[Lazy | None]] = {}
    for name, ranks in held.items():
        if not names.is_routed(name):
            moves_in = spelling.transformer_engine and not cuts.is_separate(name)
            model[names.transformer_engine_name(name, held) if moves_in else name] = ranks
            continue
        cut = cuts.of(name, tensors, spelling.transformer_engine) or WHOLE
        for expert, own in enumerate(_local_experts(tensors[name], cut, target.degrees)):
            key = f"{name}{expert}" if spelling.grouped else name.replace(EXPERTS, f"{EXPERTS}local_experts.{expert}.")
            model[key] = own
    for module in names.stateful_modules(filterfalse(cuts.in_tower, model), spelling.transformer_engine):
        model[f"{module}.{EXTRA_STATE}"] = [None]
    return {spelling.in_rank_file(name): value for name, value in model.items()}
