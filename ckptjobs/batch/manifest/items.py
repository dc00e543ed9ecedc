"""From a run and the folders on disk to items: one for each iteration and target degree."""

import os
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ckptjobs import jobs, storage
from ckptjobs.batch.manifest import Run, Variant, digest, windows
from ckptjobs.core import exits
from ckptjobs.core.cached import cached_property
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.location import Location, Url, located, normal, under
from ckptjobs.storage.objects import caching
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers import runs, trainer_state
from ckptjobs.trainers.save import Save, order

MOST_ITEMS = 100_000

Key = tuple[str, Iteration, int | None]
"""An item's run, iteration and target degree."""


@dataclass(frozen=True)
class Item:
    run: Run
    variant: Variant
    iteration: Iteration

    @property
    def key(self) -> Key:
        return self.run.name, self.iteration, self.variant.target_tp

    @property
    def series(self) -> tuple[str, int | None]:
        """The run and the degree. `keep` and the order of `after` apply to each series by itself."""
        return self.run.name, self.variant.target_tp

    def __str__(self) -> str:
        return name_of(self.key)

    @property
    def placeholders(self) -> dict[str, object]:
        return dict(zip(("run", "iteration", "target_tp"), self.key, strict=True))

    @cached_property
    def spelt_output(self) -> str:
        return self.run.output.fill(self.placeholders)

    @cached_property
    def output(self) -> Location:
        return under(self.run.manifest.parent, self.spelt_output)

    @property
    def results(self) -> Location:
        """Where evaluations write. ckptjobs never deletes it."""
        return self.output.with_name(f"{self.output.name}.results")

    @property
    def link(self) -> Location | None:
        return under(self.run.manifest.parent, self.run.link.fill(self.placeholders)) if self.run.link else None

    @property
    def run_folder(self) -> Location:
        return input_root(self.run)

    def locate(self) -> Save | None:
        """The item's source as it is now, finished or not."""
        if self.run.input.uses("iteration"):
            return _named(input_of(self.run, self.iteration))
        return sources(self.run).get(self.iteration)

    def save_options(self, save: Save) -> dict[str, object]:
        """What a job must be told besides the save's folder: the final model may lie at the top, above other saves."""
        return {"iteration": "final"} if "final" in self.run.words and save.home == self.run_folder else {}

    def basis(self, save: Save | None) -> str:
        """A digest of all that a user would change to fix a refusal or a failure."""
        folders = [*self.variant.folders.values(), self.output, *([save.folder] if save else [])]
        looks = map(_look, folders)
        return digest([save and save.fingerprint, self.variant.digest, self.variant.options, self._blocks(), *looks])

    def settings(self) -> str:
        """`basis` without the source, and without file times."""
        looks = [_look(folder)[1] for folder in (*self.variant.folders.values(), self.output)]
        sizes = [
            {name: file and file[0] for name, file in look.items()} if isinstance(look, dict) else look
            for look in looks
        ]
        return digest([self.variant.digest, self.variant.options, self._blocks(), sizes])

    def _blocks(self) -> list[object]:
        return [block and block.model_dump() for block in (self.run.slurm, self.run.container, self.run.verify)]


def name_of(key: tuple[str, Iteration | None, int | None]) -> str:
    run, iteration, target_tp = key
    return run + ("" if iteration is None else f" {iteration}") + (f" tp{target_tp}" if target_tp else "")


def _look(folder: Location) -> list[object]:
    """Stored digests are made of this, so its form must stay."""
    try:
        if isinstance(folder, Url):
            with caching():
                return [folder, {name: _look_at_file(folder / name) for name in storage.names(folder)}]
        paths = [folder] if storage.is_file(folder) else storage.retried(lambda: list(folder.iterdir()))
        return [folder, {path.name: _look_at_file(path) for path in paths}]
    except OSError as error:
        if not exits.is_user_error(error):
            raise
        return [folder, error.errno]
    except Refusal as refusal:
        return [folder, refusal.cause]


def _look_at_file(path: Location) -> tuple[int, int, int] | None:
    found = storage.status(path)
    return (found.st_size, found.st_mtime_ns, found.st_mode) if found and stat.S_ISREG(found.st_mode) else None


def input_of(run: Run, iteration: Iteration = "release") -> Location:
    return under(run.manifest.parent, run.input.fill({"run": run.name, "iteration": iteration}))


def input_root(run: Run) -> Location:
    """The folder that holds all the run's saves."""
    if run.input.uses("iteration"):
        return run.input.parent(run.manifest.parent, {"run": run.name})
    return input_of(run)


def _named(path: Location) -> Save | None:
    """The checkpoint in a folder that stands for one. Megatron's and SAT's have a tracker and an iteration inside."""
    path = storage.followed(path)
    save = runs.at(path)
    if save.has_weights:
        return save
    for inner in reversed(runs.saves(path)):
        if inner.finished:
            return inner
    return save if storage.exists(path) else None


@caching()
def sources(run: Run) -> dict[Iteration, Save]:
    """The run's saves. A lone checkpoint with no number in its name counts as the iteration `release`."""
    root = storage.followed(input_root(run))
    if not storage.exists(root):
        hint = " A `*` finds runs only together with {run}." if "*" in str(root) else ""
        raise Refusal(root, "there is no such folder", f"Check the `input` of the run {run.name!r}.{hint}")
    if run.input.uses("iteration"):
        paths = {at: input_of(run, at) for at in run.input.iterations(run.manifest.parent, {"run": run.name})}
        return dict(zip(paths, overlapped(lambda path: _named(path) or runs.at(path), paths.values()), strict=True))
    saves = runs.saves(root)
    if run.words:
        return {save.iteration: save for save in saves if save.iteration is not None} | _by_word(run, saves)
    if not saves or jobs.options_of(run.job).reads_a_model:
        lone = runs.at(root)
        if lone.finished or lone.iteration is not None:
            iteration = runs.iteration_by_name(input_root(run))
            return {"release" if iteration is None else iteration: lone}
    return {save.iteration: save for save in saves if save.iteration is not None}


def _by_word(run: Run, saves: list[Save]) -> dict[Iteration, Save]:
    """The best and the final save, once there are such."""
    found: dict[Iteration, Save] = {}
    for word in run.words:
        with suppress(trainer_state.NotYet):
            save = runs.best_or_final(input_root(run), word, saves)
            found["release" if save.iteration is None else save.iteration] = save
    return found


def tracked(run: Run) -> int | None:
    """The iteration that the run's tracker names. A tracker that cannot be read shows no rollback."""
    with suppress(Refusal):
        iteration = runs.tracked(input_root(run))
        return iteration if isinstance(iteration, int) else None
    return None


def selected(run: Run, saves: Mapping[Iteration, Save]) -> set[Iteration]:
    """What the manifest asks for today."""
    in_order = [saves[at] for at in sorted(saves, key=order)]
    return {at for at in _listed(run, saves) if at not in saves or windows.is_full(run, in_order, saves[at])}


def _listed(run: Run, saves: Mapping[Iteration, Save]) -> set[Iteration]:
    """`latest` is the newest finished save, and those in progress after it."""
    if isinstance(run.iterations, frozenset):
        return {*run.iterations, *(_by_word(run, runs.saves(input_root(run))) if run.words and saves else ())}
    if run.iterations != "latest":
        return set(admitted(run, saves))
    chosen: set[Iteration] = set()
    for iteration in sorted(saves, key=order, reverse=True):
        if saves[iteration].finished:
            return {iteration, *chosen} if run.output.uses("iteration") else {iteration}
        chosen.add(iteration)
    return chosen if run.output.uses("iteration") else set(sorted(chosen, key=order)[-1:])


def admitted(run: Run, iterations: Iterable[Iteration]) -> list[Iteration]:
    """Those that the manifest could have asked for on some day."""
    return [at for at in iterations if run.words or isinstance(run.iterations, str) or at in run.iterations]


def require_own_outputs(items: Collection[Item]) -> None:
    owners: dict[str, Item] = {}
    for item in items:
        other = owners.setdefault(normal(item.output), item)
        if other is not item:
            cause = f"the items {other} (line {other.run.line}) and {item} have one output, {item.output}"
            raise item.run.refuse(cause, "Put {run}, {iteration} and {target_tp} into `output` until they differ.")
    for folder, item in {os.path.dirname(output): item for output, item in owners.items()}.items():
        above = [str(path) for path in (folder, *located(folder).parents)]
        outer = next((owners[path] for path in above if path in owners), None)
        if outer:
            cause = f"the output of {item} is inside that of {outer} (line {outer.run.line}), {outer.output}"
            raise item.run.refuse(cause, "Give them separate folders.")
