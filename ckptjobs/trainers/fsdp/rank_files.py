"""verl's checkpoints: each rank's `state_dict()` in a `torch.save` file of its own."""

import re
from collections.abc import Sequence

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.formats import sharded_tensors, torch_file
from ckptjobs.formats.sharded_tensors import Held
from ckptjobs.models.training.state import Replica, State
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE, SourceFile, read_json
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.tiles import assemble

_RANK_FILE = re.compile(r"model_world_size_([0-9]+)_rank_[0-9]+\.pt")
_CONFIG = "fsdp_config.json"


def among(names: Sequence[str]) -> list[str]:
    return list(filter(_RANK_FILE.fullmatch, names))


def _world_sizes(names: Sequence[str]) -> set[int]:
    return {int(match[1]) for match in map(_RANK_FILE.fullmatch, names) if match}


def some_are_missing(names: Sequence[str]) -> bool:
    return len(among(names)) < max(_world_sizes(names), default=0)


def _paths(folder: Location, names: Sequence[str]) -> list[Location]:
    sizes = _world_sizes(names)
    if len(sizes) > 1 and _CONFIG in names:
        stated = read_json(folder / _CONFIG).get("world_size")
        sizes = {size for size in sizes if size == stated}
    if len(sizes) != 1 or not 0 < min(sizes) <= limits.RANKS:
        cause = f"its rank files do not give one world size from 1 to {limits.RANKS}: {some(_world_sizes(names))}"
        raise Refusal(folder, cause, "Remove the files of the older save.")
    [ranks] = sizes
    wanted, present = [f"model_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)], set(names)
    if missing := [name for name in wanted if name not in present]:
        raise Refusal(folder, f"saved on {ranks} ranks, but these files are missing: {some(missing)}", RESTORE)
    return [folder / name for name in wanted]


def whole(name: str, ranks: Sequence[Held], folder: Location) -> tuple[Lazy, list[Replica]]:
    first = ranks[0]
    if any((held.dtype, held.shape) != (first.dtype, first.shape) for held in ranks):
        raise Refusal(folder, f"the ranks disagree on the dtype or shape of {name}", RESTORE)
    tiles: dict[tuple[Shape, Shape], Lazy] = {}
    replicas = []
    for held in ranks:
        for start, shard in held.tiles:
            used = tiles.setdefault((start, shard.shape), shard)
            if used is not shard:
                replicas.append(Replica(name, used, shard))
    placed = [(start, shard) for (start, _), shard in tiles.items()]
    return assemble(first.dtype, first.shape, placed, folder, name), replicas


def read(folder: Location, names: Sequence[str]) -> tuple[State, int]:
    """The whole tensors, and the number of ranks."""
    paths = _paths(folder, names)
    held: dict[str, list[Held]] = {}
    for file, tree in overlapped(lambda path: (SourceFile(path), torch_file.read(path).tree), paths):
        if not isinstance(tree, dict) or not all(type(name) is str for name in tree):
            raise Refusal(file.path, "it is not a model's state dict", RESTORE)
        tree = {name: value for name, value in tree.items() if not name.endswith("._extra_state")}
        if held and held.keys() != tree.keys():
            raise file.damaged(f"it differs from rank 0 in having or lacking {some(sorted(held.keys() ^ tree.keys()))}")
        for name, value in tree.items():
            held.setdefault(name, []).append(sharded_tensors.held_in(value, name, file))
    weights, replicas = {}, []
    for name, ranks in held.items():
        weights[name], others = whole(name, ranks, folder)
        replicas += others
    return State(weights, replicas), len(paths)
