"""Which attempts are still alive, and how the others ended."""

from collections.abc import Mapping

from ckptjobs.batch import slurm
from ckptjobs.batch.items import Key
from ckptjobs.batch.ledger import Ledger, Note, Record, note_path
from ckptjobs.batch.rows import Verdict
from ckptjobs.storage import claim
from ckptjobs.storage.streams import overlapped


def settle(ledger: Ledger) -> dict[Key, Verdict]:
    """Close the attempts that are over, and give the state of the others."""
    unsettled = [record for record in ledger.records.values() if record.open]
    local = [record for record in unsettled if not record.lane]
    on_slurm = [record for record in unsettled if record.lane]
    return _settle_local(ledger, local) | _settle_on_slurm(ledger, on_slurm)


def _note(ledger: Ledger, record: Record) -> Note | None:
    return Note.read(note_path(ledger.logs(record.batch), record.attempt))


def _settle_local(ledger: Ledger, records: list[Record]) -> dict[Key, Verdict]:
    alive = claim.live_roles(ledger.live) if records else set()
    live = {}
    for record in records:
        if record.attempt in alive:
            live[record.key] = Verdict("running", "under `ckptjobs run`")
        else:
            ledger.close(record, _last_word(record, _note(ledger, record), None))
    return live


def _settle_on_slurm(ledger: Ledger, records: list[Record]) -> dict[Key, Verdict]:
    queue: dict[str, slurm.Job] = {}
    silence = ""
    try:
        queue = slurm.queue(ledger.manifest) if records else {}
    except slurm.SlurmError as error:
        silence = f"as last known, because {error}"
    live, lost = {}, []
    for record in records:
        if verdict := _in_queue(record, queue):
            live[record.key] = verdict
    over = [record for record in records if record.key not in live]
    for record, note in zip(over, overlapped(lambda record: _note(ledger, record), over), strict=True):
        if silence and (not note or note.ending in ("failed", "after-failed")):
            live[record.key] = Verdict("queued", silence)
        elif note and note.ending != "failed":
            ledger.close(record, note)
        else:
            lost.append((record, note))
    forgotten = [record.jobs[-1] for record, _ in lost if record.jobs[-1] not in queue]
    if forgotten:
        queue |= slurm.history(ledger.manifest, forgotten)
    for record, note in lost:
        ledger.close(record, _last_word(record, note, queue.get(record.jobs[-1])))
    return live


def _in_queue(record: Record, queue: Mapping[str, slurm.Job]) -> Verdict | None:
    jobs = [queue[job] for job in record.jobs if job in queue and queue[job].alive]
    nodes = sorted({job.detail for job in jobs if not job.waiting})
    if nodes:
        return Verdict("running", f"on {', '.join(nodes)}")
    if jobs:
        return Verdict("queued", "" if jobs[0].detail == "None" else f"Slurm: {jobs[0].detail}")
    return None


def _last_word(record: Record, note: Note | None, job: slurm.Job | None) -> Note:
    """How an attempt ended whose job left no note, or one from before it was requeued."""
    if job and job.state in ("CANCELLED", "PREEMPTED"):
        return Note("interrupted", f"job {record.jobs[-1]} was {job.state.lower()}", (note or record).failures)
    if job and job.state == "COMPLETED":  # a network file system may show us the note late
        return Note("done")
    how = f"as {job.state}" if job and not job.alive else "without a word"
    return note or Note("failed", f"the job ended {how}; see its log", record.failures + 1)
