"""Convert a manifest's pending and stale items on this machine, one after another."""

from ckptjobs.batch import manifest, report, starting
from ckptjobs.batch.commands.shared import Starting


class Options(Starting):
    pass


def main(options: Options) -> int:
    seen = starting.run_here(manifest.load(options.manifest), options.only, lambda seen: seen.due(options.retry))
    report.complain(seen)
    return starting.exit_status(seen.troubles)
