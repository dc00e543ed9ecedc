"""Who sends what to whom, and when. Every rank works its own part out from one small schedule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import NamedTuple

from ckptjobs.tensors import dtypes
from ckptjobs.tensors.boxes import Shape, regions
from ckptjobs.tensors.reader import BLOCK

ROUND = 32 << 20
"""The bytes of the checkpoint that move between two checks that all ranks are well."""

_ALONE = 1 << 20  # a piece of this size is a message of its own, which can be received in place
_MOST_BLOCKS = 2048
_ALIGN = 16

Box = tuple[Shape, Shape]
"""Where a region of a tensor starts, and its shape."""
Ranks = tuple[int, ...]
Layout = Sequence[tuple[Ranks, tuple[Box, ...]]]
"""For each set of ranks that hold the same boxes of a tensor, the ranks in order and the boxes."""


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    layout: int


@dataclass(frozen=True)
class Schedule:
    entries: Sequence[Entry]
    layouts: Sequence[Layout]

    @property
    def nbytes(self) -> int:
        return sum(prod(entry.shape) * dtypes.BY_NAME[entry.dtype].size for entry in self.entries)


@dataclass
class Piece:
    """Where a block meets a box that some ranks hold."""

    entry: Entry
    part: int
    """Which of their boxes."""
    start: Shape
    shape: Shape
    size: int
    offset: int = 0
    """In this rank's buffer for the round."""


class Hop(NamedTuple):
    """One end of a message's way from a rank to the next."""

    batch: int
    """The sender's depth in the tree. Both ends must be in the same batch: NCCL connects and serves the peers of a
    batch in an order of its own, and would hang on one that has an earlier batch to finish first."""
    peer: int
    sends: bool


@dataclass
class Message:
    """It goes from rank 0 to one of its ranks, and down a tree from there, so rank 0 sends no byte twice."""

    ranks: Ranks
    pieces: list[Piece] = field(default_factory=list)

    @property
    def span(self) -> slice:
        return slice(self.pieces[0].offset, self.pieces[-1].offset + self.pieces[-1].size)

    def hops(self, rank: int) -> list[Hop]:
        """From the rank's parent, and to its children."""
        tree = (0, *self.ranks) if self.ranks[0] else self.ranks
        place = tree.index(rank)
        depth = place.bit_length()
        if place == 0:
            return [Hop(depth, child, sends=True) for child in tree[1:2]]
        onward = [Hop(depth, child, sends=True) for child in tree[2 * place : 2 * place + 2]]
        return [Hop(depth - 1, tree[place // 2], sends=False), *onward]


@dataclass
class Round:
    blocks: list[tuple[Box, list[Piece]]] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    nbytes: int = 0
    """Of the checkpoint, on all ranks together."""
    buffer_size: int = 0

    def laid_out(self) -> "Round":
        for message in self.messages:
            for piece in message.pieces:
                piece.offset = self.buffer_size
                self.buffer_size += piece.size + -piece.size % _ALIGN
        return self


def _overlap(one: Box, other: Box) -> Box | None:
    start = tuple(map(max, one[0], other[0]))
    shape = tuple(min(a + m, b + n) - first for a, m, b, n, first in zip(*one, *other, start, strict=True))
    return (start, shape) if min(shape, default=1) > 0 else None


def rounds(schedule: Schedule, rank: int) -> Iterator[Round]:
    """The same rounds on every rank, each with the messages that this rank has a hand in."""

    @cache  # layers repeat
    def cut(layout: int, shape: Shape, item: int) -> list[tuple[Box, list[tuple[Box, Ranks, int]]]]:
        shares = [(ranks, boxes) for ranks, boxes in schedule.layouts[layout] if not rank or rank in ranks]
        held = [(box, ranks, part) for ranks, boxes in shares for part, box in enumerate(boxes)]
        return [
            (block, sorted((met, ranks, part) for box, ranks, part in held if (met := _overlap(block, box))))
            for block in regions(shape, BLOCK // item)
        ]

    current = Round()
    bundles: dict[Ranks, Message] = {}
    for entry in schedule.entries:
        item = dtypes.BY_NAME[entry.dtype].size
        for block, meetings in cut(entry.layout, entry.shape, item):
            if current.nbytes >= ROUND or len(current.blocks) >= _MOST_BLOCKS:
                yield current.laid_out()
                current, bundles = Round(), {}
            pieces = []
            for (start, shape), ranks, part in meetings:
                pieces.append(piece := Piece(entry, part, start, shape, prod(shape) * item))
                message = Message(ranks) if piece.size >= _ALONE else bundles.setdefault(ranks, Message(ranks))
                if not message.pieces:
                    current.messages.append(message)
                message.pieces.append(piece)
            current.blocks.append((block, pieces))
            current.nbytes += prod(block[1]) * item
    yield current.laid_out()
