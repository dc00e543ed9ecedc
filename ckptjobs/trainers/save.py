"""One save on disk. Little but names and file times is looked at, so thousands of saves can be asked about."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    def surroundings(self) -> list[Location]:
        """The folders of this save, innermost first, in which its trainer may have left a config."""
        folders = [self.folder, self.home]
        parent = absolute(self.home).parent
        if self.root and parent != absolute(self.root):  # the user named a part of the iteration
            folders.append(parent)
        return list(dict.fromkeys(folders))

    @cached_property
    def _witnesses(self) -> list[str]:
        """The files that every save writes anew: DCP's index, which comes last, or else those with the weights."""
        if self.is_file:
            return [""]
        if dcp.is_among(self.names):
            return dcp.index_names(self.names)
        return sorted({name for trainer in self.trainers for name in trainer.weight_files(self)})

    @property
    def has_weights(self) -> bool:
        return bool(self._witnesses)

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
