"""Carrying out a plan: the checks, the copy and the publishing that every job shares."""

import gc
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from xxhash import xxh3_64_hexdigest

from ckptjobs import storage
from ckptjobs.core import VERSION
from ckptjobs.core.errors import Busy, Refusal, in_units, log
from ckptjobs.core.options import JobOptions
from ckptjobs.engine import copier, replace
from ckptjobs.engine.left_behind import left_behind
from ckptjobs.engine.non_finite import NonFinite
from ckptjobs.engine.plan import Plan, Unit, unit_size
from ckptjobs.engine.progress import progress
from ckptjobs.engine.publisher import Check
from ckptjobs.engine.publishers import publisher_of
from ckptjobs.engine.receipt import Receipt
from ckptjobs.storage.location import Location, Url, located
from ckptjobs.storage.sources import SourceFile, require_unchanged, watching


@dataclass(frozen=True)
class Context:
    """What a manifest, or a caller in Python, adds to a job."""

    share: tuple[int, int] | None = None
    """(task, tasks): write only this task's units and publish nothing. A later run without it publishes."""
    batch: Mapping[str, object] | None = None
    """Goes into the receipt."""
    before_publishing: Check | None = None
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


def _listing(plan: Plan, output: Location) -> str:
    lines = [f"{in_units(file.size):>10}  {file.name}" for file in plan.files]
    total = sum(map(unit_size, plan.units))
    overview = [plan.overview(), "The files:"] if plan.overview else []
    return "\n".join([*overview, *lines, f"{in_units(total):>10}  would be written to {output} ({total} bytes)"])


def _resume_key(job: str, options: JobOptions, plan: Plan, inputs: Sequence[SourceFile]) -> str:
    """Finished files are taken over only from a job with the same key."""
    outputs = [(file.name, file.size) for file in plan.files]
    sources = sorted({(str(file.path), file.size, file.seen.st_mtime_ns) for file in inputs})
    return xxh3_64_hexdigest(json.dumps([VERSION, job, options.recorded(), outputs, sources]).encode())


def _replacement(output: Location, options: JobOptions, plan: Plan) -> replace.Replacement:
    return replace.Replacement(
        output,
        force=dict(options)["force"],
        flag=" or ".join(text for text in options.flags_of("force") if text != "-f"),
        names={file.name for file in plan.files},
        patterns=plan.replaces,
        sources=[dict(options)["input_dir"], *plan.other_inputs],
        public=options.public,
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
    output: Location | None = dict(options)["output_dir"]
    if output and not options.dry_run:
        publisher_of(storage.real(output)).heal()
    with watching() as inputs, _blaming_changes(inputs), _without_collection():
        plan = make_plan()
    if output is None:
        if not options.dry_run:
            with _blaming_changes(inputs):
                own_work()
        return None

    replacement = _replacement(storage.real(output), options, plan)
    replace.require_apart(replacement.output, [*replacement.sources, *(file.path for file in inputs)])
    publisher = publisher_of(replacement.output)
    try:
        publisher.require_allowed(replacement)
    except (Refusal, FileNotFoundError):
        publisher.require_allowed(replacement)  # a rival may have moved the output aside while we looked at it
    if options.dry_run:
        context.foreseen(plan)
        context.tell(_listing(plan, output))
        return None

    key = _resume_key(job, options, plan, inputs)
    is_checked = context.before_publishing is not None
    with publisher.staged(key, context.share, checked=is_checked) as stage, _blaming_changes(inputs):
        publisher.require_allowed(replacement)  # a rival may have published while we waited for the claim
        mine = share_of(plan.units, *context.share) if context.share else plan.units
        left = stage.unfinished(mine)
        if len(left) < len(mine):
            log.info("%s: resuming, with %d of %d units finished", output, len(mine) - len(left), len(mine))
        stage.prepare(left, replacement)
        own_work()
        non_finite = None if options.allow_non_finite else NonFinite()
        with progress(job, sum(map(unit_size, left))) as advance:
            copy = partial(
                copier.write,
                destination=stage,
                workers=options.workers or copier.default_workers(),
                advance=advance,
                non_finite=non_finite,
                reads_remotely=any(file.is_remote for file in inputs),
                writes_remotely=isinstance(output, Url),
            )
            stage.write(left, copy)
        if non_finite:
            non_finite.require_none(plan.source.path)
        require_unchanged(inputs)
        if context.share:
            return None
        model_folder = located(plan.source.path)
        unread = left_behind(plan.home or model_folder, model_folder, (file.path for file in inputs))
        details = plan.account | ({"left_behind": unread} if unread else {})
        measured = plan.measure(stage.figures(plan.units)) if plan.measure else None
        details |= measured.details if measured else {}
        draft = Receipt(job, options.published(), plan.source, {}, details, context.batch)
        made = stage.publish(plan.units, draft, replacement, context.before_publishing)
    total = in_units(sum(map(unit_size, plan.units)))
    log.info("%s: wrote %s in %d files in %.1f s", output, total, len(made.files), time.monotonic() - began)
    if measured:
        context.tell(measured.text)
    if plan.advice:
        context.tell(plan.advice)
    return made
