"""Finding parameters in the distributed optimizer's flat buffers.

A buffer has a rank's parameters of one dtype, last first, each at a multiple of 64 values from its bucket's start.
"""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from math import gcd, prod

from ckptjobs.models.training.masters import mismatch
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy, join
from ckptjobs.tensors.tiles import Tile

_ALIGNMENT = 64


def _aligned(position: int) -> int:
    return position + -position % _ALIGNMENT


def by_dtype(parameters: Tensors) -> list[dict[str, Lazy]]:
    """The parameters of each buffer, in the order in which they lie there."""
    buffers: dict[object, dict[str, Lazy]] = {}
    for name, tensor in parameters.items():
        buffers.setdefault(tensor.dtype, {})[name] = tensor
    return [dict(reversed(buffer.items())) for buffer in buffers.values()]


class Bucket:
    """One that was saved as a DCP tensor. Each parameter is a chunk, and is cut again only where a DP rank's ends."""

    def __init__(self, size: int, padded_size: int, chunks: Sequence[Tile]) -> None:
        self.size, self._padded_size = size, padded_size
        ordered = sorted(chunks, key=lambda chunk: chunk[0])
        self._starts = [start for (start,), _ in ordered]
        self._chunks = [chunk for _, chunk in ordered]
        self._cuts: list[int] = []

    def run(self, start: int, length: int) -> Lazy | None:
        """None unless these values are whole chunks."""
        first, stop = bisect_left(self._starts, start), bisect_left(self._starts, start + length)
        position = start
        for index in range(first, stop):
            if self._starts[index] != position:
                return None
            position += self._chunks[index].shape[0]
        self._cuts += self._starts[first + 1 : stop]
        return join(self._chunks[first:stop]) if position == start + length <= self.size else None

    def is_cut_only_between_ranks(self) -> bool:
        """Whether the cuts inside the runs that were asked for are those of equal shares."""
        share, starts = gcd(self._padded_size, *self._cuts), set(self._starts)
        return not self._cuts or all(edge in starts for edge in range(0, self.size, share))


def in_buckets(parameters: Tensors, buckets: Sequence[Bucket], where: Location) -> dict[str, Lazy]:
    found = {}
    number = position = 0
    for name, tensor in parameters.items():
        position, length = _aligned(position), prod(tensor.shape)
        # Before a shared embedding, older versions count a bucket's padding as a part of it.
        if position >= buckets[number].size or (position + length > buckets[number].size and position):
            number, position = number + 1, 0
        run = buckets[number].run(position, length) if number < len(buckets) else None
        if run is None:
            raise mismatch(where, f"the chunks of its buckets have no place for {name} ({tensor})")
        found[name] = run.reshape(*tensor.shape)
        position += length
    if number != len(buckets) - 1 or position != buckets[number].size:
        raise mismatch(where, "its buckets hold more than the model's parameters")
    if not all(bucket.is_cut_only_between_ranks() for bucket in buckets):
        raise mismatch(where, "the chunks of its buckets are not the model's parameters")
    return found


def starts_end_to_end(
    parameters: Tensors, total: int, bucket_size: int | None, shared: Collection[str], where: Location
) -> Mapping[str, int]:
    """Where buckets were saved one after the other, less the padding at their ends. `shared` have buckets alone."""
    starts: dict[str, int] = {}
    bucket = filled = 0
    for name, tensor in parameters.items():
        filled, length = _aligned(filled), prod(tensor.shape)
        if name in shared:
            # Older versions pad further before it. Where it comes last, the total says how far.
            is_last = len(starts) == len(parameters) - 1
            bucket, filled = max(bucket + filled, total - length if is_last else 0), 0
        starts[name] = bucket + filled
        filled += length
        if name in shared or (bucket_size and filled >= bucket_size):
            bucket, filled = bucket + filled, 0
    if bucket + filled != total:
        cause = f"a buffer holds {total} values, and the model with the args' buckets would fill {bucket + filled}"
        raise mismatch(where, cause)
    return starts
