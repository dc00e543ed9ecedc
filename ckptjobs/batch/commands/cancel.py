"""Cancel a manifest's queued and running jobs. Their items are pending again, and finished files are kept."""

import time

from ckptjobs.batch import manifest, slurm
from ckptjobs.batch.commands.shared import OnManifest
from ckptjobs.batch.ledger import Ledger, Note, note_path
from ckptjobs.batch.manifest import items
from ckptjobs.batch.status import outcomes, survey
from ckptjobs.core import exits

_PATIENCE = 120  # Slurm gives a job half a minute to die, by default


class Options(OnManifest):
    pass


def main(options: Options) -> int:
    loaded = manifest.load(options.manifest)
    slurm.require_slurm()
    with Ledger.locked(loaded) as ledger:
        survey.take(ledger)
        jobs = [job for job, view in slurm.queue(loaded).items() if view.alive]
        if jobs:
            slurm.cancel(slurm.arrays_of(jobs))
        deadline = time.monotonic() + _PATIENCE
        while any(view.alive for view in slurm.queue(loaded).values()) and time.monotonic() < deadline:
            time.sleep(0.5)
        records = [record for record in ledger.records.values() if record.open and record.lane]
        hidden = outcomes.out_of_sight([record for record in records if record.jobs[-1] not in jobs], {})
        for key, why in hidden.items():
            print(f"{items.name_of(key)}: not cancelled, because {why}")
        for record in (record for record in records if record.key not in hidden):
            note = Note.read(note_path(ledger.logs(record.batch), record.attempt))
            if not note or note.ending == "failed":
                note = Note("interrupted", f"job {record.jobs[-1]} was cancelled", (note or record).failures)
            ledger.close(record, note)
    print("cancelled 1 job" if len(jobs) == 1 else f"cancelled {len(jobs)} jobs")
    return exits.DONE
