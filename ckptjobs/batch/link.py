"""`link`: a symbolic link to a run's newest output, which is switched in one step and never goes backwards."""

import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import Path

from ckptjobs import storage
from ckptjobs.batch import provenance
from ckptjobs.batch.items import Item
from ckptjobs.batch.manifest import digest
from ckptjobs.batch.rows import Row
from ckptjobs.core.errors import Refusal
from ckptjobs.storage.claim import Claim
from ckptjobs.trainers.save import order

_PATIENCE = 120


def newest(series: Sequence[Row]) -> Row | None:
    """The sound output of the highest iteration that no rollback has left behind. Rows are in ascending order."""
    found, last_save = None, -inf
    for row in series:
        if row.is_sound and row.published and (row.has_source or row.published.made_at >= last_save):
            found = row
        if row.saved_at and (row.has_source or row.published or row.is_lost):
            last_save = max(last_save, row.saved_at)
    return found


def _place(path: Path) -> Path:
    """The same for every spelling of a path. Its last name stays, link or not."""
    return storage.real(path.parent) / path.name


def target(link: Path) -> Path | None:
    if storage.is_link(link):
        return _place(storage.link_target(link))
    if storage.exists(link):
        raise Refusal(link, "`link` names this, and it is no symbolic link", "Move it away, or choose another `link`.")
    return None


def leads_to(item: Item) -> bool:
    return item.link is not None and storage.is_link(item.link) and target(item.link) == _place(item.output)


def _item_at(like: Item, output: Path) -> Item | None:
    """The item of the same series whose output this is, or was."""
    numbers = dict.fromkeys(map(int, re.findall("[0-9]{1,18}", str(output))))
    others = (replace(like, iteration=number) for number in reversed(numbers))
    return next((other for other in others if _place(other.output) == output), None)


def is_behind(item: Item, saved_at: float | None) -> bool:
    """Whether the link should lead to this item. A lower iteration is the newer one only after a rollback."""
    assert item.link
    now = target(item.link)
    if now == _place(item.output):
        return False
    held = _item_at(item, now) if now else None
    if held is None or order(held.iteration) < order(item.iteration):
        return True
    save = held.locate() if saved_at and storage.exists(held.run_folder) else None
    if not saved_at or (save and save.finished):
        return False
    published = provenance.read(held)
    return saved_at > (published.made_at if published else storage.retried(item.link.lstat).st_mtime)


def advance(item: Item, saved_at: float | None, state: Path) -> bool:
    """Switch the link to this item if it is behind. Jobs that end together take turns."""
    link = item.link
    assert link
    with Claim(state / "links" / digest(item.series), link, patience=_PATIENCE):
        if not is_behind(item, saved_at):
            return False
        storage.make_folder(link.parent)
        draft = link.with_name(f".{link.name}.{uuid.uuid4().hex[:8]}")
        try:
            os.symlink(os.path.relpath(_place(item.output), storage.real(link.parent)), draft)
            storage.rename(draft, link)
        finally:
            storage.remove_file(draft)
        storage.flush_folder(link.parent)
    return True
