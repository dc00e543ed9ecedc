"""A training run's folder: which iterations it has, which are finished, and which one is meant.

Only names and file times are looked at, so this is cheap enough to ask about thousands of iterations.
"""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from ckptjobs.core import storage
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.receipt import Iteration, Source

TRACKER = "latest_checkpointed_iteration.txt"
SAT_TRACKER = "latest"

_ITERATION_FOLDER = re.compile(r"(?:iter_|step[-_]|global_step_?|checkpoint[-_])?([0-9]{1,18})|release")
_MODEL_FOLDERS = ("model", "actor", "pytorch_model_fsdp_0")  # slime, verl, accelerate
_DCP_INDEX = re.compile(r"(__[0-9]+)?\.metadata")
_RANK_OR_SHARD = re.compile(
    r"mp_rank_[0-9_]+(model_states\.pt)?|model_world_size_.*\.pt|.*\.safetensors|pytorch_model.*\.bin"
)
_VERL_RANK = re.compile(r"model_world_size_([0-9]+)_rank_[0-9]+\.pt")


def iteration_of(name: str) -> Iteration | None:
    """The iteration that a folder's name gives, if it gives one."""
    match = _ITERATION_FOLDER.fullmatch(name)
    return None if not match else "release" if match[1] is None else int(match[1])


def order(iteration: Iteration | None) -> int:
    """A sort key. `release` is where training starts from."""
    return iteration if isinstance(iteration, int) else -1


def megatron_folder(iteration: Iteration) -> str:
    return iteration if iteration == "release" else f"iter_{iteration:07d}"


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


@dataclass(frozen=True)
class Save:
    """One saved checkpoint, finished or not."""

    home: Path
    """The iteration's folder, or whichever folder the user named."""
    iteration: Iteration | None = None
    root: Path | None = None
    """The run's folder, where the tracker lies, if `home` is an iteration of a run."""
    ahead: bool = False
    """The run's tracker has not reached this iteration."""

    @cached_property
    def folder(self) -> Path:
        """Where the model's files are: `home`, or the subfolder in which the trainer puts them."""
        inside = (self.home / name for name in _MODEL_FOLDERS if name in self._names_at_home)
        own = any(map(_DCP_INDEX.fullmatch, self._names_at_home))
        return self.home if own else next(filter(Path.is_dir, inside), self.home)

    @cached_property
    def _names_at_home(self) -> list[str]:
        return _names(self.home)

    @cached_property
    def names(self) -> list[str]:
        """What `folder` holds."""
        return self._names_at_home if self.folder == self.home else _names(self.folder)

    @cached_property
    def _witnesses(self) -> list[str]:
        """The files that every save writes anew: DCP's index, which comes last, or else each rank's file."""
        indexes = [name for name in self.names if _DCP_INDEX.fullmatch(name)]
        if indexes or any(name.endswith(".distcp") for name in self.names):
            return indexes
        found = []
        for name in filter(_RANK_OR_SHARD.fullmatch, self.names):
            inside = [] if "." in name else _names(self.folder / name)
            found += [name] if "." in name else [f"{name}/{file}" for file in inside if file.startswith("model_")]
        return found

    @property
    def finished(self) -> bool:
        """Whether the trainer is done with this save, as far as names can show."""
        ranks = [int(match[1]) for match in map(_VERL_RANK.fullmatch, self.names) if match]
        return bool(self._witnesses) and not self.ahead and len(ranks) >= max(ranks, default=0)

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the iteration is saved again. It survives a move, and a copy that keeps file times."""
        facts = []
        for name in self._witnesses:
            try:
                status = os.stat(os.path.join(self.folder, name))
            except FileNotFoundError:
                continue
            facts.append((name, status.st_size, status.st_mtime_ns))
        return xxh3_64_hexdigest(ascii(facts).encode())

    @cached_property
    def saved_at(self) -> float | None:
        """When the trainer wrote it, by the files that make its fingerprint."""
        found = (storage.status(self.folder / name) for name in self._witnesses)
        return max((file.st_mtime for file in found if file), default=None)

    def source(self) -> Source:
        """For the receipt. Ask before reading the checkpoint, so that a later save shows as a change."""
        return Source(os.path.abspath(self.folder), self.iteration, self.fingerprint)


def tracked(root: Path) -> Iteration | None:
    """The iteration that the run's tracker names, or None if it has no tracker."""
    for tracker in (root / TRACKER, root / SAT_TRACKER):
        if tracker.is_file():
            with open(tracker, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(100).strip()
            if (iteration := iteration_of(text)) is None:
                fix = "Write the iteration's number or `release` into it, or pass --iteration."
                raise Refusal(tracker, f"this tracker holds {text!r}, which is no iteration", fix)
            return iteration
    return None


def _iteration_folders(root: Path) -> dict[Iteration, Path]:
    found = ((iteration_of(name), root / name) for name in _names(root))
    return {iteration: path for iteration, path in found if iteration is not None and path.is_dir()}


def _is_ahead(iteration: Iteration | None, latest: Iteration | None) -> bool:
    return latest is not None and order(iteration) > order(latest)


def saves(root: Path) -> list[Save]:
    """The iterations in a run's folder, oldest first. Empty if the folder is no run."""
    folders = _iteration_folders(root)
    latest = tracked(root) if folders else None
    return [Save(folders[at], at, root, _is_ahead(at, latest)) for at in sorted(folders, key=order)]


def at(path: Path) -> Save:
    """The save that a path names directly: an iteration's folder, its model folder, or any other folder."""
    whole = Path(os.path.abspath(path))
    home = whole.parent if whole.name in _MODEL_FOLDERS else whole
    iteration = iteration_of(home.name)
    if iteration is None:
        return Save(path)
    try:
        latest = tracked(home.parent)
    except Refusal:  # the user has chosen already, so a spoilt tracker is in nobody's way
        latest = None
    return Save(path, iteration, home.parent, _is_ahead(iteration, latest))


def choose(path: Path, iteration: Iteration | None = None, *, tracker: str | None = None) -> Save:
    """The save that the user means: `iteration` or the tracker's if `path` is a run, and else `path` itself.

    A run without a tracker gives its newest finished save, unless the trainer always writes the named `tracker`.
    """
    if not path.is_dir():
        raise Refusal(
            path, "this is a file" if path.exists() else "there is no such folder", "Name the checkpoint's folder."
        )
    direct, folders = at(path), _iteration_folders(path)
    is_run = (path / TRACKER).exists() or (folders and (iteration in folders or (path / SAT_TRACKER).exists()))
    if (direct.finished and not (is_run and folders)) or not (is_run or folders):
        if iteration not in (None, direct.iteration):
            cause = (
                f"this is iteration {direct.iteration}" if direct.iteration is not None else "this is no run's folder"
            )
            raise Refusal(
                path, f"{cause}, so it has no iteration {iteration}", "Name the run, or leave out --iteration."
            )
        return direct
    there = f"The iterations here are {some(sorted(folders, key=order, reverse=True)) or 'none'}."
    wanted = tracked(path) if iteration is None else iteration
    if wanted is None:
        whole = [save for save in saves(path) if save.finished]
        if tracker or not whole:
            cause = f"it has no `{tracker}`, which names the finished iteration" if tracker else "no save is finished"
            raise Refusal(path, cause, f"Pass --iteration. {there}")
        return whole[-1]
    if wanted not in folders:
        asker = "its tracker names" if iteration is None else "--iteration asks for"
        name = str(wanted) if tracker == SAT_TRACKER else megatron_folder(wanted)
        raise Refusal(path, f"{asker} {wanted}, but there is no folder {name}", f"Choose one with --iteration. {there}")
    return Save(folders[wanted], wanted, path)
