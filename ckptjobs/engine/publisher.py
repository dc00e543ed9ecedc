"""What the engine asks of the place where an output goes. `publishers.py` has one class for each kind of store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

from ckptjobs import storage
from ckptjobs.engine.copier import Destination
from ckptjobs.engine.plan import Figures, Unit, figures_of
from ckptjobs.engine.receipt import Receipt
from ckptjobs.engine.replace import Deletable, Replacement
from ckptjobs.storage.location import Location

L = TypeVar("L", bound=Location)

Share = tuple[int, int] | None
"""(task, tasks), for one of several that write an output together."""
Copy = Callable[[Sequence[Unit]], None]
"""Runs the engine on these units, with the stage as its destination."""
Check = Callable[[Location], None]
"""Sees the whole new output, receipt and all, before it is published. If it raises, nothing is."""


class Stage(Destination, ABC):
    """The new output while it is being written, where no loader can see it."""

    @abstractmethod
    def unfinished(self, units: Sequence[Unit]) -> list[Unit]:
        """Those that no earlier run of this job has finished."""

    @abstractmethod
    def prepare(self, units: Sequence[Unit], replacement: Replacement) -> None:
        """These are about to be written."""

    def write(self, units: Sequence[Unit], copy: Copy) -> None:
        copy(units)

    def figures(self, units: Sequence[Unit]) -> Figures:
        """Of finished units. A stage that resumes, or that tasks share, must have noted them."""
        return figures_of([file for unit in units for file in unit])

    @abstractmethod
    def publish(self, units: Sequence[Unit], draft: Receipt, replacement: Replacement, check: Check | None) -> Receipt:
        """Put the units in the old output's place. Gives the receipt, which is the draft with its files."""

    @abstractmethod
    def delete_output(self, deletable: Deletable) -> None: ...

    def discard_leftovers(self) -> None:
        """Delete what `Publisher.holds_only_leftovers` means."""


class Publisher(ABC, Generic[L]):
    def __init__(self, output: L) -> None:
        self.output = output

    @abstractmethod
    def heal(self) -> None:
        """Undo what a killed job did to the old output, where that can be done."""

    def has_work_left(self) -> bool:
        """Whether a stopped job has left something beside the output, which `staged` would clear away."""
        return False

    def holds_only_leftovers(self) -> bool:
        """Whether the output is empty, but for what a job left that was stopped as it published or deleted."""
        return not storage.names(self.output)

    @abstractmethod
    def require_allowed(self, replacement: Replacement) -> None:
        """Refuse an output that cannot be made, or that would replace what must stay."""

    @abstractmethod
    def staged(self, key: str, share: Share = None, *, checked: bool = False) -> AbstractContextManager[Stage]:
        """Claim the output, alone or as one task. Only the same `key` resumes a job's work.

        `checked` says that a `Check` will want to read the new output.
        """
