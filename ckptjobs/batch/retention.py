"""Which iterations of one run `keep` lets go. Nothing here looks at a file."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from math import inf

from ckptjobs.batch.settings import Keep

_CLEARLY_LATER = 1.0  # seconds; some file systems keep no finer times


@dataclass(frozen=True)
class Step:
    iteration: int
    saved_by: float | None
    """When its source was saved, or else when its output was written."""
    has_source: bool
    """Its source is there, and finished."""


def _abandoned(steps: Sequence[Step]) -> set[int]:
    """Iterations that a rollback left behind: an earlier one has been saved since."""
    found, last_save = set(), -inf
    for step in steps:
        if step.saved_by is None:
            continue
        if last_save - step.saved_by >= _CLEARLY_LATER:
            found.add(step.iteration)
        if step.has_source:
            last_save = max(last_save, step.saved_by)
    return found


def _behind(ranking: Iterable[int], holders: Collection[int], places: int) -> set[int]:
    """Those that come after the first `places` holders."""
    found = set()
    for iteration in ranking:
        if not places:
            found.add(iteration)
        elif iteration in holders:
            places -= 1
    return found


def displaced(keep: Keep, steps: Sequence[Step], holders: Collection[int]) -> set[int]:
    """The iterations that have no place in `keep` if the `holders` have outputs. `steps` are in ascending order.

    Abandoned iterations rank below all others. But a copy of a run in another order looks like a rollback too, so one
    that still has its source also keeps the place that its number gives it.
    """
    abandoned = _abandoned(steps)
    highest_first = [step.iteration for step in reversed(steps)]
    live_first = sorted(highest_first, key=lambda iteration: iteration in abandoned)
    with_source = {step.iteration for step in steps if step.has_source}
    kept_by_number = with_source - _behind(highest_first, holders, keep.last)
    found = _behind(live_first, holders, keep.last) - kept_by_number
    return {iteration for iteration in found if not (keep.every and iteration % keep.every == 0)}
