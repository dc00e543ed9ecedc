"""Carrying out a plan: the checks, the copy and the publishing that every job shares."""

import errno
import gc
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ckptjobs import storage
from ckptjobs.core import VERSION
from ckptjobs.core.errors import Busy, Refusal, in_units, log
from ckptjobs.core.options import JobOptions, flag
from ckptjobs.engine import copier, receipt, replace, staging
from ckptjobs.engine.left_behind import left_behind
from ckptjobs.engine.non_finite import NonFinite
from ckptjobs.engine.plan import Plan, Unit, unit_size
from ckptjobs.engine.progress import progress
from ckptjobs.engine.receipt import Receipt
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile, require_unchanged, watching
from ckptjobs.storage.streams import overlapped


@dataclass(frozen=True)
class Context:
    """What a manifest, or a caller in Python, adds to a job."""

    share: tuple[int, int] | None = None
    """(task, tasks): write only this task's units and publish nothing. A later run without it publishes."""
    batch: Mapping[str, object] | None = None
    """Goes into the receipt."""
    before_publishing: Callable[[Location], None] | None = None
    """Sees the whole new output, receipt and all, in its staging folder. If it raises, nothing is published."""
    tell: Callable[[str], None] = print
    """Takes what the job has to say to its user, such as the flags to train with."""
    foreseen: Callable[[Plan], None] = lambda plan: None
    """Takes the plan of a dry run, once all checks have passed."""


def share_of(units: Sequence[Unit], task: int, tasks: int) -> list[Unit]:
    """Deal the units, largest first, each to the task that has the fewest bytes so far."""
    loads, mine = [0] * tasks, set()
    for unit in sorted(units, key=unit_size, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += unit_size(unit)
        if lightest == task:
            mine.add(unit[0].name)
    return [unit for unit in units if unit[0].name in mine]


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
        if not gc.get_freeze_count():  # this makes them old, so that no search of the young ones meets them
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()


def _require_space(folder: Location, needed: int) -> None:
    usage = storage.retried(lambda: shutil.disk_usage(folder))
    if usage.total and needed > usage.free:  # some network file systems report no size at all
        cause = f"the output needs {in_units(needed)} more, and {in_units(usage.free)} is free"
        raise OSError(errno.ENOSPC, cause, str(folder))


def _listing(plan: Plan, output: Location) -> str:
    lines = [f"{in_units(file.size):>10}  {file.name}" for file in plan.files]
    total = sum(map(unit_size, plan.units))
    return "\n".join([*lines, f"{in_units(total):>10}  would be written to {output} ({total} bytes)"])


def _resume_key(job: str, options: JobOptions, plan: Plan, inputs: Sequence[SourceFile]) -> str:
    """Finished files are taken over only from a job with the same key."""
    outputs = [(file.name, file.size) for file in plan.files]
    sources = sorted({(str(file.path), file.size, file.mtime) for file in inputs})
    return xxh3_64_hexdigest(json.dumps([VERSION, job, options.recorded(), outputs, sources]).encode())


def _unfinished(units: Sequence[Unit], stage: staging.Staging, output: Location) -> list[Unit]:
    if not stage.has_finished_units():
        return list(units)
    left = [unit for unit, found in zip(units, overlapped(stage.checksums, units), strict=True) if found is None]
    if len(left) < len(units):
        log.info("%s: resuming, with %d of %d units finished", output, len(units) - len(left), len(units))
    return left


def _written_files(plan: Plan, stage: staging.Staging) -> dict[str, dict[str, Any]]:
    def entries(unit: Unit) -> list[tuple[str, dict[str, Any]]]:
        checksums = stage.checksums(unit)
        if checksums is None:
            raise OSError(errno.EIO, "this file vanished after it was written", str(stage.new / unit[0].name))
        return [
            (file.name, receipt.file_entry(stage.new / file.name, file.size, checksum))
            for file, checksum in zip(unit, checksums, strict=True)
        ]

    return dict(chain.from_iterable(overlapped(entries, plan.units)))


def _replacement(output: Location, options: JobOptions, plan: Plan) -> replace.Replacement:
    return replace.Replacement(
        output,
        force=getattr(options, options.force_field),
        flag=flag(options.force_field),
        names={file.name for file in plan.files},
        patterns=plan.replaces,
        sources=[getattr(options, options.input_field), *plan.other_inputs],
    )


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
    output: Location | None = getattr(options, options.output_field)
    if output and not options.dry_run:
        staging.heal(storage.real(output))
    with watching() as inputs, _blaming_changes(inputs), _without_collection():
        plan = make_plan()
    if output is None:
        if not options.dry_run:
            with _blaming_changes(inputs):
                own_work()
        return None

    replacement = _replacement(storage.real(output), options, plan)
    replace.require_apart(replacement.output, [*replacement.sources, *(file.path for file in inputs)])
    replacement.require_allowed()
    if options.dry_run:
        context.foreseen(plan)
        context.tell(_listing(plan, output))
        return None

    key = _resume_key(job, options, plan, inputs)
    with staging.staged(replacement.output, key, context.share) as stage, _blaming_changes(inputs):
        replacement.require_allowed()  # a rival may have published while we waited for the claim
        mine = share_of(plan.units, *context.share) if context.share else plan.units
        left = _unfinished(mine, stage, output)
        needed = sum(map(unit_size, left))
        _require_space(replacement.output.parent, needed)
        own_work()
        non_finite = None if options.allow_non_finite else NonFinite()
        with progress(job, needed) as advance:
            copier.write(left, stage, options.workers or copier.default_workers(), advance, non_finite)
        if non_finite:
            non_finite.require_none(plan.source.path)
        require_unchanged(inputs)
        if context.share:
            return None
        files = _written_files(plan, stage)
        model_folder = Path(plan.source.path)
        unread = left_behind(plan.home or model_folder, model_folder, (file.path for file in inputs))
        details = plan.account | ({"left_behind": unread} if unread else {})
        made = Receipt(job, options.published(), plan.source, files, details, context.batch)
        made.write(stage.new)
        if context.before_publishing:
            context.before_publishing(stage.new)
        replacement.require_allowed()  # so that the output is seldom moved aside only to be put back
        stage.publish(replacement.deletable)
    total = in_units(sum(map(unit_size, plan.units)))
    log.info("%s: wrote %s in %d files in %.1f s", output, total, len(made.files), time.monotonic() - began)
    if plan.advice:
        context.tell(plan.advice)
    return made
