"""Carrying out a plan: the checks, the copy and the publishing that every job shares."""

import errno
import gc
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from ckptjobs.core import VERSION, engine, replace, staging
from ckptjobs.core.errors import Busy, Refusal, in_units, log
from ckptjobs.core.options import JobOptions, flag
from ckptjobs.core.plan import Plan, Unit
from ckptjobs.core.progress import progress
from ckptjobs.core.receipt import Receipt
from ckptjobs.core.sources import SourceFile, require_unchanged, watching


@dataclass(frozen=True)
class Context:
    """What a manifest adds to a job."""

    share: tuple[int, int] | None = None
    """(task, tasks): write only this task's units and publish nothing. A later run without it publishes."""
    batch: Mapping[str, object] | None = None
    """Goes into the receipt."""
    before_publishing: Callable[[Path], None] | None = None
    """Sees the whole new output, receipt and all, in its staging folder. If it raises, nothing is published."""


def _size(unit: Unit) -> int:
    return sum(file.size for file in unit)


def share_of(units: Sequence[Unit], task: int, tasks: int) -> list[Unit]:
    """Deal the units, largest first, each to the task that has the fewest bytes so far."""
    loads, mine = [0] * tasks, []
    for unit in sorted(units, key=_size, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += _size(unit)
        if lightest == task:
            mine.append(unit)
    return mine


@contextmanager
def _blaming_changes(inputs: Sequence[SourceFile]) -> Iterator[None]:
    """A source that changes under us looks damaged or missing. Report the change, which is the cause."""
    try:
        yield
    except Busy:
        raise
    except (Refusal, OSError):
        require_unchanged(inputs)
        raise


@contextmanager
def _without_collection() -> Iterator[None]:
    """Planning makes millions of small objects and frees none; collecting among them would triple its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _require_space(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and needed > usage.free:  # some network file systems report no size at all
        cause = f"the output needs {in_units(needed)} more, and {in_units(usage.free)} is free"
        raise OSError(errno.ENOSPC, cause, str(folder))


def execute(
    job: str,
    options: JobOptions,
    make_plan: Callable[[], Plan],
    context: Context,
    own_work: Callable[[], None] = lambda: None,
) -> Receipt | None:
    """Plan, check, write and publish. Gives the receipt, or None where nothing was published.

    `own_work` is what a job does besides writing. It runs once all checks have passed, and never in a dry run.
    """
    began = time.monotonic()
    given: Path | None = getattr(options, options.output_field)
    output = given and given.resolve()
    if output and not options.dry_run:
        staging.heal(output)
    with watching() as inputs, _blaming_changes(inputs), _without_collection():
        plan = make_plan()
    if output is None:
        if not options.dry_run:
            with _blaming_changes(inputs):
                own_work()
        return None
    sources = [getattr(options, options.input_field), *plan.other_inputs]
    total = sum(map(_size, plan.units))

    def require_room() -> None:
        replace.require_apart(output, [*sources, *(file.path for file in inputs)])
        replace.require_replaceable(
            output,
            force=getattr(options, options.force_field),
            flag=flag(options.force_field),
            names=(file.name for file in plan.files),
            patterns=plan.replaces,
            sources=sources,
        )

    require_room()
    if options.dry_run:
        for file in plan.files:
            print(f"{in_units(file.size):>10}  {file.name}")
        print(f"{in_units(total):>10}  would be written to {given} ({total} bytes)")
        return None

    identity = [VERSION, job, options.recorded(), [(file.name, file.size) for file in plan.files]]
    identity.append(sorted({(str(file.path), file.size, file.mtime) for file in inputs}))
    key = xxh3_64_hexdigest(json.dumps(identity).encode())
    with staging.staged(output, key, context.share) as stage, _blaming_changes(inputs):
        require_room()  # a rival may have published while we waited for the claim
        mine = share_of(plan.units, *context.share) if context.share else plan.units
        left = [unit for unit in mine if stage.checksums(unit) is None]
        needed = sum(map(_size, left))
        if len(left) < len(mine):
            log.info("%s: resuming, with %d of %d units finished", given, len(mine) - len(left), len(mine))
        _require_space(output.parent, needed)
        own_work()
        with progress(job, needed) as advance:
            engine.write(left, stage, options.workers or engine.default_workers(), advance)
        require_unchanged(inputs)
        if context.share:
            return None
        files = {
            file.name: {"size": file.size, "xxh128": checksum}
            for unit in plan.units
            for file, checksum in zip(unit, stage.checksums(unit) or (), strict=True)
        }
        receipt = Receipt(job, options.recorded(), plan.source, files, plan.details, context.batch)
        receipt.write(stage.new)
        if context.before_publishing:
            context.before_publishing(stage.new)
        require_room()
        stage.publish()
    log.info("%s: wrote %s in %d files in %.1f s", given, in_units(total), len(files), time.monotonic() - began)
    if plan.advice:
        print(plan.advice)
    return receipt
