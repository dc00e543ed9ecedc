"""What is wrong with a run as a whole: its folder, the age of its newest output, and its link."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptjobs import storage
from ckptjobs.batch import clock
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.manifest import Run, digest, items
from ckptjobs.batch.status import link
from ckptjobs.batch.status.discovery import Seen
from ckptjobs.batch.status.item_status import LIVE, ItemStatus, Notice, Verdict
from ckptjobs.core.errors import Refusal
from ckptjobs.trainers import runs

_IF_OVER = "If the run is over, set `finished: true` for it, or accept this with `ckptjobs skip MANIFEST RUN`."


def series_of(rows: Sequence[ItemStatus]) -> list[list[ItemStatus]]:
    found: dict[tuple[str, int | None], list[ItemStatus]] = {}
    for row in rows:
        found.setdefault(row.item.series, []).append(row)
    return list(found.values())


def of_run(ledger: Ledger, seen: Seen, rows: Sequence[ItemStatus], upstream: Run | None) -> list[Notice]:
    """`upstream` is the run whose outputs this one reads. It is the one to report that they are gone."""
    run = seen.run
    if upstream and (seen.absent or not seen.trouble):
        waiting = Verdict("waiting", f"for an output of {upstream.name}")
        about_input = None if rows else Notice(run.name, digest(["input", run.input.pieces]), waiting)
    else:
        about_input = _about_input(seen, rows)
    found = [about_input] if about_input else []
    if run.max_age and not run.finished and not (about_input and about_input.verdict.is_bad):
        found = [notice for notice in [_about_age(ledger, run, rows)] if notice] or found
    if not seen.trouble:
        found += _about_other_saves(seen, rows)
    for series in series_of(rows) if run.link else ():
        found += _about_link(series)
    return found


def _about_input(seen: Seen, rows: Sequence[ItemStatus]) -> Notice | None:
    run, root = seen.run, items.input_root(seen.run)
    token = digest(["input", run.input.pieces])
    had_saves = any(row.published or row.record.ending or row.record.pruned for row in rows)
    if seen.trouble and not seen.absent:
        return Notice(run.name, digest(seen.trouble.reason), seen.trouble)
    if run.finished:
        return None if rows else Notice(run.name, token, Verdict("waiting", "it is `finished`, and has no output"))
    if seen.trouble:
        reason = f"{seen.trouble.reason} {_IF_OVER}" if had_saves else seen.trouble.reason
        return Notice(run.name, token, replace(seen.trouble, reason=reason))
    if had_saves and not seen.saves:
        return Notice(run.name, token, Verdict("refused", f"{root}: it no longer holds a save. {_IF_OVER}"))
    return None if rows else Notice(run.name, token, Verdict("waiting", f"no iteration to convert yet in {root}"))


def _about_other_saves(seen: Seen, rows: Sequence[ItemStatus]) -> Iterator[Notice]:
    """What may be the run's newest model is no item, and `convert` would refuse the run for it."""
    run, root = seen.run, items.input_root(seen.run)
    if run.input.uses("iteration") or isinstance(run.iterations, frozenset):
        return
    try:
        is_single_files = not seen.saves or any(save.home.suffix == ".ckpt" for save in seen.saves.values())
        for path in runs.cut_short_without_number(root) if is_single_files else ():
            if clock.now() - runs.last_written(path) > runs.WRITTEN_WITHIN:
                raise Refusal(
                    path, "this save is cut short, and is no longer being written", "Restore it, or remove it."
                )
        if run.iterations == "latest" and any(row.wanted and row.has_source and row.state == "done" for row in rows):
            runs.require_one_newest(root)
    except (Refusal, OSError) as error:
        yield Notice(run.name, digest(str(error)), Verdict.of(error))


def _about_age(ledger: Ledger, run: Run, rows: Sequence[ItemStatus]) -> Notice | None:
    """With several degrees, the one that is furthest behind counts."""
    remembered = ledger.run(run.name)
    if not remembered.since:
        written = storage.status(run.manifest)
        remembered = replace(remembered, since=min(clock.now(), written.st_mtime) if written else clock.now())
        ledger.put_run(remembered)
    last = min((_last_made(series) or remembered.since for series in series_of(rows)), default=remembered.since)
    if not run.max_age or (age := clock.now() - last) <= run.max_age:
        return None
    reason = f"no new output for {clock.span(age)}, which is past `max_age`. {_IF_OVER}"
    return Notice(run.name, digest(["age", round(last)]), Verdict("overdue", reason, alarm=True))


def _last_made(series: Sequence[ItemStatus]) -> float | None:
    """An old iteration that is made again is no news. A fixed output counts while the next is on its way."""
    newest = link.newest(series) or next((row for row in reversed(series) if row.published), None)
    return newest.published.made_at if newest and newest.published else None


def link_token(row: ItemStatus) -> str:
    return digest(["link", row.item.key])


def _about_link(series: Sequence[ItemStatus]) -> Iterator[Notice]:
    newest, place = link.newest(series), series[0].item.link
    assert place
    if newest and newest.state in LIVE:  # its job is about to switch it
        return
    row = newest or series[0]
    try:
        target = link.target(place)
        if newest and link.is_behind(newest.item, newest.rollback):
            reason = f"{place} does not lead to {newest.item.output} yet"
        elif target and not storage.exists(target):
            reason = f"{place} leads to {target}, which is gone. Remove the link to let it go back to an older output."
        else:
            return
        yield Notice(row.item.run.name, link_token(row), Verdict("stale", reason, alarm=True))
    except (Refusal, OSError) as error:
        yield Notice(row.item.run.name, link_token(row), Verdict.of(error))
