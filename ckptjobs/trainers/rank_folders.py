"""The `mp_rank_*` folders of Megatron and its forks. Their files all have one name, but each saves its own `args`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ckptjobs.core.errors import Refusal, some
from ckptjobs.storage.location import Location
from ckptjobs.trainers.agreement import brief, require_same_facts

_SAME_ON_ALL_RANKS = ("seed", "lr", "consumed_train_samples")


def require_one_run(folder: Location, args: Mapping[str, Mapping[str, Any]]) -> None:
    """`args` are each rank folder's. Two runs of one model reach the same iterations, and their shapes are alike."""
    facts = {name: {f"args.{key}": brief(its.get(key)) for key in _SAME_ON_ALL_RANKS} for name, its in args.items()}
    require_same_facts(folder, facts)


def require_own_places(
    folder: Location, stages: Sequence[Sequence[str]], args: Mapping[str, Mapping[str, Any]], tp: int
) -> None:
    """Refuse files in each other's folders, by `args.rank`. It counts tensor ranks fastest, and stages after experts.

    A converter gives all files the same `args`, which then show nothing.
    """
    ranks = {name: its["rank"] for name, its in args.items() if type(its.get("rank")) is int}
    if len(set(ranks.values())) < len(args):
        return
    misplaced = {name for stage in stages for place, name in enumerate(stage) if (ranks[name] - place) % tp}
    in_order = list(zip(*stages, strict=True))
    if all(its.get("context_parallel_size") in (None, 1) for its in args.values()):  # else any of its ranks may write
        in_order += [tuple(dict.fromkeys(stage)) for stage in stages]
    for names in in_order:
        misplaced |= {name for pair in pairwise(names) if ranks[pair[0]] > ranks[pair[1]] for name in pair}
    if misplaced:
        found = some(f"{name} holds rank {brief(ranks[name])}'s" for name in sorted(misplaced))
        fix = "Put each file back into the folder that it was saved in, or copy the save again."
        raise Refusal(folder, f"it has files in other ranks' folders: {found}", fix)
