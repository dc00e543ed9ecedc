"""What the ranks ask for, and rank 0's answer: what the checkpoint has of it, and a schedule for sending that."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.live.schedule import Box, Entry, Layout, Schedule
from ckptjobs.live.storage import Storage
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import same_bits

_SAME_MODEL = "Load the checkpoint into the model that it was saved from."


class ShardRequest(NamedTuple):
    names: tuple[str, ...]
    """A tied tensor has several."""
    dtype: str
    shape: Shape
    holding: int
    """Which of the rank's lists of boxes it holds of the tensor."""


@dataclass(frozen=True)
class ShardRequests:
    """Free of anything that depends on the rank's place in a mesh, so that most ranks' are equal."""

    tensors: tuple[ShardRequest, ...]
    objects: tuple[str, ...]
    hollow: tuple[str, ...]
    """The models' tensors on the meta device that no state dict lists."""


Holdings = Sequence[tuple[Box, ...]]


@dataclass(frozen=True)
class Loaded:
    """Keys as the checkpoint spells them, such as `model.norm.weight`. They cover all ranks, and are equal on all."""

    loaded: list[str]
    missing: list[str]
    """Wanted and not in the checkpoint, and buffers that no state dict lists and that are on the meta device."""
    unused: list[str]
    """In the checkpoint, and wanted by no rank."""


@dataclass(frozen=True)
class Answer:
    schedule: Schedule
    objects: Mapping[str, bytes]
    result: Loaded


def _saved_object(name: str, storage: Storage) -> str | None:
    """Before torch 2.4, a container without tensors was saved as one value."""
    while name and name not in storage.objects:
        name = name.rpartition(".")[0]
    return name or None


def _misfits(kinds: Sequence[ShardRequests], tensors: Mapping[str, Lazy], storage: Storage) -> Iterator[str]:
    for wishes in kinds:
        yield from (f"{name} is a tensor there, and none here" for name in wishes.objects if name in storage.tensors)
        for wish in wishes.tensors:
            for name in wish.names:
                if name in tensors and tensors[name].shape != wish.shape:
                    yield f"{name} is {list(tensors[name].shape)} there, and {list(wish.shape)} here"


def _schedule(
    teams: Mapping[ShardRequests, Sequence[int]], holdings: Sequence[Holdings], tensors: Mapping[str, Lazy], where: str
) -> Schedule:
    equal = cache(lambda one, other: same_bits(tensors[one], tensors[other]))
    wanted: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for kind, wishes in enumerate(teams):
        for wish in wishes.tensors:
            if saved := [name for name in wish.names if name in tensors]:
                if unlike := [name for name in saved[1:] if not equal(saved[0], name)]:
                    cause = f"{saved[0]} and {some(unlike)} are one tensor in the model, but differ in the checkpoint"
                    raise Refusal(where, cause, f"Untie them. {_SAME_MODEL}")
                wanted[saved[0]].append((kind, wish.holding))
    members = list(teams.values())
    layouts: list[Layout] = []

    @cache
    def layout(askers: tuple[tuple[int, int], ...]) -> int:
        holders: dict[tuple[Box, ...], list[int]] = defaultdict(list)
        for kind, holding in askers:
            for rank in members[kind]:
                holders[holdings[rank][holding]].append(rank)
        layouts.append([(tuple(sorted(ranks)), boxes) for boxes, ranks in holders.items() if boxes])
        return len(layouts) - 1

    entries = [
        Entry(name, tensors[name].dtype.name, tensors[name].shape, layout((*by,))) for name, by in wanted.items()
    ]
    return Schedule(entries, layouts)


def answer(
    teams: Mapping[ShardRequests, Sequence[int]], holdings: Sequence[Holdings], storage: Storage
) -> tuple[Answer, dict[str, Lazy]]:
    """The answer for all, and the tensors for rank 0 to read. `teams` gives the ranks that have the same wishes."""
    held_as: dict[str, set[str]] = defaultdict(set)
    for wishes in teams:
        for wish in wishes.tensors:
            for name in filter(storage.tensors.__contains__, wish.names):
                held_as[name].add(wish.dtype)
    tensors = {
        name: storage.tensor(name, None if others else dtypes.BY_NAME.get(first))
        for name, (first, *others) in held_as.items()
    }
    if misfits := list(dict.fromkeys(_misfits(list(teams), tensors, storage))):
        raise Refusal(storage.where, f"it does not fit the state to be loaded: {some(misfits)}", _SAME_MODEL)

    loaded, missing, objects = set[str](), set[str](), set[str]()
    unheld = set[str]()  # a rank whose shard is empty cannot see a tie, so the other ranks decide
    for wishes, ranks in teams.items():
        missing.update(wishes.hollow)
        for wish in wishes.tensors:
            objects.update(filter(storage.objects.__contains__, wish.names))
            found = any(name in tensors or name in objects for name in wish.names)
            held = any(holdings[rank][wish.holding] for rank in ranks)
            (loaded if found else missing if held else unheld).update(wish.names)
        for name in wishes.objects:
            saved = _saved_object(name, storage)
            (loaded if saved else missing).add(name)
            objects.update([saved] if saved else [])
    missing |= unheld - loaded
    unused = {*storage.tensors, *storage.objects} - loaded - objects
    result = Loaded(*(sorted(names, key=natural) for names in (loaded - missing, missing, unused)))
    schedule = _schedule(teams, holdings, tensors, storage.where)
    return Answer(schedule, {name: storage.raw(name) for name in sorted(objects)}, result), tensors
