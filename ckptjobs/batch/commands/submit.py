"""Send a manifest's pending and stale items to Slurm, and delete the outputs that `keep` has no place for."""

from ckptjobs.batch import manifest
from ckptjobs.batch.commands.shared import Starting
from ckptjobs.batch.scheduling import rounds
from ckptjobs.core.errors import log


class Options(Starting):
    wait: bool = False
    """Return when the jobs have ended, with the exit status of `status`."""


def main(options: Options) -> int:
    loaded = manifest.load(options.manifest)
    if options.dry_run:
        from ckptjobs.batch.scheduling.forecast import dry_run

        return dry_run(loaded, options.only, options.retry, on_slurm=True)
    seen, due, status = rounds.submit(loaded, options.only, lambda seen: seen.due(options.retry))
    if not due:
        print("nothing to submit")
    if options.wait:
        return max(status, rounds.wait(loaded, options.only, due))
    if seen.troubles and not due:
        log.warning("some items are %s, and need attention: see `ckptjobs status`", " or ".join(sorted(seen.troubles)))
    return status
