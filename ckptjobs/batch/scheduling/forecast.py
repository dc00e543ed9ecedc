"""`--dry-run`: each run's newest item planned for real, and the space that the outputs will take."""

import os
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ckptjobs import jobs, storage
from ckptjobs.batch.ledger import Ledger, provenance
from ckptjobs.batch.manifest import Manifest, Run, items
from ckptjobs.batch.manifest.items import Key
from ckptjobs.batch.scheduling import rounds, submission
from ckptjobs.batch.status import notices, report, survey
from ckptjobs.batch.status.item_status import ItemStatus
from ckptjobs.batch.status.survey import Survey
from ckptjobs.batch.task import container, hooks
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal, Stopped, in_units, log
from ckptjobs.engine.execute import Context
from ckptjobs.engine.plan import Plan
from ckptjobs.storage.streams import overlapped

_Series = tuple[str, int | None]


@dataclass
class Forecast:
    survey: Survey
    due: Sequence[ItemStatus]
    sizes: dict[_Series, int] = field(default_factory=dict)
    """Of one output, where the plan could be made."""
    status: int = exits.DONE

    def try_out(self, runs: Iterable[Run]) -> None:
        """What is wrong with one run does not hide what is wrong with the next."""
        due = {row.item.key for row in self.due}
        newest = {row.item.series: row for row in self.survey.rows if row.item.key in due or _stands_for_its_run(row)}
        for run in runs:
            self._attempt(run.name, partial(_require_programs, run))
            rows = [newest.get((run.name, variant.target_tp)) for variant in run.variants]
            for row in filter(None, rows):
                self._attempt(str(row.item), partial(self._plan, row, row.item.key in due))
            if not any(rows) and not run.finished:
                self._attempt(run.name, partial(_require_folders, run))

    def _attempt(self, name: str, work: Callable[[], None]) -> None:
        status, message = exits.outcome(work)
        if status > exits.REFUSED:
            raise Stopped(status - 128)
        if message:
            log.error("%s: %s", name, message)
        self.status = max(self.status, status)

    def _plan(self, row: ItemStatus, is_due: bool) -> None:
        """An output that is to stay as it is, such as one with results added, is not in the way."""
        item, kind = row.item, jobs.options_of(row.item.run.job)
        if row.awaits or not row.has_source:  # its source is still to be written, or only its `after` is left
            return
        assert row.save
        output = item.output
        if row.published and (not is_due or row.standing.damage.cut_short or not row.standing.stale):
            output = output.with_name(f"{output.name}.{uuid.uuid4().hex[:8]}")
        else:
            provenance.require_free(item, row.published)
        values = {**item.variant.options, **{name: str(path) for name, path in item.variant.folders.items()}}
        values |= {"input_dir": row.save.home, "output_dir": output, "force": bool(row.published)}
        values |= item.save_options(row.save)
        plans: list[Plan] = []
        jobs.run(item.run.job, kind.of(values | {"dry_run": True}), Context(tell=log.debug, foreseen=plans.append))
        self.sizes[item.series] = sum(file.size for plan in plans for file in plan.files)

    def lines(self, idle: str) -> list[str]:
        here = os.getcwd()
        heading = ["item", "state", "source size", "output size", "output"]
        found = [report.table([heading, *self._items(here)]) if self.due else idle]
        found += [f"{row.item}: `keep` would delete {row.item.output}" for row in self.survey.rows if row.surplus]
        steady = list(filter(None, map(self._steady_state, notices.series_of(self.survey.rows))))
        if steady:
            heading = ["run", "each output", "outputs", "steady state", "grows by"]
            found += ["", report.table([heading, *(line for line, _ in steady)])]
            written = sum(self.sizes.get(row.item.series, 0) for row in self.due)
            kept = sum(size for _, size in steady)
            found += ["", f"total: {in_units(written)} to write, and {in_units(kept)} kept"]
        return found + self._space()

    def _items(self, here: str) -> list[list[object]]:
        def line(row: ItemStatus) -> list[object]:
            size = self.sizes.get(row.item.series)
            source = in_units(storage.size_under(row.save.folder) if row.save else 0)
            return [row.item, row.state, source, size and in_units(size), report.shortened(row.item.output, here)]

        return overlapped(line, self.due)

    def _steady_state(self, series: Sequence[ItemStatus]) -> tuple[list[object], int] | None:
        """A line of the table, and the bytes that stay once `keep` is full."""
        item, size = series[0].item, self.sizes.get(series[0].item.series)
        if size is None:
            return None
        run, each = item.run, in_units(size)
        staying = [row for row in series if row.state not in ("pruned", "missed") and not row.surplus]
        if not run.output.uses("iteration"):
            count, growth = 1, ""
        elif not run.keep:
            count, growth = len(staying), "" if isinstance(run.iterations, frozenset) else f"{each} with each output"
        else:
            every, iterations = run.keep.every, [row.item.iteration for row in staying]
            milestones = [at for at in iterations if at == "release" or (every and at % every == 0)]
            count, growth = run.keep.last + len(milestones), f"{each} every {every} iterations" if every else ""
        name = items.name_of((run.name, None, item.variant.target_tp))
        return [name, each, count, in_units(count * size), growth], count * size

    def _space(self) -> list[str]:
        """For each file system. `keep` deletes before anything is submitted, which makes room."""
        places: dict[int, Path] = {}
        needed: Counter[int] = Counter()
        due = {row.item.key for row in self.due}
        for series in notices.series_of(self.survey.rows):
            output = series[-1].item.output
            if not isinstance(output, Path):
                continue
            folder = next(filter(storage.exists, output.parents))
            device = storage.retried(folder.stat).st_dev
            places.setdefault(device, folder)
            needed[device] += self.sizes.get(series[0].item.series, 0) * _new_outputs(series, due)
            needed[device] -= sum(sum(row.published.sizes.values()) for row in series if row.surplus and row.published)
        found = []
        for device, folder in places.items():
            usage = shutil.disk_usage(folder)
            found.append(f"free: {in_units(usage.free) if usage.total else 'not told'} in {folder}")
            if usage.total and needed[device] > usage.free:
                cause = f"the outputs need {in_units(needed[device])}, and {in_units(usage.free)} is free"
                log.error("%s: %s.\nFree some space, or lower `keep`.", folder, cause)
                self.status = max(self.status, exits.FAILED)
        return found


def dry_run(manifest: Manifest, only: str | None, retry: bool, on_slurm: bool) -> int:
    """Print the forecast, and give the exit status."""
    seen = survey.take(Ledger(manifest), only)
    due = seen.due(retry)
    forecast = Forecast(seen, [*due, *seen.followers(due)])
    names = seen.runs if only is None else seen.names_for(only)
    forecast.try_out(one.run for name, one in seen.runs.items() if name in names)
    print("\n".join(forecast.lines(idle="nothing to submit" if on_slurm else "nothing to convert")))
    for script in submission.scripts(manifest, forecast.due) if on_slurm else ():
        print(f"\n{script}")
    report.complain(seen)
    of_runs = {notice.verdict.state for notice in seen.notices if notice.alarming}
    return max(forecast.status, rounds.exit_status(of_runs))


def _new_outputs(series: Sequence[ItemStatus], due: Container[Key]) -> int:
    """An output that is replaced takes twice its size for a while, one at a time at best."""
    rows = [row for row in series if row.item.key in due]
    fresh = [row for row in rows if not row.published]
    return len(fresh) + (1 if len(fresh) < len(rows) else 0)


def _stands_for_its_run(row: ItemStatus) -> bool:
    """It is not due, but planning it shows whether the run's next save will convert."""
    return row.has_source and not (row.superseded or row.skipped or row.state == "pruned")


def _require_programs(run: Run) -> None:
    for key, command in (("after", run.after), ("on_failure", run.on_failure)):
        hooks.require_runnable(key, command, run)
    if run.container:
        container.require_image(run.container)


def _require_folders(run: Run) -> None:
    """What can be told of a run that has no save to plan yet."""
    for option, folder in run.variants[0].folders.items():
        if not storage.exists(folder):
            name = jobs.options_of(run.job).spellings()[option]
            raise Refusal(folder, "there is no such file or folder", f"Check `{name}` in the run's `options`.")
