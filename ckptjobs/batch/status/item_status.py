"""What is known of one item, and the state that follows from it."""

from dataclasses import dataclass
from typing import Literal

from ckptjobs.batch.ledger import Record
from ckptjobs.batch.ledger.provenance import Freshness, Published
from ckptjobs.batch.ledger.rollbacks import NO_ROLLBACK, Rollback
from ckptjobs.batch.manifest.items import Item, Key
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal
from ckptjobs.trainers.save import Save

State = Literal[
    "waiting", "pending", "queued", "running", "done", "failed", "refused", "missed", "stale", "pruned",
    "overdue", "orphaned",
]  # fmt: skip
BAD = ("failed", "refused", "missed")
LIVE = ("queued", "running")
_LONGEST_REASON = 600


def brief(reason: str) -> str:
    """The log has all of a long reason. Its beginning names the file, and its end the fix."""
    third = _LONGEST_REASON // 3
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[: 2 * third - 5]} ... {reason[-third:]}"


@dataclass(frozen=True)
class Verdict:
    state: State
    reason: str = ""
    start: Literal["now", "on --retry", "never"] = "never"
    alarm: bool = False
    """It fails `status`, although its state alone would not."""

    @property
    def is_bad(self) -> bool:
        return self.alarm or self.state in BAD

    @staticmethod
    def of(error: Refusal | OSError) -> "Verdict":
        return Verdict("refused" if exits.is_user_error(error) else "failed", str(error).replace("\n", " "))


@dataclass(frozen=True)
class ItemStatus:
    item: Item
    save: Save | None
    published: Published | None
    standing: Freshness
    verdict: Verdict
    skipped: bool = False
    surplus: bool = False
    """It has an output that `keep` discards."""
    displaced: bool = False
    """`keep` has no place for it, or soon will have none."""
    stuck: bool = False
    """It is on its way, but will not arrive: Slurm holds its job, or it is past `max_age`."""
    is_outdated: bool = False
    """Its iteration was saved again, and that save was deleted unconverted. So its output displaces no other."""
    superseded: bool = False
    """Its output is a fixed one, which is now another iteration's to fill."""
    wanted: bool = False
    """The manifest asks for it today, and not only once did."""
    awaits: Key | None = None
    """The item of another run that is about to write its source."""
    rollback: Rollback = NO_ROLLBACK

    @property
    def record(self) -> Record:
        return self.standing.record

    @property
    def state(self) -> State:
        return self.verdict.state

    @property
    def alarming(self) -> bool:
        return self.verdict.is_bad and not self.skipped

    @property
    def has_source(self) -> bool:
        return self.save is not None and self.save.finished

    @property
    def has_own_output(self) -> bool:
        return self.published is not None and self.published.own

    @property
    def is_sound(self) -> bool:
        """Its output is there, whole and up to date."""
        return self.published is not None and not self.standing.fault and self.standing.other_iteration is None

    @property
    def is_maybe_left_behind(self) -> bool:
        return self.item.iteration in self.rollback.possible

    @property
    def is_lost(self) -> bool:
        """Its output has gone, and not by our doing."""
        return self.published is None and self.record.made_output and not self.superseded

    @property
    def should_have_output(self) -> bool:
        return not self.skipped and self.state != "pruned" and (self.published is not None or self.is_lost)

    @property
    def saved_at(self) -> float | None:
        """When the trainer wrote the source, which its files no longer tell once they have been touched."""
        known = self.standing.known
        if known and known.saved_at:
            return known.saved_at
        if self.save:
            return self.save.saved_at
        return self.published.source.saved_at if self.published else self.record.saved_at

    def due(self, retry: bool) -> bool:
        return self.verdict.start != "never" if retry else self.verdict.start == "now" and not self.skipped


@dataclass(frozen=True)
class Notice:
    """Something to say of a run as a whole."""

    run: str
    token: str
    """Stays the same for as long as it is the same trouble."""
    verdict: Verdict
    skipped: bool = False

    @property
    def alarming(self) -> bool:
        return self.verdict.is_bad and not self.skipped
