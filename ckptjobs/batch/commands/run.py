"""Convert a manifest's pending and stale items on this machine, one after another."""

from ckptjobs.batch import manifest
from ckptjobs.batch.commands.shared import Starting
from ckptjobs.batch.scheduling import rounds
from ckptjobs.batch.status import report


class Options(Starting):
    pass


def main(options: Options) -> int:
    loaded = manifest.load(options.manifest)
    if options.dry_run:
        from ckptjobs.batch.scheduling.forecast import dry_run

        return dry_run(loaded, options.only, options.retry, on_slurm=False)
    seen = rounds.run_here(loaded, options.only, lambda seen: seen.due(options.retry))
    report.complain(seen)
    return rounds.exit_status(seen.troubles)
