"""Tensor-parallel ranks, joined into whole tensors and cut again. A trainer only says how each tensor is cut."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptjobs.core.errors import Refusal, some
from ckptjobs.models.training.state import Replica, State, Tensors
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.tensors.lazy import Lazy, join

HALVES = (1, 1)


class Cut(NamedTuple):
    axis: int | None
    """None if each rank holds the whole tensor."""
    blocks: tuple[int, ...] = (1,)
    """The tensor is blocks of these proportions end to end, and a rank holds its part of each, as of gate and up."""

    def _blocks_of(self, tensor: Lazy, axis: int) -> list[Lazy]:
        return tensor.split([tensor.shape[axis] * share // sum(self.blocks) for share in self.blocks], axis)

    def split(self, tensor: Lazy, ranks: int) -> list[Lazy]:
        if self.axis is None or ranks == 1:
            return [tensor] * ranks
        by_block = [block.chunk(ranks, self.axis) for block in self._blocks_of(tensor, self.axis)]
        return [join(parts, self.axis) for parts in zip(*by_block, strict=True)]

    def join(self, ranks: Sequence[Lazy]) -> Lazy:
        if self.axis is None or len(ranks) == 1:
            return ranks[0]
        by_rank = [self._blocks_of(rank, self.axis) for rank in ranks]
        return join([part for block in zip(*by_rank, strict=True) for part in block], self.axis)

    def divides(self, tensor: Lazy, ranks: int) -> bool:
        if self.axis is None:
            return True
        if self.axis >= tensor.ndim:
            return False
        return all(tensor.shape[self.axis] * share % (sum(self.blocks) * ranks) == 0 for share in self.blocks)


WHOLE, ROWS, COLUMNS = Cut(None), Cut(0), Cut(1)


def joined(ranks: Sequence[Tensors], cuts: Mapping[str, Cut], where: Location) -> State:
    """The tensors that `cuts` names, as one rank would hold them. Further copies of a `WHOLE` one are replicas."""
    weights, replicas = {}, []
    for name, cut in cuts.items():
        shards = [rank[name] for rank in ranks]
        if len({(shard.dtype, shard.shape) for shard in shards}) > 1 or not cut.divides(shards[0], 1):
            kinds = dict.fromkeys(map(repr, shards))
            raise Refusal(where, f"the parts of {name} do not fit together: {some(kinds)}", RESTORE)
        weights[name] = cut.join(shards)
        if cut.axis is None:
            replicas += [Replica(name, shards[0], copy) for copy in shards[1:]]
    return State(weights, replicas)
