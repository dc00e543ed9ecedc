"""The facts in ranks' pickles. Ranks of one save agree on them, and where they do not the folder is a mix of saves."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ckptjobs.core.errors import Refusal, some
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.location import Location

_RANK_IN_NAME = re.compile(r"(?:bf16_)?(zero_pp|mp)_rank_([0-9]{1,9})_")


def brief(value: object) -> str:
    """A value from a pickle, safe to print and to compare."""
    if isinstance(value, int) and value.bit_length() > 64:
        return "a huge number"
    return str(value)[:100] if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"


def section(tree: object, *keys: str) -> Mapping[Any, Any]:
    """The dict at these keys. Empty if there is none."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def dotted(keys: Iterable[object]) -> str:
    """The keys and indices that lead to a value in a pickle, as one name."""
    return ".".join(key if type(key) is str else brief(key) for key in keys)


def iteration_in(value: object) -> Iteration:
    """The iteration that a rank's file states. Without one it counts as where training starts from."""
    return value if type(value) is int and 0 < value < 10**18 else "release"


def disagreement(values: Mapping[str, str]) -> str:
    """Each value with the ranks that have it, or nothing if there is only one."""
    holders: dict[str, list[str]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(rank)
    found = [f"{value} in {some(ranks, 2)}" for value, ranks in holders.items()]
    return "; ".join(found[:5]) if len(found) > 1 else ""


def require_agreement(folder: Location, facts: Mapping[str, Mapping[str, str]]) -> None:
    """`facts` maps what a fact is about to its value on each rank."""
    if faults := [f"{what} ({found})" for what, values in facts.items() if (found := disagreement(values))]:
        fix = "They come from different saves. Remove the stale files, or choose another iteration."
        raise Refusal(folder, f"its ranks disagree on {some(faults, 3)}", fix)


def require_same_facts(folder: Location, by_rank: Mapping[str, Mapping[str, str]]) -> None:
    """The same, from each rank's facts."""
    topics = next(iter(by_rank.values()))
    require_agreement(folder, {what: {rank: facts[what] for rank, facts in by_rank.items()} for what in topics})


def require_own_names(saved_as: Mapping[Location, str]) -> None:
    """Refuse files that are under another rank's name. `saved_as` has the name that `torch.save` stored in each."""
    renamed = []
    for path, stored in saved_as.items():
        now, then = _RANK_IN_NAME.match(path.name), _RANK_IN_NAME.match(stored)
        if now and then and now[1] == then[1] and int(now[2]) != int(then[2]):
            renamed.append(f"{path.name} was saved as {brief(stored)}{path.suffix}")
    if renamed:
        fix = "Give each file the name that it was saved under, or copy the save again."
        raise Refusal(next(iter(saved_as)).parent, f"it has files under other ranks' names: {some(renamed, 3)}", fix)
