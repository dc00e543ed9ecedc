"""Send a manifest's pending and stale items to Slurm, and delete what `keep` lets go."""

from ckptjobs.batch import manifest, report, starting, survey
from ckptjobs.batch.commands.shared import Starting
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.manifest import Manifest
from ckptjobs.core.errors import log


class Options(Starting):
    dry_run: bool = False
    """Plan each run's newest item, and fail as its job would. Show the items, the space that they need and the batch
    script, and change nothing."""
    wait: bool = False
    """Return when the jobs have ended, with the exit status of `status`."""


def _dry_run(loaded: Manifest, options: Options) -> int:
    from ckptjobs.batch import submission
    from ckptjobs.batch.forecast import Forecast

    seen = survey.take(Ledger(loaded), options.only)
    forecast = Forecast(seen, seen.due(options.retry))
    names = seen.runs if options.only is None else seen.names_for(options.only)
    forecast.try_out(one.run for name, one in seen.runs.items() if name in names)
    print("\n".join(forecast.lines()))
    for script in submission.scripts(loaded, forecast.due):
        print(f"\n{script}")
    report.complain(seen)
    of_runs = {notice.verdict.state for notice in seen.notices if notice.alarming}
    return max(forecast.status, starting.exit_status(of_runs))


def main(options: Options) -> int:
    loaded = manifest.load(options.manifest)
    if options.dry_run:
        return _dry_run(loaded, options)
    seen, due, status = starting.submit(loaded, options.only, lambda seen: seen.due(options.retry))
    if not due:
        print("nothing to submit")
    if options.wait:
        return max(status, starting.wait(loaded, options.only))
    if seen.troubles and not due:
        log.warning("some items are %s: see `ckptjobs status`", " or ".join(sorted(seen.troubles)))
    return status
