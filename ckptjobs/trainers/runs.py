"""A training run's folder: which saves it has, which are finished, and which one the user means."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ckptjobs import storage
from ckptjobs.core import exits
from ckptjobs.core.cached import cached_property
from ckptjobs.core.errors import Refusal, some
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.location import Location, absolute
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers import registry
from ckptjobs.trainers.registry import TRAINERS
from ckptjobs.trainers.save import TRACKER, Save, megatron_folder, order, tracker_text
from ckptjobs.trainers.trainer import Checkpoint, Trainer


def iteration_of(name: str) -> Iteration | None:
    """The iteration that a save's name gives, if it gives one."""
    if name == "release":
        return "release"
    for trainer in TRAINERS:
        for pattern in trainer.save_names:
            if match := re.fullmatch(pattern, name):
                return int(match[1])
    return None


def _iteration_inside(home: Location) -> Iteration | None:
    """A run's folder holds logs, weights and other people's folders too, and those are not looked into."""
    if home.suffix[1:].isalpha() and home.suffix != ".ckpt":
        return None
    found = (trainer.iteration_inside(home) for trainer in TRAINERS)
    try:
        return next((iteration for iteration in found if iteration is not None), None)
    except OSError as error:
        if not exits.is_the_users_to_mend(error):
            raise
        return None


def _modified(path: Location) -> int:
    status = storage.status(path)
    return status.st_mtime_ns if status else 0


class _Run:
    """A folder, seen as a run. It may be none."""

    def __init__(self, root: Location) -> None:
        self.root = root

    @cached_property
    def names(self) -> list[str]:
        return storage.names(self.root)

    @cached_property
    def tracker(self) -> Location | None:
        names = dict.fromkeys([TRACKER, *(name for trainer in TRAINERS for name in trainer.trackers)])
        return next(filter(storage.is_file, (self.root / name for name in names)), None)

    @cached_property
    def _tracker_text(self) -> str | None:
        if self.tracker:
            return tracker_text(self.tracker)
        for link in (self.root / name for trainer in TRAINERS for name in trainer.links):
            name = storage.link_name(link)
            if name is not None and storage.exists(link):
                return name if name in self.names else None
        return None

    @cached_property
    def tracked(self) -> Iteration | None:
        """The iteration that the tracker names. None if there is no tracker, or if its save does not say."""
        text = self._tracker_text
        if text is None:
            return None
        iteration = iteration_of(text)
        if iteration is None and text in self.names:
            return _iteration_inside(self.root / text)
        if iteration is None:
            fix = f"Write a save's name or number into it, or pass --iteration. {self._listing}"
            raise Refusal(self.tracker or self.root, f"this tracker holds {text!r}, which is no iteration", fix)
        return iteration

    @cached_property
    def homes(self) -> dict[Iteration, Location]:
        """Each iteration's folder or file, oldest first.

        Of several for one iteration, the tracker's counts, else one with the number in its name, else the newest.
        """
        numbered: dict[Iteration, list[Location]] = {}
        others: dict[Iteration, list[Location]] = {}
        for name, iteration in zip(self.names, overlapped(self._iteration_at, self.names), strict=True):
            if iteration is not None:
                kind = numbered if iteration_of(name) is not None or name == self._tracker_text else others
                kind.setdefault(iteration, []).append(self.root / name)
        found = others | numbered
        return {iteration: self._best(found[iteration]) for iteration in sorted(found, key=order)}

    def _iteration_at(self, name: str) -> Iteration | None:
        iteration = iteration_of(name)
        if iteration is None:
            return _iteration_inside(self.root / name)
        return iteration if "." in name or storage.is_dir(self.root / name) else None

    @property
    def _listing(self) -> str:
        names = some(home.name for home in reversed(self.homes.values()))
        return f"The iterations here are {some(reversed(self.homes))} ({names})." if names else "There is none here."

    def _best(self, homes: Sequence[Location]) -> Location:
        if len(homes) == 1:
            return homes[0]
        return max(homes, key=lambda home: (home.name == self._tracker_text, _modified(home)))

    def saves(self) -> list[Save]:
        found, previous = [], None
        for iteration, home in self.homes.items():
            found.append(Save(TRAINERS, home, iteration, self.root, self.is_ahead(iteration), previous))
            previous = home
        return found

    def is_ahead(self, iteration: Iteration) -> bool:
        return self.tracked is not None and order(iteration) > order(self.tracked)

    def save_at(self, iteration: Iteration | None) -> Save:
        """That iteration, else the tracker's, else the newest that is finished."""
        there = self._listing
        wanted = self.tracked if iteration is None else iteration
        if wanted is None and self._tracker_text:  # its reader says best what is wrong with it
            return Save(TRAINERS, self.root / self._tracker_text)
        if wanted is None:
            newest = next((save for save in reversed(self.saves()) if save.finished), None)
            if newest is None:
                raise Refusal(self.root, "no save is finished", f"Wait for one, or pass --iteration. {there}")
            return newest
        if wanted in self.homes:
            return Save(TRAINERS, self.homes[wanted], wanted, self.root)
        if iteration is not None:
            cause = f"--iteration asks for {wanted}, but there is no such save"
        else:
            cause = f"its tracker names {self._tracker_text}, but there is no such save"
        if self.tracker and self.tracker.name == TRACKER:
            cause += f" ({megatron_folder(wanted)})"
        raise Refusal(self.root, cause, f"Choose one with --iteration. {there}")


def saves(root: Location) -> list[Save]:
    """The saves in a run's folder, oldest first. Empty if the folder is no run."""
    return _Run(root).saves()


def _home_of(path: Location) -> Location:
    home = absolute(path)
    return home.parent if any(home.name in trainer.model_folders for trainer in TRAINERS) else home


def iteration_by_name(path: Location) -> Iteration | None:
    """That of the save which a path names, or whose model folder it names, if the path itself says."""
    return iteration_of(_home_of(path).name)


def at(path: Location) -> Save:
    """The save that a path names directly: an iteration's folder or file, a part of one, or anything else."""
    home = _home_of(path)
    iteration = iteration_of(home.name)
    if iteration is None:  # it may be a link, such as `LATEST`
        iteration = iteration_of(storage.link_name(home) or "")
    if iteration is None:
        iteration = _iteration_inside(home)
    if iteration is None and home.suffix:  # a file of a save
        home = home.parent
        iteration = iteration_of(home.name)
    if iteration is None:
        return Save(TRAINERS, path)
    save = Save(TRAINERS, path, iteration, home.parent)
    try:
        return replace(save, ahead=_Run(home.parent).is_ahead(iteration))
    except (Refusal, PermissionError):  # the user has chosen already, so the run's folder is in nobody's way
        return save


def choose(path: Location, iteration: Iteration | None = None) -> Save:
    """The save that the user means: one of a run's if `path` is a run, and else `path` itself."""
    if not storage.exists(path):
        raise Refusal(path, "there is no such folder", "Name the checkpoint's folder.")
    direct, run = at(path), _Run(path)
    if iteration is None and run.tracker is None and direct.finished:
        return direct
    if len(run.homes) == 1 and direct.iteration is not None and iteration in (None, direct.iteration):
        is_run = not direct.finished  # a Trainer's `checkpoint-20` holds DeepSpeed's `latest` and one tag
    elif run.homes:
        is_run = run.tracker is not None or iteration in run.homes or not direct.finished
    else:
        is_run = TRACKER in run.names and not direct.finished
    if is_run:
        return run.save_at(iteration)
    if iteration not in (None, direct.iteration):
        what = "no run's folder" if direct.iteration is None else f"iteration {direct.iteration}"
        cause = f"this is {what}, so it has no iteration {iteration}"
        raise Refusal(path, cause, "Name the run, or leave out --iteration.")
    return direct


def _recognised(path: Location, iteration: Iteration | None, accepted: Sequence[Trainer]) -> tuple[Trainer, Save]:
    save = choose(path, iteration)
    _ = save.source  # taken before anything is read, so that a later save shows as a change
    trainer = registry.trainer_of(save, accepted)
    if trainer.needs_tracker and iteration is None and save.home != path and not _Run(path).tracker:
        cause = f"it has no `{trainer.trackers[0]}`, which names the finished iteration"
        raise Refusal(path, cause, f"Pass --iteration. The iterations here are {some(reversed(_Run(path).homes))}.")
    return trainer, save


def choose_for(trainer: Trainer, path: Location, iteration: Iteration | None) -> Save:
    """For a job that reads one trainer's files itself. Another trainer's save is refused."""
    return _recognised(path, iteration, [trainer])[1]


def open_for_job(
    path: Location, iteration: Iteration | None, accepted: Sequence[Trainer] = ()
) -> tuple[Trainer, Checkpoint]:
    """Choose, recognise and read. `accepted` are the trainers that the job reads, if not all."""
    trainer, save = _recognised(path, iteration, accepted)
    return trainer, trainer.read(save)


def open_any(path: Location, iteration: Iteration | None = None) -> tuple[Trainer, Checkpoint]:
    """For a tool, which writes nothing, and so may take the newest save of a run that has lost its tracker."""
    save = choose(path, iteration)
    trainer = registry.trainer_of(save)
    return trainer, trainer.read(save)
