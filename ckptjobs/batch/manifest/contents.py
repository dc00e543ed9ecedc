"""Knowing a save or an origin again by what it holds, after `touch`, `tar` or a copy has changed its times.

A digest is an outline, which is quick and tells nearly all different folders apart, and after a colon the proof that
they are the same: every weight file's checksum, or the CRC-32s that its writer stored.
"""

import re
import stat
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from xxhash import xxh3_128_hexdigest

from ckptjobs import storage
from ckptjobs.batch.manifest import Variant, digest
from ckptjobs.core import exits
from ckptjobs.engine import receipt
from ckptjobs.formats import zip_sums
from ckptjobs.hf.file_names import WEIGHT_SUFFIXES
from ckptjobs.storage.location import Location, Url
from ckptjobs.storage.objects import caching
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers import runs
from ckptjobs.trainers.save import Save

_NUMBER = re.compile("[0-9]+")
_SMALL = 256 << 10
_SAMPLE = 16 << 10
_DEEPEST = 4  # a universal checkpoint has TAG/zero/PARAMETER/fp32.pt
_TAKE_WEIGHTS = {"fill_from_origin", "lora"}

_Files = dict[str, tuple[Location, int]]
"""Each file's name in its folder -> its path and size."""


@dataclass(frozen=True)
class SaveDigest:
    """A save as it was once seen."""

    fingerprint: str
    contents: str = ""
    """Empty if that is not known, as in the first release's receipts."""
    saved_at: float | None = None

    def proof(self, save: Save) -> str:
        """Says that the save, with the times that it has now, was found to be this one."""
        return digest([save.mark, self.contents]) if self.contents else ""

    def is_of(self, save: Save, proof: str) -> bool:
        """Nothing is read while the ledger's `proof` holds, or where there is none and the fingerprint is the same."""
        if not self.contents:
            return self.fingerprint == save.fingerprint
        if proof == self.proof(save) or (not proof and self.fingerprint == save.fingerprint):
            return True
        outline, _, rest = self.contents.partition(":")
        return _of_save(save, whole=False) == outline and (not rest or _of_save(save, whole=True) == self.contents)


def sight(save: Save, *, whole: bool, known: SaveDigest | None = None) -> SaveDigest:
    """`known` is an earlier sighting of this very save, which knows better than the files when it was saved."""
    seen = SaveDigest(save.fingerprint, "", known.saved_at if known and known.saved_at else save.saved_at)
    if known and known.contents and (":" in known.contents or not whole):
        return replace(seen, contents=known.contents)
    return replace(seen, contents=_of_save(save, whole))


def parts(save: Save) -> dict[str, int]:
    """How many files of each name the save has, with `#` for a number, so that a thousand ranks are one entry."""
    return dict(Counter(_NUMBER.sub("#", name) for name in save.parts))


def gained(save: Save, before: Mapping[str, int] | None) -> list[str]:
    """What has been added since `parts` gave this. To delete the optimizer's files is no change."""
    return [] if before is None else [name for name, count in parts(save).items() if count > before.get(name, 0)]


def sample(save: Save) -> str:
    """A digest of one weight file's name and size, and after a colon one of some of its bytes."""
    path = save.first_weights
    found = storage.status(path) if path else None
    if not (path and found):
        return ""
    size, checksum = _samples(path, found.st_size)
    return f"{digest(['' if save.is_file else path.name, size])[:8]}:{checksum[:16]}"


def is_rewrite(sample: str, earlier: str) -> bool:
    """A file of another size may be a copy that is not finished."""
    return sample != earlier and sample.partition(":")[0] == earlier.partition(":")[0]


def of_folders(variant: Variant) -> str:
    """Of the origin and the other inputs that options name. Its weights count in full only if the output gets some."""
    whole = bool(_TAKE_WEIGHTS & variant.options.keys())
    found = {name: _of_folder(path, whole) for name, path in variant.folders.items()}
    return digest(found) if all(found.values()) else ""


def _of_folder(path: Location, whole: bool) -> str:
    return _digest(lambda: _files(path, lambda name: not name.startswith("."), lambda name: False), whole)


def _of_save(save: Save, whole: bool) -> str:
    def is_part(name: str) -> bool:
        """A model's folder may hold the saves of its training."""
        is_another_save = save.root is None and runs.iteration_of(name) is not None and not save.is_own_folder(name)
        return not name.startswith(".") and not is_another_save

    return _digest(lambda: _files(save.folder, save.identifies, is_part), whole)


def _files(path: Location, counts: Callable[[str], bool], enters: Callable[[str], bool], depth: int = 0) -> _Files:
    names = storage.names(path)
    if not names:
        lone = storage.status(path)
        return {"": (path, lone.st_size)} if lone and stat.S_ISREG(lone.st_mode) else {}
    if depth and receipt.NAME in names:  # an output that was put inside its source
        return {}

    def entry(name: str) -> _Files:
        found = storage.status(path / name)
        if found and stat.S_ISDIR(found.st_mode) and depth < _DEEPEST and enters(name):
            return {f"{name}/{inner}": file for inner, file in _files(path / name, counts, enters, depth + 1).items()}
        return {name: (path / name, found.st_size)} if found and stat.S_ISREG(found.st_mode) and counts(name) else {}

    return {name: file for files in overlapped(entry, names) for name, file in files.items()}


@caching()
def _digest(listing: Callable[[], _Files], whole: bool) -> str:
    """Empty if there is nothing to go by. A file that we may not read is for the job to refuse, should it need it."""
    try:
        files = listing()
        outline = digest(dict(zip(files, overlapped(_outline, files.values()), strict=True)))
        if not whole:
            return outline if files else ""
        large = [path for path, size in files.values() if _is_large(path, size)]
        return f"{outline}:{digest(overlapped(_checksum, large))}" if files else ""
    except OSError as error:
        if not exits.is_user_error(error):
            raise
        return ""


def holds_weights(name: str) -> bool:
    return name.rpartition(".")[2] in WEIGHT_SUFFIXES


def _is_large(path: Location, size: int) -> bool:
    return size > _SMALL and holds_weights(path.name)


def _samples(path: Location, size: int) -> tuple[int, str]:
    if size <= _SMALL:
        return size, xxh3_128_hexdigest(storage.read_bytes(path, size))
    samples = (storage.read_bytes(path, _SAMPLE, start=start) for start in (0, size // 2, size - _SAMPLE))
    return size, xxh3_128_hexdigest(b"".join(samples))


def _outline(file: tuple[Location, int]) -> tuple[int, str]:
    path, size = file
    return _samples(path, size) if size <= _SMALL or _is_large(path, size) else (size, receipt.file_checksum(path))


def _checksum(path: Location) -> str:
    if isinstance(path, Url):  # its ETag stands for its content, and saves a download
        found = storage.status(path)
        return str(found and found.st_ino)
    return storage.retried(lambda: zip_sums.digest(path)) or receipt.file_checksum(path)
