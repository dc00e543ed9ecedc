"""What is known of one item, and the state that follows from it."""

from dataclasses import dataclass
from typing import Literal

from ckptjobs.batch.items import Item
from ckptjobs.batch.ledger import Record
from ckptjobs.batch.provenance import Published
from ckptjobs.trainers.save import Save

State = Literal["waiting", "pending", "queued", "running", "done", "failed", "refused", "missed", "stale", "pruned"]
BAD = ("failed", "refused", "missed")


@dataclass(frozen=True)
class Verdict:
    state: State
    reason: str = ""
    start: Literal["now", "on --retry", "never"] = "never"


@dataclass(frozen=True)
class Row:
    item: Item
    save: Save | None
    record: Record
    published: Published | None
    verdict: Verdict
    skipped: bool
    surplus: bool = False
    """It has an output that `keep` lets go."""

    @property
    def state(self) -> State:
        return self.verdict.state

    @property
    def alarming(self) -> bool:
        return self.state in BAD and not self.skipped

    @property
    def should_have_output(self) -> bool:
        return self.published is not None

    @property
    def given_up(self) -> bool:
        """No job will come for it."""
        return self.state == "pruned" or (self.state == "missed" and self.skipped)

    def due(self, retry: bool) -> bool:
        return self.verdict.start != "never" if retry else self.verdict.start == "now" and not self.skipped
