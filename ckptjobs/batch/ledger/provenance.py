"""What a manifest writes into a receipt, and what that says about an output later."""

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckptjobs import storage
from ckptjobs.batch import clock
from ckptjobs.batch.ledger import Record
from ckptjobs.batch.manifest import Variant, contents, digest, windows
from ckptjobs.batch.manifest.contents import SaveDigest
from ckptjobs.batch.manifest.items import Item
from ckptjobs.core.errors import Corrupt, Refusal, log, some
from ckptjobs.engine import receipt
from ckptjobs.engine.publishers import publisher_of
from ckptjobs.storage.location import Location, Url
from ckptjobs.storage.objects import caching
from ckptjobs.storage.sources import named_by
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.save import Save


def _without_its_path(manifest: Path) -> str:
    """For a receipt that is published."""
    return f"the manifest whose path has the digest {digest(manifest)}"


def _way_to(manifest: Path, output: Location) -> str | None:
    """Only a folder moves together with its manifest."""
    return os.path.relpath(manifest, output) if isinstance(output, Path) else None


def stamp(
    item: Item, save: Save, attempt: str, image_digest: str | None, source: SaveDigest | None = None
) -> dict[str, object]:
    """The receipt's `batch`. `source` is the save's sighting, if that has been made."""
    source = source or contents.sight(save, whole=True)
    return {
        "manifest": _without_its_path(item.run.manifest) if item.run.is_for_the_hub else str(item.run.manifest),
        "manifest_from_output": _way_to(item.run.manifest, item.output),
        **item.placeholders,
        "source_fingerprint": save.fingerprint,
        "source_contents": source.contents,
        "source_parts": contents.parts(save),
        "source_saved_at": source.saved_at,
        "options_digest": item.variant.digest,
        "placeless_digest": item.variant.placeless,
        "origin_contents": contents.of_folders(item.variant) if source.contents else "",
        "attempt": attempt,
        "began": clock.now(),
        "image_digest": image_digest,
    } | ({"window": windows.sight(item.run, save)} if item.variant.window else {})


@dataclass(frozen=True)
class Published:
    """An output that some manifest made."""

    manifest: str
    own: bool
    """Only its own manifest may replace or delete it."""
    run: object
    iteration: object
    options: object
    placeless: object
    origin: object
    attempt: object
    source: SaveDigest
    made_at: float
    sizes: Mapping[str, int]
    parts: Mapping[str, int] | None
    """`contents.parts` of the source."""
    window: Mapping[str, list[str]]
    """`windows.sight` of the source."""


def _is_gone(manifest: Path) -> bool:
    """Then the project has moved, manifest and outputs together."""
    try:
        return not storage.exists(manifest)
    except PermissionError:
        return False


def read(item: Item) -> Published | None:
    """What stands at the item's output, if a manifest put it there."""
    return read_at(item.output, item.run.manifest)


@caching()
def read_at(output: Location, reader: Path) -> Published | None:
    file = storage.status(output / receipt.NAME)
    found = receipt.read(output) if file else None
    if not (file and found and found.batch):
        return None
    batch, manifest = found.batch, str(found.batch.get("manifest"))
    way = _way_to(reader, output)
    own = manifest in (str(reader), _without_its_path(reader)) or (
        way is not None and batch.get("manifest_from_output") == way and _is_gone(Path(manifest))
    )
    saved_at, began = (batch.get(key) for key in ("source_saved_at", "began"))
    parts = batch.get("source_parts")
    has_counts = parts is None or (isinstance(parts, dict) and all(type(count) is int for count in parts.values()))
    window = batch.get("window", {})
    is_window = isinstance(window, dict) and all(list(map(type, seen)) == [str, str] for seen in window.values())
    if not (has_counts and is_window) or not all(isinstance(time, int | float | None) for time in (saved_at, began)):
        raise Corrupt(output / receipt.NAME, "this receipt is damaged", "Move the output away.")
    keys = ("run", "iteration", "options_digest", "placeless_digest", "origin_contents", "attempt")
    run, iteration, options, placeless, origin, attempt = map(batch.get, keys)
    source = SaveDigest(str(batch.get("source_fingerprint")), str(batch.get("source_contents") or ""), saved_at)
    made_at = min(file.st_mtime, began or file.st_mtime)  # `touch` moves the file's time
    sizes = {name: entry["size"] for name, entry in found.files.items()}
    return Published(
        manifest, own, run, iteration, options, placeless, origin, attempt, source, made_at, sizes, parts, window
    )


def require_free(item: Item, published: Published | None) -> None:
    """Refuse an output that holds something, unless that is this manifest's own."""
    if not (published and published.own) and not publisher_of(item.output).holds_only_leftovers():
        whose = f"was made by {published.manifest}" if published else "exists, and has no receipt of this manifest"
        raise Refusal(item.output, f"this output {whose}", "Move it away, or choose another `output`.")


@dataclass(frozen=True)
class Damage:
    """Where an output's names and sizes are not its receipt's."""

    missing: tuple[str, ...] = ()
    cut_short: tuple[str, ...] = ()
    edited: tuple[str, ...] = ()
    """Files whose other size looks like somebody's work. We never convert over those."""

    def __str__(self) -> str:
        kinds = {"missing": self.missing, "cut short": self.cut_short, "edited": self.edited}
        found = "; ".join(f"{kind}: {some(names, 3)}" for kind, names in kinds.items() if names)
        return f"the output is not as it was written ({found})" if found else ""


@caching()
def _damage(output: Location, published: Published) -> Damage:
    def size(name: str) -> int | None:
        found = storage.status(named_by(output / receipt.NAME, name))
        return found.st_size if found and stat.S_ISREG(found.st_mode) else None

    if isinstance(output, Url):
        storage.names(output)  # one listing answers for all the files
    names = list(published.sizes)
    missing, cut_short, edited = list[str](), list[str](), list[str]()
    for name, now in zip(names, overlapped(size, names), strict=True):
        if now is None:
            missing.append(name)
        elif now != published.sizes[name]:
            is_cut = not now or (contents.holds_weights(name) and now < published.sizes[name])
            (cut_short if is_cut else edited).append(name)
    return Damage(tuple(missing), tuple(cut_short), tuple(edited))


def set_aside(output: Location, damage: Damage, attempt: str) -> None:
    """Files that are cut short are not the ones that we wrote, so they are moved out of the way and not deleted."""
    if isinstance(output, Url):  # no crash cuts an object short, so the job refuses it as edited
        return
    place = output.with_name(f"{output.name}.kept-{attempt[:8]}")
    for name in damage.cut_short:
        storage.make_folder((place / name).parent)
        with suppress(FileNotFoundError):  # another task of the same array was quicker
            storage.rename(output / name, place / name)
            log.warning("%s: %s was cut short, and is now in %s", output, name, place)


@dataclass(frozen=True)
class Freshness:
    """How an item's source and output stand to what was made, or tried, before."""

    record: Record
    """With what has just been proved."""
    known: SaveDigest | None
    """An earlier sighting of the source that there is now."""
    damage: Damage
    saved_again: bool = False
    other_options: bool = False
    other_iteration: object = None
    """That of a fixed output, if it is not the item's."""
    forced: bool = False
    gained: tuple[str, ...] = ()
    """The files that the source did not have when it was converted."""

    @property
    def fault(self) -> str:
        """Why the output must not be used as it is, or nothing. An output outlives its source."""
        if str(self.damage):
            return str(self.damage)
        if self.gained:
            return f"the source has gained {some(self.gained, 3)}"
        if self.saved_again:
            return "the source was saved again"
        return "the options changed" if self.other_options else ""

    @property
    def stale(self) -> str:
        """Why the output should be made again, or nothing."""
        if self.other_iteration is not None and not self.fault:
            return f"the output is of iteration {self.other_iteration}"
        return self.fault or ("`redo` asked for it" if self.forced else "")


def standing(
    item: Item,
    save: Save | None,
    published: Published | None,
    record: Record,
    origin_now: Callable[[Variant], str] = contents.of_folders,
) -> Freshness:
    same_iteration = published if published and published.iteration == item.iteration else None
    known = None
    gained = contents.gained(save, same_iteration.parts) if save and same_iteration else []
    if save and save.has_weights and not gained:
        earlier = dict.fromkeys([same_iteration.source if same_iteration else None, record.source])
        known = next((seen for seen in earlier if seen and seen.is_of(save, record.proof)), None)
        proof = known.proof(save) if known else record.proof
        record = record if proof == record.proof else replace(record, proof=proof)
    found = Freshness(record, known, _damage(item.output, published) if published else Damage())
    if not same_iteration:
        return replace(found, other_iteration=published.iteration) if published else found
    if not (save and save.finished):
        return found
    same_options = _has_same_options(item.variant, same_iteration, record, origin_now)
    if same_options and same_iteration.options != item.variant.digest:
        record = replace(record, same_options=digest([item.variant.digest, same_iteration.options]))
    return replace(
        found,
        record=record,
        saved_again=known != same_iteration.source or windows.saved_again(save, same_iteration.window),
        gained=tuple(gained),
        other_options=not same_options,
        forced=record.forced and same_iteration.attempt != record.attempt,
    )


def _has_same_options(
    variant: Variant, published: Published, record: Record, origin_now: Callable[[Variant], str]
) -> bool:
    """An origin that was moved is the same origin."""
    if published.options == variant.digest or record.same_options == digest([variant.digest, published.options]):
        return True
    return (
        bool(published.origin) and published.placeless == variant.placeless and published.origin == origin_now(variant)
    )
