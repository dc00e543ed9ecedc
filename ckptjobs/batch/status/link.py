"""`link`: a symbolic link or a pointer object to a run's newest output. It is switched in one step, never backwards."""

import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckptjobs import storage
from ckptjobs.batch.ledger.rollbacks import Rollback
from ckptjobs.batch.manifest import digest
from ckptjobs.batch.manifest.items import Item
from ckptjobs.batch.status.item_status import ItemStatus
from ckptjobs.core.errors import Refusal
from ckptjobs.storage.claim import Claim
from ckptjobs.storage.location import Location, Url, relative
from ckptjobs.trainers.save import order

_PATIENCE = 120


def newest(series: Sequence[ItemStatus]) -> ItemStatus | None:
    """The sound output of the highest iteration that no rollback has left behind. Rows are in ascending order."""
    sound = [row for row in series if row.is_sound]
    if not sound:
        return None
    highest = sound[-1]
    current = next((row for row in reversed(sound) if not row.is_maybe_left_behind), highest)
    later = [row for row in sound if order(row.item.iteration) > order(current.item.iteration)]
    staying = [
        row for row in later if row.has_source or not row.rollback.allows(current.item.iteration, row.item.iteration)
    ]
    return staying[-1] if staying else current


def _place(path: Location) -> Location:
    """The same for every spelling of a path. Its last name stays, link or not."""
    return storage.real(path.parent) / path.name


def _leads_to(link: Location) -> Location | None:
    if isinstance(link, Url):
        named = storage.followed(link)
        return None if named == link else named
    return _place(storage.link_target(link)) if storage.is_link(link) else None


def target(link: Location) -> Location | None:
    if found := _leads_to(link):
        return found
    if storage.exists(link):
        raise Refusal(link, "`link` names this, and it is no symbolic link", "Move it away, or choose another `link`.")
    return None


def leads_to(item: Item) -> bool:
    return item.link is not None and _leads_to(item.link) == _place(item.output)


def _item_at(like: Item, output: Location) -> Item | None:
    """The item of the same series whose output this is, or was."""
    numbers = dict.fromkeys(map(int, re.findall("[0-9]{1,18}", str(output))))
    others = (replace(like, iteration=number) for number in reversed(numbers))
    return next((other for other in others if _place(other.output) == output), None)


def is_behind(item: Item, rollback: Rollback) -> bool:
    """Whether the link should lead to this item. A lower iteration is the newer one only after a rollback."""
    assert item.link
    now = target(item.link)
    if now == _place(item.output):
        return False
    held = _item_at(item, now) if now else None
    if held is None:
        return True
    if order(held.iteration) < order(item.iteration):
        save = item.locate() if item.iteration in rollback.possible and storage.exists(item.run_folder) else None
        return item.iteration not in rollback.possible or bool(save and save.finished)
    if not rollback.allows(item.iteration, held.iteration):
        return False
    save = held.locate() if storage.exists(held.run_folder) else None
    return not (save and save.finished)


def _switch(link: Path, target: str) -> None:
    storage.make_folder(link.parent)
    draft = link.with_name(f".{link.name}.{uuid.uuid4().hex[:8]}")
    try:
        os.symlink(target, draft)
        storage.rename(draft, link)
    finally:
        storage.remove_file(draft)
    storage.flush_folder(link.parent)


def advance(item: Item, rollback: Rollback, state: Path) -> bool:
    """Switch the link to this item if it is behind. Jobs that end together take turns."""
    link = item.link
    assert link
    with Claim(state / "links" / digest(item.series), link, patience=_PATIENCE):
        if not is_behind(item, rollback):
            return False
        if isinstance(link, Url):
            assert isinstance(item.output, Url)
            storage.put_pointer(link, item.output)
        else:
            _switch(link, relative(_place(item.output), storage.real(link.parent)))
    return True
