"""Laying out the legacy format: a file for each rank."""

from collections.abc import Iterator, Mapping
from math import lcm
from typing import Any

from ckptjobs.core.lazy import Lazy
from ckptjobs.core.plan import Unit, together
from ckptjobs.formats import torch_file
from ckptjobs.trainers.megatron import cuts, legacy, names
from ckptjobs.trainers.megatron.checkpoint import Target
from ckptjobs.trainers.megatron.names import EMBEDDING, EXPERTS, EXTRA_STATE, LAYER, OUTPUT


def units(
    tensors: Mapping[str, Lazy], common: Mapping[str, Any], target: Target, stages: list[range], folder: str
) -> list[Unit]:
    degrees, spelling = target.degrees, target.spelling
    result = []
    for stage, layers in enumerate(stages):
        held = dict(_of_stage(tensors, layers, stage == 0, stage == degrees.pp - 1))
        cut = {name: cuts.cut_of(name, held, spelling.engine) or cuts.WHOLE for name in held}
        parts = {name: cut[name].split(tensor, degrees.of(name)) for name, tensor in held.items()}
        files = []
        for rank in range(lcm(degrees.tp, degrees.ep * degrees.etp)):
            mine = {name: ranks[rank % len(ranks)] for name, ranks in parts.items()}
            model = _rank_model(mine, rank // degrees.etp % degrees.ep, target)
            path = f"{folder}{legacy.rank_folder(degrees, stage, rank)}/{legacy.RANK_FILE}"
            files.append(torch_file.file(path, {**common, "model": model}))
        for first in range(0, len(files), degrees.tp):
            result += together(files[first : first + degrees.tp])
    return result


def _of_stage(tensors: Mapping[str, Lazy], layers: range, first: bool, last: bool) -> Iterator[tuple[str, Lazy]]:
    for name, tensor in tensors.items():
        layer = LAYER.fullmatch(name)
        if layer and layer[1] == "decoder":
            if int(layer[2]) in layers:
                yield f"decoder.layers.{int(layer[2]) - layers.start}.{layer[3]}", tensor
        elif first if name.startswith(("embedding.", *names.TOWERS)) else last:
            yield name, tensor
    if last and not first:
        if OUTPUT not in tensors:
            yield OUTPUT, tensors[EMBEDDING]
        if names.layer_count(tensors, "mtp"):
            yield EMBEDDING, tensors[EMBEDDING]


def _rank_model(tensors: Mapping[str, Lazy], ep: int, target: Target) -> dict[str, Lazy | None]:
    spelling = target.spelling
    model: dict[str, Lazy | None] = {}
    for name, tensor in tensors.items():
        if EXPERTS not in name:
            model[names.engine_name(name, tensors) if spelling.engine else name] = tensor
            continue
        local = tensor.shape[0] // target.degrees.ep
        for n in range(local):
            key = f"{name}{n}" if spelling.grouped else name.replace(EXPERTS, f"{EXPERTS}local_experts.{n}.")
            model[key] = tensor.select(ep * local + n)
    model |= {f"{module}.{EXTRA_STATE}": None for module in names.stateful_modules(model, spelling.engine)}
    mtp_layer = f".{spelling.mtp_layer}."
    return {spelling.prefixed(name).replace(".transformer_layer.", mtp_layer): value for name, value in model.items()}
