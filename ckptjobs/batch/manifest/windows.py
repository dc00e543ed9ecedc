"""An `average` item reads a window of saves, and the last of them is its source."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from ckptjobs.batch.manifest import Run, contents
from ckptjobs.batch.manifest.contents import SaveDigest
from ckptjobs.pipeline import window
from ckptjobs.storage.location import relative
from ckptjobs.trainers import runs
from ckptjobs.trainers.save import Save


def is_full(run: Run, saves: Sequence[Save], end: Save) -> bool:
    """Also true for a job that reads one save."""
    size = run.variants[0].window
    return size is None or len(window.window(saves, end, *size)) == size[0]


def sight(run: Run, end: Save) -> dict[str, list[str]]:
    """For the receipt: the fingerprint and the contents of each earlier save, by its path in the run's folder."""
    size = run.variants[0].window
    if size is None or end.root is None:
        return {}
    earlier = window.window(runs.saves(end.root), end, *size)[:-1]
    members = [runs.at(window.same_part(save, end)) for save in earlier]
    seen = {relative(save.home, end.root): contents.sight(save, whole=True) for save in members}
    return {name: [sighting.fingerprint, sighting.contents] for name, sighting in seen.items()}


def saved_again(end: Save, seen: Mapping[str, Any]) -> bool:
    """A save that was deleted afterwards is no change."""
    members = {name: runs.at(end.root / name) for name in seen} if end.root else {}
    return any(
        save.finished and not _is_same(save, save.fingerprint, SaveDigest(*seen[name]))
        for name, save in members.items()
    )


@lru_cache(window.MOST_INPUTS)
def _is_same(save: Save, fingerprint: str, earlier: SaveDigest) -> bool:
    """Neighbouring windows share their saves, so one that was touched is read once."""
    return earlier.is_of(save, "")
