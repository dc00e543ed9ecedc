"""Convert a manifest's pending and stale items on this machine, one after another."""

from contextlib import ExitStack

from ckptjobs.batch import keep, manifest, report, survey
from ckptjobs.batch.commands.shared import Starting
from ckptjobs.batch.items import Key
from ckptjobs.batch.ledger import Ledger
from ckptjobs.core import exits
from ckptjobs.core.errors import log


class Options(Starting):
    pass


def main(options: Options) -> int:
    loaded = manifest.load(options.manifest)
    tried: set[Key] = set()
    last: Key | None = None
    while True:
        with ExitStack() as waiting, Ledger.locked(loaded) as ledger:
            seen = survey.take(ledger, options.only)
            for row in (row for row in seen.rows if row.item.key == last):
                print(f"{row.item}: {row.state}", flush=True)
            keep.prune(seen)
            due = next((row for row in seen.due(options.retry) if row.item.key not in tried), None)
            if not due:
                break
            from ckptjobs.batch import local

            last = due.item.key
            tried.add(last)
            log.info("%s: converting to %s", due.item, due.item.output)
            waiting.enter_context(local.converting(ledger, due))
    if not tried:
        print("nothing to convert")
    report.complain(seen)
    if "failed" in seen.troubles:
        return exits.FAILED
    return exits.REFUSED if "refused" in seen.troubles else exits.DONE
