"""The legacy format without the distributed optimizer: each rank numbers its parameters, group after group."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptjobs.models.training.adam import MOMENTS, SLOTS, require_adams_state
from ckptjobs.models.training.masters import mismatch
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.megatron.legacy import RANK_FILE, Legacy
from ckptjobs.trainers.megatron.optimizer.groups import Link, chained, possible_groups
from ckptjobs.trainers.megatron.optimizer.ranks import Holdings, Rank


def read(files: Legacy, holdings: Holdings) -> dict[str, dict[Rank, dict[str, Lazy]]]:
    """Each slot, as each rank saved it."""
    found: dict[str, dict[Rank, dict[str, Lazy]]] = {slot: {} for slot in SLOTS}
    for (stage, rank), chunks in holdings.items():
        folder = files.stages[stage][rank]
        path = files.folder / folder / RANK_FILE
        chain = [Link.of(saved, path) for saved in chained(files.tree(folder).get("optimizer"))]
        parameters = {name: tensor for chunk in chunks for name, tensor in chunk.items()}
        for name, tensors in _of_rank(parameters, chain, files.args, path):
            for slot, tensor in zip(SLOTS, tensors, strict=True):
                if not isinstance(tensor, Lazy) or tensor.shape != parameters[name].shape:
                    raise mismatch(path, f"{name} is {parameters[name]}, and the {slot} in its place is not")
                found[slot].setdefault((stage, rank), {})[name] = tensor
    return found


def _of_rank(
    parameters: Tensors, chain: list[Link], args: Mapping[str, Any], path: Location
) -> Iterator[tuple[str, list[object]]]:
    every_group = [group for link in chain for group in link.groups]
    if not every_group:
        raise mismatch(path, "this rank saved none")
    members: dict[int, list[str]] = {id(group): [] for group in every_group}
    for name, tensor in parameters.items():
        members[id(possible_groups(name, tensor.ndim, every_group, args)[0])].append(name)
    for link in chain:
        for place, group in enumerate(link.groups):
            names, numbers = members[id(group)], _listed(group.get("params"))
            if len(names) != len(numbers):
                raise mismatch(path, f"a group has {len(numbers)} parameters, and its marks suit {len(names)}")
            by_group = _listed(link.masters)
            masters = iter(_listed(by_group[place]) if place < len(by_group) else [])
            for name, number in zip(names, numbers, strict=True):
                state = link.state.get(number) if type(number) is int else None
                state = state if isinstance(state, dict) else {}
                require_adams_state(state, path)
                master = parameters[name] if parameters[name].dtype is FLOAT32 else next(masters, None)
                yield name, [master, *(state[moment] for moment in MOMENTS)]


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else []
