"""Rank 0's preparation for `broadcast-load`: the model in the checkpoint, and the checkpoint to be saved."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.engine.plan import Plan, alone, together
from ckptjobs.formats import dcp, dcp_writer
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.modeling.architecture import Architecture
from ckptjobs.hf.origin import RIGHT_ORIGIN, is_derived
from ckptjobs.hf.weights import prefixes
from ckptjobs.models.training.state import Replica, State
from ckptjobs.storage.location import Location
from ckptjobs.tensors.boxes import Shape, replaced
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import same_bits
from ckptjobs.trainers import registry
from ckptjobs.trainers.fsdp.trainer import FSDP
from ckptjobs.trainers.save import Save

_DETOUR = "run `ckptjobs convert --to dcp` first"


@dataclass(frozen=True)
class Orders:
    """What every rank needs to know of the checkpoint."""

    folder: Location
    tensors: Mapping[str, tuple[str, str]]
    """The model's name -> the checkpoint's, and the dtype there. Of tied names, those that were saved."""


@dataclass(frozen=True)
class Prepared:
    orders: Orders
    tensors: Mapping[str, Lazy]
    """By the model's names in `orders`."""
    plan: Plan


def fsdp_boxes(shape: Shape, sharded: bool, ranks: int) -> Iterator[tuple[Shape, Shape]]:
    """Each rank's rows, cut as `torch.chunk` does. A tensor that all ranks hold whole has one box."""
    corner = (0,) * len(shape)
    if not sharded:
        yield corner, shape
        return
    rows = -(-shape[0] // ranks)
    for rank in range(ranks):
        first = min(rank * rows, shape[0])
        yield replaced(corner, 0, first), replaced(shape, 0, min(rows, shape[0] - first))


def _require_fit(found: Mapping[str, Lazy], model: Architecture, where: Location) -> dict[str, Lazy]:
    """Every tensor of the model, tied copies too, or a refusal."""
    shapes, tied = model.in_memory, model.tied
    kept = {tied.get(name, name): tensor for name, tensor in found.items()}
    faults = {
        "it lacks": [name for name in shapes if tied.get(name, name) not in kept],
        "the model has no": [name for name in found if name not in shapes],
        "shapes differ:": [
            f"{name} is {list(tensor.shape)}, not {list(shapes[name])}"
            for name, tensor in found.items()
            if shapes.get(name, tensor.shape) != tensor.shape
        ],
    }
    if any(faults.values()):
        cause = "; ".join(f"{fault} {some(names, 3)}" for fault, names in faults.items() if names)
        fix = f"{RIGHT_ORIGIN} If the trainer has names of its own, {_DETOUR}."
        raise Refusal(where, cause, fix)
    if unlike := [name for name, tensor in found.items() if not same_bits(tensor, kept[tied.get(name, name)])]:
        cause = f"the origin ties {some(unlike)} to another tensor, but their values differ"
        raise Refusal(where, cause, "Use an origin whose config.json has tie_word_embeddings false.")
    return {name: kept[tied.get(name, name)] for name in shapes}


def prepare(save: Save, origin: ModelFolder, prefix: str | None, trust_remote_code: bool, ranks: int) -> Prepared:
    source, where = save.source, save.folder
    if registry.detect(save) not in (FSDP, None) or (save.finished and not dcp.index_names(save.names)):
        raise Refusal(where, f"it is no DCP checkpoint of FSDP's, with a {dcp.INDEX}", f"To load it, {_DETOUR}.")
    saved = dcp.Contents(where)
    model = Architecture(origin, trust_remote_code)
    match = prefixes.match(saved, model.in_memory, prefix, where)
    replicas = [Replica(*replica) for replica in saved.replicas()]
    State(saved, replicas).require_equal_replicas(set(match.names.values()), where)
    if match.beside:
        cause = f"the model is under {match.prefix!r}, but these weights are outside that: {some(match.beside)}"
        raise Refusal(where, cause, f"{RIGHT_ORIGIN} If they are no part of it, pass --prefix {match.prefix!r}.")
    found = {
        name: saved[key]
        for name, key in match.names.items()
        if name in model.in_memory or not (name in model.unsaved or is_derived(name, saved[key]))
    }
    whole = _require_fit(found, model, where)
    keys = {name: match.names.get(name, match.prefix + name) for name in whole}
    if left_out := sorted({*saved, *saved.objects}.difference(keys.values())):
        log.info("%s: only the model is loaded. Left out: %s", where, some(left_out, 3))

    sharded = {keys[name] for name in model.parameters if name in whole and whole[name].ndim}
    files = dcp_writer.files(
        {keys[name]: tensor for name, tensor in whole.items()},
        paths={key: saved.paths.get(key, (key,)) for key in keys.values()},
        cut=lambda key, tensor: fsdp_boxes(tensor.shape, key in sharded, ranks),
        ranks=ranks,
    )
    units = together(files[:ranks]) + alone(files[ranks:])
    plan = Plan(source, units, [dcp_writer.FILES], [origin.folder], {"prefix": match.prefix, "ranks": ranks})
    return Prepared(
        Orders(where, {name: (keys[name], tensor.dtype.name) for name, tensor in found.items()}), found, plan
    )
