"""One save on disk. Little but names and file times is looked at, so thousands of saves can be asked about."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol

from xxhash import xxh3_64_hexdigest

from ckptjobs import storage
from ckptjobs.core.cached import cached_property
from ckptjobs.engine.receipt import Iteration, Source
from ckptjobs.formats import dcp
from ckptjobs.storage.location import Location, absolute
from ckptjobs.storage.store import Status
from ckptjobs.storage.streams import overlapped

TRACKER = "latest_checkpointed_iteration.txt"
"""The file in which Megatron, and the trainers that follow it, name a run's newest finished save."""
LATEST = "latest"
"""The same for DeepSpeed and SAT."""


def order(iteration: Iteration | None) -> int:
    """A sort key. `release` is where training starts from."""
    return iteration if isinstance(iteration, int) else -1


def megatron_folder(iteration: Iteration) -> str:
    return iteration if iteration == "release" else f"iter_{iteration:07d}"


def tracker_text(tracker: Location) -> str:
    return storage.read_bytes(tracker, 300).decode("utf-8-sig", "replace").strip()


class SaveRules(Protocol):
    """The part of a `Trainer` that a save asks about its files."""

    save_names: tuple[str, ...]
    model_folders: tuple[str, ...]

    def weight_files(self, save: "Save") -> list[str]: ...

    def is_writing(self, save: "Save") -> bool: ...

    def __hash__(self) -> int: ...


@cache
def _any_of(trainers: tuple[SaveRules, ...], *kinds: str) -> re.Pattern[str]:
    """Trainers leave each other's files in their saves, so all of them are asked."""
    patterns = (pattern for trainer in trainers for kind in kinds for pattern in getattr(trainer, kind))
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


@dataclass(frozen=True)
class Save:
    """One saved checkpoint, finished or not. `runs` makes these."""

    trainers: Sequence[SaveRules] = field(repr=False, compare=False)
    home: Location
    """The iteration's folder or file, or whichever the user named."""
    iteration: Iteration | None = None
    root: Location | None = None
    """The run's folder, where the tracker lies, if `home` is an iteration of a run."""
    ahead: bool = False
    """The run's tracker has not reached this iteration."""
    previous: Location | None = None
    """The run's save before this one."""
    twins: tuple[Location, ...] = ()
    """The run's other saves of this iteration."""

    @cached_property
    def names_at_home(self) -> list[str]:
        return storage.names(self.home)

    @cached_property
    def is_file(self) -> bool:
        return not self.names_at_home and storage.is_file(self.home)

    @cached_property
    def folder(self) -> Location:
        """Where the model is: `home`, or the subfolder in which the trainer puts it."""
        if dcp.index_names(self.names_at_home):
            return self.home
        for trainer in self.trainers:
            for name in trainer.model_folders:
                if name in self.names_at_home and storage.is_dir(self.home / name):
                    return self.home / name
        return self.home

    @cached_property
    def names(self) -> list[str]:
        """What `folder` holds."""
        return self.names_at_home if self.folder == self.home else storage.names(self.folder)

    @property
    def is_part(self) -> bool:
        """The user named a part of the iteration, such as one model's folder."""
        return self.root is not None and absolute(self.home).parent != absolute(self.root)

    @property
    def surroundings(self) -> list[Location]:
        """The folders of this save, innermost first, in which its trainer may have left a config."""
        folders = [self.folder, self.home, *([absolute(self.home).parent] if self.is_part else [])]
        return list(dict.fromkeys(folders))

    @cached_property
    def _witnesses(self) -> list[str]:
        """The files that every save writes anew: DCP's index, which comes last, or else those with the weights."""
        if self.is_file:
            return [""]
        if dcp.is_among(self.names):
            return dcp.index_names(self.names)
        return sorted({name for trainer in self.trainers for name in trainer.weight_files(self)})

    def identifies(self, name: str) -> bool:
        """Whether a file with this name, in `folder` or below it, is one by which the save is known again."""
        return bool(_any_of(tuple(self.trainers), "tensor_files", "index_files").fullmatch(name))

    def is_own_folder(self, name: str) -> bool:
        """Whether this subfolder is a part of the save, though it may be named as a save is."""
        return any(witness.startswith(f"{name}/") for witness in self._witnesses)

    @property
    def first_weights(self) -> Location | None:
        """One file with weights, and the same one in each save of a run."""
        is_dcp = not self.is_file and dcp.is_among(self.names)
        names = [name for name in self.names if name.endswith(".distcp")] if is_dcp else self._witnesses
        return self.folder / names[0] if names else None

    @cached_property
    def parts(self) -> list[str]:
        """The names of the files that count, wherever in the save they are. A save that gains one has changed."""
        trainers, listed = tuple(self.trainers), {self.home: self.names_at_home, self.folder: self.names}
        is_part = _any_of(trainers, "tensor_files", "index_files", "side_files").fullmatch
        is_folder = _any_of(trainers, "part_folders").fullmatch
        inner = {folder / name for folder, names in listed.items() for name in names if is_folder(name)}
        inner |= {(self.folder / name).parent for name in self._witnesses if "/" in name}
        listings = [*listed.values(), *(overlapped(storage.names, sorted(inner)) if inner else ())]
        return [name for names in listings for name in names if is_part(name)]

    @property
    def has_weights(self) -> bool:
        return bool(self._witnesses)

    @property
    def is_begun(self) -> bool:
        """Some of its weights have been written."""
        return self.has_weights or dcp.is_among(self.names)

    @cached_property
    def finished(self) -> bool:
        """Whether the trainer is done with this save."""
        if self.ahead or not self.has_weights:
            return False
        return not any(trainer.is_writing(self) for trainer in self.trainers)

    @cached_property
    def _statuses(self) -> dict[str, Status]:
        found = overlapped(storage.status, [self.folder / name for name in self._witnesses])
        return {name: status for name, status in zip(self._witnesses, found, strict=True) if status}

    @property
    def _sizes_and_times(self) -> list[tuple[str, int, int]]:
        return [(name, status.st_size, status.st_mtime_ns) for name, status in self._statuses.items()]

    @property
    def mark(self) -> tuple[str, list[int]]:
        """The fingerprint with the change times, which no program can set back, and which no copy keeps."""
        return self.fingerprint, [status.st_ctime_ns for status in self._statuses.values()]

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the iteration is saved again. It survives a move, and a copy that keeps file times."""
        return xxh3_64_hexdigest(ascii(self._sizes_and_times).encode())

    @property
    def saved_at(self) -> float | None:
        """When the trainer wrote it, in seconds."""
        return max((nanoseconds / 1e9 for _, _, nanoseconds in self._sizes_and_times), default=None)

    @cached_property
    def source(self) -> Source:
        """For the receipt."""
        return Source(str(absolute(self.folder)), self.iteration, self.fingerprint)
