"""What a checkpoint holds, whatever its files: lazy tensors by name."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptjobs.core.errors import Corrupt, natural, some
from ckptjobs.models.training.adam import Optimizer
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import same_bits

Tensors = Mapping[str, Lazy]


def without(tensors: Tensors, names: Collection[str]) -> Tensors:
    """No copy is made if there is nothing to leave out."""
    return {name: tensor for name, tensor in tensors.items() if name not in names} if names else tensors


class Replica(NamedTuple):
    """A tensor, or a shard of one, that two ranks both saved."""

    name: str
    used: Lazy
    """The one that goes into the state."""
    other: Lazy


@dataclass(frozen=True)
class State:
    weights: Tensors
    replicas: Sequence[Replica] = ()
    optimizer: Optimizer | None = None
    """Only where a job has asked for it."""

    def rearranged(self, move: Callable[[Tensors], Tensors]) -> "State":
        """Apply a function that renames, cuts and joins tensors, and computes nothing, to the optimizer's too."""
        return State(move(self.weights), optimizer=self.optimizer and self.optimizer.rearranged(move))

    def require_equal_replicas(self, names: Container[str], where: Location) -> None:
        """Only for these names: each rank's random state, for one, differs by design."""
        compared = [replica for replica in self.replicas if replica.name in names]
        unequal = {name for name, used, other in compared if not same_bits(used, other, trust_crcs=True)}
        if unequal:
            cause = f"several ranks hold a copy of these tensors, and they differ: {some(sorted(unequal, key=natural))}"
            raise Corrupt(where, cause, "The ranks drifted apart, or come from different saves. Use another iteration.")
