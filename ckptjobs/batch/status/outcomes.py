"""Which attempts are still alive, and how the others ended."""

import os
from collections.abc import Mapping

from ckptjobs.batch import slurm
from ckptjobs.batch.ledger import TASK_FORMAT, Ledger, Note, Record, note_path
from ckptjobs.batch.manifest.items import Key
from ckptjobs.batch.status.item_status import Verdict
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
    hidden = out_of_sight([record for record, _ in lost], queue)
    live |= {key: Verdict("queued", f"as last known, because {why}") for key, why in hidden.items()}
    lost = [(record, note) for record, note in lost if record.key not in hidden]
    forgotten = [record.jobs[-1] for record, _ in lost if record.jobs[-1] not in queue]
    if forgotten:
        queue |= slurm.history(ledger.manifest, forgotten)
    for record, note in lost:
        ledger.close(record, _last_word(record, note, queue.get(record.jobs[-1])))
    return live


def out_of_sight(records: list[Record], queue: Mapping[str, slurm.Job]) -> dict[Key, str]:
    """Of attempts whose jobs are not seen alive, those that may be alive all the same, and why we cannot tell."""
    found = {}
    unlisted = [record for record in records if record.jobs[-1] not in queue and record.user is not None]
    try:
        site = slurm.site() if unlisted else None
    except slurm.SlurmError as error:
        return dict.fromkeys((record.key for record in unlisted), str(error))
    for record in unlisted:
        if site and site.cluster != record.cluster:
            found[record.key] = f"its job is on the cluster {record.cluster}"
        elif site and site.hides_jobs and os.getuid() not in (0, record.user):
            found[record.key] = f"Slurm shows its job only to the user with the id {record.user}"
    for record in records:
        if queue.get(record.jobs[-1], slurm.Job("")).state == "REVOKED":
            found[record.key] = "another cluster of the federation has taken its job"
    return found


def _in_queue(record: Record, queue: Mapping[str, slurm.Job]) -> Verdict | None:
    jobs = [queue[job] for job in record.jobs if job in queue and queue[job].alive]
    nodes = sorted({job.detail for job in jobs if not job.waiting})
    if nodes:
        return Verdict("running", f"on {', '.join(nodes)}")
    stuck = [job for job in jobs if job.stuck and not (job.detail == "JobHeldUser" and (record.held or record.on_hold))]
    if stuck:
        fix = "Release it with `scontrol release`, or fix the manifest's `slurm` and use `ckptjobs cancel`."
        return Verdict("queued", f"Slurm: {stuck[0].detail}, so the job will not start by itself. {fix}", alarm=True)
    if jobs:
        return Verdict("queued", "" if jobs[0].detail == "None" else f"Slurm: {jobs[0].detail}")
    return None


def _last_word(record: Record, note: Note | None, job: slurm.Job | None) -> Note:
    """How an attempt ended whose job left no note, or one from before it was requeued."""
    if job and job.state in ("CANCELLED", "PREEMPTED"):
        return Note("interrupted", f"job {record.jobs[-1]} was {job.state.lower()}", (note or record).failures)
    if job and job.state == "COMPLETED":  # a network file system may show us the note late
        return Note("done")
    if note is None and record.task_format != TASK_FORMAT:
        return Note("interrupted", "ckptjobs was upgraded while its job was queued", record.failures)
    how = f"as {job.state}" if job and not job.alive else "with no report"
    return note or Note("failed", f"the job ended {how}; see its log", record.failures + 1)
