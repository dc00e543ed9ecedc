"""Runs whose `input` is another run's `output` or `link`: which comes first, and which items wait for which."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ckptjobs.batch.manifest import Run, items
from ckptjobs.batch.manifest.items import Key
from ckptjobs.batch.manifest.template import Template
from ckptjobs.batch.status.item_status import LIVE, ItemStatus
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.location import normal, under
from ckptjobs.trainers import runs as training_runs
from ckptjobs.trainers.save import order

_ANY = 7  # stands for every iteration where two patterns are compared


@dataclass(frozen=True)
class Upstream:
    """The outputs that a run reads."""

    run: Run
    target_tp: int | None
    each: bool = False
    """Each of its iterations is one of the reading run's. Otherwise the input is one folder."""
    only: int | None = None
    """The iteration whose folder that is, unless it is whichever is the newest."""

    def path(self, template: Template, iteration: int = _ANY) -> str:
        values = {"run": self.run.name, "iteration": iteration, "target_tp": self.target_tp}
        return normal(under(self.run.manifest.parent, template.fill(values)))


def _in_a_folder_of_outputs(path: str, by_folder: Mapping[str, list[Upstream]]) -> Upstream | None:
    """The input is the folder that holds one run's outputs, or it is one of those outputs."""
    writers = by_folder.get(path, [])
    if len(writers) == 1:
        (writer,) = writers
        is_own_input = normal(items.input_root(writer.run)) == path
        if not is_own_input and training_runs.iteration_of(os.path.basename(writer.path(writer.run.output))) == _ANY:
            return writer
    for writer in by_folder.get(os.path.dirname(path), []):
        for number in map(int, re.findall("[0-9]{1,18}", os.path.basename(path))):
            if writer.path(writer.run.output, number) == path:
                return replace(writer, each=False, only=number)
    return None


def upstreams(runs: Sequence[Run]) -> dict[str, Upstream]:
    """By the name of the run that reads them."""
    by_path: dict[tuple[str, bool], Upstream] = {}
    by_folder: dict[str, list[Upstream]] = {}
    for run in runs:
        for variant in run.variants:
            writer = Upstream(run, variant.target_tp, each=run.output.uses("iteration"))
            by_path[writer.path(run.output), writer.each] = writer
            if writer.each:
                by_folder.setdefault(os.path.dirname(writer.path(run.output)), []).append(writer)
            if run.link:
                by_path[writer.path(run.link), False] = replace(writer, each=False)
    found = {}
    for run in runs:
        path, is_pattern = normal(items.input_of(run, _ANY)), run.input.uses("iteration")
        upstream = by_path.get((path, is_pattern))
        if upstream is None and not is_pattern:
            upstream = _in_a_folder_of_outputs(path, by_folder)
        if upstream:
            found[run.name] = upstream
    return found


def depths(chained: Mapping[str, Upstream]) -> dict[str, int]:
    """How many runs come before each that reads another. A ring is refused."""
    found = {}
    for name in chained:
        line = [name]
        while line[-1] in chained:
            before = chained[line[-1]].run
            if before.name in line:
                ring = ", which reads ".join([*line[line.index(before.name) :], before.name])
                cause = f"these runs read each other's outputs in a ring: {ring}"
                raise before.refuse(cause, "Let one of them read a trainer's saves.")
            line.append(before.name)
        found[name] = len(line) - 1
    return found


def _is_coming(row: ItemStatus) -> bool:
    """A job is about to write its output."""
    if row.superseded or (row.published and not row.standing.stale and not row.awaits):
        return False
    return row.state in LIVE or row.due(retry=False) or (row.awaits is not None and not row.displaced)


def awaited(run: Run, upstream: Upstream, rows: Sequence[ItemStatus]) -> dict[Iteration, Key]:
    """The run's iterations whose sources are about to be written -> the item that writes each. `rows` are upstream."""
    series = [row for row in rows if row.item.variant.target_tp == upstream.target_tp]
    coming = [row for row in series if _is_coming(row) and upstream.only in (None, row.item.iteration)]
    if upstream.each:
        return {row.item.iteration: row.item.key for row in coming}
    made = [order(row.item.iteration) for row in series if row.is_sound and not row.is_maybe_left_behind]
    if not coming or (upstream.only is None and order(coming[-1].item.iteration) < max(made, default=-1)):
        return {}
    iteration = training_runs.iteration_by_name(items.input_of(run))
    return {"release" if iteration is None else iteration: coming[-1].item.key}


def unread(chained: Mapping[str, Upstream], by_run: Mapping[str, Sequence[ItemStatus]]) -> Iterator[tuple[Key, str]]:
    """The items whose outputs another run still needs, each with that run's name."""
    for name, upstream in chained.items():
        for row in by_run[name] if upstream.each else ():
            if not (row.state in ("done", "pruned") or row.skipped or row.surplus or row.superseded):
                yield (upstream.run.name, row.item.iteration, upstream.target_tp), name
