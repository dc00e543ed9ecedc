"""What a manifest writes into a receipt, and what that says about an output later."""

import os
from dataclasses import dataclass
from pathlib import Path

from ckptjobs.batch.items import Item
from ckptjobs.core import receipt, storage
from ckptjobs.core.errors import Refusal
from ckptjobs.trainers.save import Save


def stamp(item: Item, save: Save, attempt: str, image_digest: str | None) -> dict[str, object]:
    """The receipt's `batch`."""
    return {
        "manifest": str(item.run.manifest),
        "manifest_from_output": os.path.relpath(item.run.manifest, item.output),
        **item.placeholders,
        "source_fingerprint": save.fingerprint,
        "options_digest": item.variant.digest,
        "attempt": attempt,
        "image_digest": image_digest,
    }


@dataclass(frozen=True)
class Published:
    """An output that some manifest made."""

    manifest: str
    own: bool
    """Only its own manifest may replace or delete it."""
    run: object
    iteration: object
    fingerprint: object
    options: object
    attempt: object

    def stale(self, item: Item, save: Save | None) -> str:
        """Why the item should be converted again, or nothing. An output outlives its source."""
        if self.iteration != item.iteration:
            return f"the output is of iteration {self.iteration}"
        if not (save and save.finished):
            return ""
        if self.fingerprint != save.fingerprint:
            return "the source was saved again"
        return "" if self.options == item.variant.digest else "the options changed"


def _is_gone(manifest: Path) -> bool:
    """Then the project has moved, manifest and outputs together."""
    try:
        return not storage.exists(manifest)
    except PermissionError:
        return False


def read(item: Item) -> Published | None:
    """What stands at the item's output, if a manifest put it there."""
    found = receipt.read(item.output)
    if not (found and found.batch):
        return None
    manifest = str(found.batch.get("manifest"))
    same_way_there = found.batch.get("manifest_from_output") == os.path.relpath(item.run.manifest, item.output)
    own = manifest == str(item.run.manifest) or (same_way_there and _is_gone(Path(manifest)))
    keys = ("run", "iteration", "source_fingerprint", "options_digest", "attempt")
    return Published(manifest, own, *map(found.batch.get, keys))


def require_free(item: Item, published: Published | None) -> None:
    """Refuse an output that holds something, unless that is this manifest's own."""
    if not (published and published.own) and storage.names(item.output):
        whose = f"was made by {published.manifest}" if published else "exists, and has no receipt of this manifest"
        raise Refusal(item.output, f"this output {whose}", "Move it away, or choose another `output`.")
