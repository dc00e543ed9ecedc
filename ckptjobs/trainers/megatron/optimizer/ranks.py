"""The parameters that each rank held, in its own order, and putting what ranks saved of them together again.

A stage's ranks are numbered from 0. Rank `r` is TP rank `r % tp`, and for experts it is expert-TP rank `r % etp` of
EP rank `r // etp`. Names are those of the rank's own modules, but layers have global numbers.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod

from ckptjobs.core.errors import some
from ckptjobs.models.training.masters import mismatch
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy, join
from ckptjobs.trainers.megatron import legacy_writer, names
from ckptjobs.trainers.megatron.checkpoint import Degrees
from ckptjobs.trainers.megatron.cuts import Cuts
from ckptjobs.trainers.megatron.dist import Distributed
from ckptjobs.trainers.megatron.legacy import OLD_EXPERTS, Legacy
from ckptjobs.trainers.megatron.names import EMBEDDING, EXPERTS, LAYER, OUTPUT
from ckptjobs.trainers.megatron.optimizer import order, pipeline
from ckptjobs.trainers.megatron.optimizer.order import Build
from ckptjobs.trainers.tensor_parallel import WHOLE

Rank = tuple[int, int]
"""The stage, and the rank within it."""
Holdings = dict[Rank, list[dict[str, Lazy]]]
"""Each rank's parameters for each turn of a virtual pipeline."""

_BUFFERS = (".expert_bias", ".local_tokens_per_expert", ".inv_freq")
_LATENT_NORMS = (".q_layernorm.weight", ".kv_layernorm.weight")


def is_parameter(name: str) -> bool:
    return not name.endswith(_BUFFERS)


def of_legacy(files: Legacy) -> Holdings:
    """A rank's file lists its parameters in their order."""
    chunks = {folder: files.chunks(folder) for stage in files.stages for folder in stage}
    holdings: Holdings = {}
    before: Counter[str] = Counter()
    for turn, stage in product(range(len(chunks[files.stages[0][0]])), range(files.degrees.pp)):
        for rank, folder in enumerate(files.stages[stage]):
            saved = chunks[folder][turn].items()
            held = {_renumbered(name, before): tensor for name, tensor in saved if is_parameter(name) and tensor.nbytes}
            holdings.setdefault((stage, rank), []).append(held)
        for stack in ("decoder", "mtp"):
            before[stack] = names.layer_count(held, stack) or before[stack]
    return holdings


def _renumbered(name: str, before: Counter[str]) -> str:
    name = names.unwrapped(name)
    layer = LAYER.fullmatch(name)
    return f"{layer[1]}.layers.{int(layer[2]) + before[layer[1]]}.{layer[3]}" if layer else name


def of_dist(files: Distributed, weights: Tensors, degrees: Degrees, cuts: Cuts, build: Build) -> Holdings:
    """torch_dist keeps whole tensors, so cut them as the run did."""
    own_norms = tuple(norm for norm in _LATENT_NORMS if any(key.endswith(norm) for key in files.saved_names()))
    holdings: Holdings = {}
    for index, part in enumerate(pipeline.parts(files.args, names.layer_count(weights), degrees.pp, files.folder)):
        shards = _shards(dict(_of_part(weights, part)), degrees, cuts, build, files.folder)
        for rank in range(max(degrees.tp, degrees.ep * degrees.etp)):
            held: dict[str, Lazy] = {}
            for name, by_rank in shards.items():
                shard = by_rank[rank % len(by_rank)]
                if EXPERTS in name:
                    held |= _experts(name, shard.chunk(degrees.ep)[rank // degrees.etp % degrees.ep], build)
                elif build.transformer_engine and not name.endswith(own_norms):
                    held[names.transformer_engine_name(name, shards)] = shard
                else:
                    held[name] = shard
            ordered = {name: held[name] for name in order.in_order(held, files.folder)}
            holdings.setdefault((index % degrees.pp, rank), []).append(ordered)
    return holdings


def _of_part(weights: Tensors, part: pipeline.Part) -> Iterator[tuple[str, Lazy]]:
    has_mtp = part.has_mtp and names.layer_count(weights, "mtp") > 0
    for name, tensor in weights.items():
        if name.startswith(names.DECODER):
            is_here = int(name.split(".")[2]) in part.layers
        elif name.startswith("mtp."):
            is_here = has_mtp
        elif name.startswith(names.INPUTS):
            is_here = part.first or has_mtp
        else:
            is_here = part.last
        if is_here and is_parameter(name):
            yield name, tensor
    if part.last and not part.first and OUTPUT not in weights:
        yield OUTPUT, weights[EMBEDDING]


def _shards(tensors: Tensors, degrees: Degrees, cuts: Cuts, build: Build, where: Location) -> dict[str, list[Lazy]]:
    for name, tensor in tensors.items():
        cut = cuts.of(name, tensors, not build.cuts_latent) or WHOLE
        if not cut.divides(tensor, degrees.of(name)) or (EXPERTS in name and tensor.shape[0] % degrees.ep):
            raise mismatch(where, f"its args say {degrees}, by which {name} ({tensor}) does not divide")
    return legacy_writer.shards(tensors, degrees, cuts, not build.cuts_latent)


def _experts(name: str, stacked: Lazy, build: Build) -> dict[str, Lazy]:
    if build.experts == "one_matrix":
        return {name.replace("linear_fc1.weight", "weight1").replace("linear_fc2.weight", "weight2"): stacked}
    each = {}
    for expert in range(stacked.shape[0]):
        if build.experts == "grouped":
            each[f"{name}{expert}"] = stacked.select(expert)
        else:
            each[name.replace(EXPERTS, f"{EXPERTS}local_experts.{expert}.")] = stacked.select(expert)
    return each


def whole(saved: Mapping[Rank, Tensors], weights: Tensors, degrees: Degrees, cuts: Cuts, where: Location) -> Tensors:
    """Under the weights' names. Of what several ranks hold alike the first one's counts, as it does in Megatron."""
    shards: dict[str, dict[int, Lazy]] = {}
    for (_, rank), tensors in sorted(saved.items()):
        unpacked = (_unpacked(name, tensor, weights, degrees.ep) for name, tensor in tensors.items())
        for name, tensor in _in_parts(names.canonical(unpacked, where), weights, degrees.tp, cuts):
            shards.setdefault(name, {}).setdefault(rank, tensor)
    made = {}
    for name in filter(shards.__contains__, weights):
        size, copies = degrees.of(name), degrees.ep if EXPERTS in name else 1
        if missing := [rank for rank in range(size * copies) if rank not in shards[name]]:
            raise mismatch(where, f"rank {some(missing)} of its stage saved none for {name}")
        by_ep = [[shards[name][ep * size + rank] for rank in range(size)] for ep in range(copies)]
        made[name] = join([_joined(name, ranks, weights, cuts) for ranks in by_ep])
    return made


def _joined(name: str, ranks: list[Lazy], weights: Tensors, cuts: Cuts) -> Lazy:
    cut = cuts.of(name, weights, transformer_engine=False) or WHOLE
    is_whole = cut.axis is None or ranks[0].shape[cut.axis] == weights[name].shape[cut.axis]
    return ranks[0] if is_whole else cut.join(ranks)


def _unpacked(name: str, tensor: Lazy, weights: Tensors, ep: int) -> tuple[str, Lazy]:
    """`GroupedMLP` keeps a rank's experts in one matrix, whose values are each expert's transposed weights."""
    old = OLD_EXPERTS.fullmatch(name)
    if not old:
        return name, tensor
    name = f"{old[1]}experts.linear_fc{old[2]}.weight"
    local, hidden = weights[name].shape[0] // ep, weights[EMBEDDING].shape[-1]
    inner = prod(tensor.shape) // (local * hidden)
    shape = (local, hidden, inner) if old[2] == "1" else (local, inner, hidden)
    return name, tensor.reshape(*shape).permute(0, 2, 1)


def _in_parts(tensors: Tensors, weights: Tensors, tp: int, cuts: Cuts) -> Iterator[tuple[str, Lazy]]:
    """A rank holds its rows of each part of a fused tensor end to end."""
    for name, tensor in tensors.items():
        fused = cuts.fused(name)
        if fused and name not in weights:
            yield from zip(fused[1], tensor.split([weights[part].shape[0] // tp for part in fused[1]]), strict=True)
        else:
            yield name, tensor
