"""A training run's folder: which saves it has, which are finished, and which one the user means."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace

from ckptjobs import storage
from ckptjobs.core import exits
from ckptjobs.core.cached import cached_property
from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.core.options import BestOrFinal
from ckptjobs.engine.receipt import Iteration
from ckptjobs.formats import torch_file
from ckptjobs.storage.location import Location, absolute
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers import registry, trainer_state
from ckptjobs.trainers.registry import TRAINERS
from ckptjobs.trainers.same_weights import same_weights
from ckptjobs.trainers.save import TRACKER, Save, megatron_folder, order, tracker_text
from ckptjobs.trainers.trainer import Checkpoint, Trainer

WRITTEN_WITHIN = 3600
"""A save that is not whole, and that nothing has written to for so many seconds, is damaged."""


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
        if not exits.is_user_error(error):
            raise
        return None


def _modified(path: Location) -> int:
    status = storage.status(path)
    return status.st_mtime_ns if status else 0


def last_written(home: Location) -> float:
    """When anything was last written to a save, in seconds."""
    paths = [home, *(home / name for name in storage.entries_under(home))] if storage.is_dir(home) else [home]
    return max(overlapped(_modified, paths)) / 1e9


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
    def _entries(self) -> dict[Iteration, list[Location]]:
        """Each iteration's folders or files, oldest iteration first."""
        found: dict[Iteration, list[Location]] = {}
        for name, iteration in zip(self.names, overlapped(self._iteration_at, self.names), strict=True):
            if iteration is not None:
                found.setdefault(iteration, []).append(self.root / name)
        return {iteration: self._ranked(found[iteration]) for iteration in sorted(found, key=order)}

    @cached_property
    def homes(self) -> dict[Iteration, Location]:
        """The model at the top is among them if the Trainer says that it came after all its saves."""
        found = {iteration: homes[0] for iteration, homes in self._entries.items()}
        if found and trainer_state.NAME in self.names and not self.tracker:
            state = trainer_state.read(self.root)
            if state and state.step and state.step > max(map(order, found)) and self.top.finished:
                found[state.step] = self.root
        return found

    @cached_property
    def top(self) -> Save:
        """The folder itself, where the Trainer's `save_model()` leaves a model."""
        return Save(TRAINERS, self.root)

    def _iteration_at(self, name: str) -> Iteration | None:
        iteration = iteration_of(name)
        if iteration is None:
            return _iteration_inside(self.root / name)
        return iteration if "." in name or storage.is_dir(self.root / name) else None

    @property
    def _listing(self) -> str:
        names = some(home.name for home in reversed(self.homes.values()))
        return f"The iterations here are {some(reversed(self.homes))} ({names})." if names else "There is none here."

    def _ranked(self, homes: list[Location]) -> list[Location]:
        """The tracker's alone, if it is among them. Else the first stands for the others, if they hold its weights."""
        if len(homes) == 1:
            return homes
        tracked = [home for home in homes if home.name == self._tracker_text]
        return tracked or sorted(homes, key=lambda home: (iteration_of(home.name) is None, -_modified(home)))

    def _save(self, iteration: Iteration, ahead: bool = False, previous: Location | None = None) -> Save:
        if self.homes[iteration] == self.root:
            return replace(self.top, iteration=iteration)
        home, *twins = self._entries[iteration]
        return Save(TRAINERS, home, iteration, self.root, ahead, previous, tuple(twins))

    def saves(self) -> list[Save]:
        found, previous = [], None
        for iteration, home in self.homes.items():
            found.append(self._save(iteration, self.is_ahead(iteration), previous))
            previous = home
        return found

    def cut_short_without_number(self) -> list[Location]:
        """Such as Lightning's `last.ckpt`, whose step can then not be read."""
        known = {home.name for homes in self._entries.values() for home in homes}
        paths = [self.root / name for name in self.names if name.endswith(".ckpt") and name not in known]
        return [path for path in paths if storage.is_file(path) and torch_file.is_cut_short(path)]

    def _newest_finished(self) -> Save:
        later: list[Save] = []
        for newest in reversed(self.saves()):
            if newest.finished:
                break
            later.append(newest)
        else:
            raise Refusal(self.root, "no save is finished", f"Wait for one, or pass --iteration. {self._listing}")
        begun = [*(save.home for save in later if save.is_begun), *self.cut_short_without_number()]
        if damaged := [home.name for home in begun if time.time() - last_written(home) > WRITTEN_WITHIN]:
            cause = f"its newest save is cut short, and is no longer being written: {some(damaged)}"
            raise Refusal(self.root, cause, f"Restore it, or pass --iteration {newest.iteration} for the one before.")
        if passed := dict.fromkeys(home.name for home in (*begun, *(save.home for save in later))):
            log.info("%s: taking %s, because these are unfinished: %s", self.root, newest.home.name, some(passed))
        return newest

    def is_ahead(self, iteration: Iteration) -> bool:
        return self.tracked is not None and order(iteration) > order(self.tracked)

    def save_at(self, iteration: Iteration | None) -> Save:
        """That iteration, else the tracker's, else the newest that is finished."""
        there = self._listing
        wanted = self.tracked if iteration is None else iteration
        if wanted is None and self._tracker_text:  # its reader says best what is wrong with it
            return Save(TRAINERS, self.root / self._tracker_text)
        if wanted is None:
            return self._newest_finished()
        if wanted in self.homes:
            return self._save(wanted)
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


def tracked(root: Location) -> Iteration | None:
    """The iteration that a run's tracker names, if it has one."""
    return _Run(root).tracked


def cut_short_without_number(root: Location) -> list[Location]:
    return _Run(root).cut_short_without_number()


def best_or_final(root: Location, word: BestOrFinal, known: Sequence[Save]) -> Save:
    """`known` are the run's saves, oldest first."""
    find = trainer_state.best if word == "best" else trainer_state.final
    return find(Save(TRAINERS, root), [save for save in known if save.finished])


def require_no_twin(save: Save) -> None:
    """Refuse an iteration that a run has twice, with different weights."""
    twins = [home for home in save.twins if storage.real(home) != storage.real(save.home)]
    if others := [home.name for home in twins if not same_weights(save, replace(save, home=home))]:
        cause = (
            f"it has several saves of iteration {save.iteration} that differ: {some(sorted([save.home.name, *others]))}"
        )
        raise Refusal(save.home.parent, cause, "Name one of them as the input, or move the others away.")


def require_one_newest(root: Location) -> None:
    """Refuse a model at the top of a run that is neither its newest save nor known to have come later."""
    run = _Run(root)
    if run.tracker or not run.top.finished:
        return
    newest = next((save for save in reversed(run.saves()) if save.finished), None)
    if newest and newest.home != root and not same_weights(run.top, newest):
        cause = f"it holds two models that differ: one at its top, and its newest save, {newest.home.name}"
        fix = (
            f"Pass --iteration {newest.iteration} for that save, or --iteration final for the model that training "
            "ended with; a manifest has `iterations` for this. Or move the model at the top to a folder of its own."
        )
        raise Refusal(root, cause, fix)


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


def choose(path: Location, iteration: Iteration | BestOrFinal | None = None) -> Save:
    """The save that the user means: one of a run's if `path` is a run, and else `path` itself."""
    path = storage.followed(path)
    if not storage.exists(path):
        raise Refusal(path, "there is no such folder", "Name the checkpoint's folder.")
    if iteration == "best" or iteration == "final":
        save = best_or_final(path, iteration, saves(path))
    else:
        save = _numbered_or_newest(path, iteration)
    require_no_twin(save)
    return save


def _numbered_or_newest(path: Location, iteration: Iteration | None) -> Save:
    direct, run = at(path), _Run(path)
    if iteration is None and run.tracker is None and direct.finished:
        if direct.iteration is None:
            require_one_newest(path)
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


def _recognised(
    path: Location, iteration: Iteration | BestOrFinal | None, accepted: Sequence[Trainer]
) -> tuple[Trainer, Save]:
    path = storage.followed(path)
    save = choose(path, iteration)
    _ = save.source  # taken before anything is read, so that a later save shows as a change
    trainer = registry.trainer_of(save, accepted)
    if trainer.needs_tracker and iteration is None and save.home != path and not _Run(path).tracker:
        cause = f"it has no `{trainer.trackers[0]}`, which names the finished iteration"
        raise Refusal(path, cause, f"Pass --iteration. The iterations here are {some(reversed(_Run(path).homes))}.")
    return trainer, save


def choose_for(trainer: Trainer, path: Location, iteration: Iteration | BestOrFinal | None) -> Save:
    """For a job that reads one trainer's files itself. Another trainer's save is refused."""
    return _recognised(path, iteration, [trainer])[1]


def open_for_job(
    path: Location, iteration: Iteration | BestOrFinal | None, accepted: Sequence[Trainer] = ()
) -> tuple[Trainer, Checkpoint]:
    """Choose, recognise and read. `accepted` are the trainers that the job reads, if not all."""
    trainer, save = _recognised(path, iteration, accepted)
    return trainer, trainer.read(save)


def open_any(path: Location, iteration: Iteration | BestOrFinal | None = None) -> tuple[Trainer, Checkpoint]:
    """For a tool, which writes nothing, and so may take the newest save of a run that has lost its tracker."""
    save = choose(path, iteration)
    trainer = registry.trainer_of(save)
    return trainer, trainer.read(save)
