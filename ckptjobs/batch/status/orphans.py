"""Outputs that the manifest made and no longer names, as after a run is renamed. `keep` never deletes them."""

from collections.abc import Collection, Sequence

from ckptjobs.batch.ledger import Ledger, Record, provenance
from ckptjobs.batch.manifest import Run
from ckptjobs.batch.manifest.items import Item
from ckptjobs.core.errors import Refusal
from ckptjobs.storage.location import Location, absolute, under
from ckptjobs.storage.streams import overlapped


def path_of(ledger: Ledger, record: Record) -> Location:
    return absolute(under(ledger.manifest.path.parent, record.output))


def let_go(ledger: Ledger, record: Record, runs: Sequence[Run]) -> None:
    """Remember the record's output as a stray. The first release noted no outputs, so today's patterns are tried."""
    values = dict(zip(("run", "iteration", "target_tp"), record.key, strict=True))
    outputs = [record.output] if record.output else dict.fromkeys(run.output.fill(values) for run in runs)
    for output in outputs if record.made_output else ():
        ledger.strays[output] = Record(*record.key, output=output, ended=record.ended)


def has_moved(ledger: Ledger, record: Record, item: Item) -> bool:
    """Whether the item's `output` is another than the one that it was written to."""
    if record.output in ("", item.spelt_output) or record.open or not record.made_output:
        return False
    return path_of(ledger, record) != absolute(item.output)


def remaining(ledger: Ledger, named: Collection[str]) -> list[Record]:
    """Those that are still there, and are not among the `named` outputs. The ledger forgets the others."""

    def is_there(record: Record) -> bool:
        try:
            published = provenance.read_at(path_of(ledger, record), ledger.manifest.path)
        except (Refusal, OSError):
            return True
        return published is not None and published.own and published.run == record.run

    records = [record for record in ledger.strays.values() if str(path_of(ledger, record)) not in named]
    found = [record for record, there in zip(records, overlapped(is_there, records), strict=True) if there]
    ledger.strays = {record.output: record for record in found}
    return found
