"""Moving the tensors: rank 0 reads rounds ahead on threads and sends, and the others receive and pass on."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import cycle
from operator import sub

import numpy as np
import torch

from ckptjobs.engine.progress import progress
from ckptjobs.live.ranks import Ranks
from ckptjobs.live.schedule import Box, Hop, Message, Piece, Round, Schedule, rounds
from ckptjobs.live.shards import Part, window
from ckptjobs.tensors.dtypes import Array
from ckptjobs.tensors.lazy import Held, Lazy
from ckptjobs.tensors.reader import Reader

_AHEAD = 3


class _Buffer:
    """Bytes that are used round after round."""

    def __init__(self, device: torch.device, pinned: bool = False) -> None:
        self._bytes, self._pinned = torch.empty(0, dtype=torch.uint8, device=device), pinned

    def first(self, size: int) -> torch.Tensor:
        if size > len(self._bytes):
            room = size + size // 4
            self._bytes = torch.empty(room, dtype=torch.uint8, device=self._bytes.device, pin_memory=self._pinned)
        return self._bytes[:size]


def _read_block(tensor: Lazy, block: Box, pieces: Sequence[Piece], buffer: Array, reader: Reader) -> None:
    source = tensor.crop(*block)
    if any(piece.shape[1:] != source.shape[1:] for piece in pieces):  # columns: read their rows once for all
        source = Held(source.read(reader), source.dtype)
    for piece in pieces:
        out: Array = np.ndarray(piece.shape, source.dtype.raw, buffer, piece.offset)
        source.fill(tuple(map(sub, piece.start, block[0])), out, reader)


def _read_ahead(
    todo: Iterator[Round], tensors: Mapping[str, Lazy], threads: int, device: torch.device
) -> Generator[tuple[Round, torch.Tensor], None, None]:
    """Each round with its bytes on the device. They are overwritten once the next is asked for."""
    on_host = device.type == "cpu"
    buffers, staged = cycle([_Buffer(torch.device("cpu"), pinned=not on_host) for _ in range(_AHEAD)]), _Buffer(device)
    ahead: deque[tuple[Round, torch.Tensor, list[Future[None]]]] = deque()
    with Reader() as reader, ThreadPoolExecutor(threads) as pool, ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        while True:
            while len(ahead) < _AHEAD and (coming := next(todo, None)):
                data = next(buffers).first(coming.buffer_size)
                reads = [
                    pool.submit(_read_block, tensors[pieces[0].entry.name], block, pieces, data.numpy(), reader)
                    for block, pieces in coming.blocks
                    if pieces
                ]
                ahead.append((coming, data, reads))
            if not ahead:
                return
            ready, data, reads = ahead.popleft()
            for read in reads:
                read.result()
            yield ready, data if on_host else staged.first(len(data)).copy_(data)


class _Step:
    """This rank's work in one round. Making it and `finish` may fail; between them the ranks only talk."""

    def __init__(self, work: Round, data: torch.Tensor, parts: Mapping[str, Sequence[Part]], rank: int) -> None:
        self.nbytes, self._data, self._parts = work.nbytes, data, parts
        self.batches: dict[int, list[tuple[Hop, torch.Tensor]]] = {}
        self._to_copy: list[Piece] = []
        for message in work.messages:
            payload = self._in_place(message) if rank else None
            if payload is None:
                payload = data[message.span]
                self._to_copy += message.pieces if rank or message.ranks[0] == 0 else ()
            for hop in message.hops(rank):
                self.batches.setdefault(hop.batch, []).append((hop, payload))

    def _home(self, piece: Piece) -> torch.Tensor:
        corner, local = self._parts[piece.entry.name][piece.part]
        return window(local, tuple(map(sub, piece.start, corner)), piece.shape)

    def _in_place(self, message: Message) -> torch.Tensor | None:
        """The bytes of the tensor itself, if they lie as the message's do."""
        piece, home = message.pieces[0], self._home(message.pieces[0])
        alike = (type(home), home.dtype, home.device) == (torch.Tensor, _dtype(piece), self._data.device)
        plain = alike and home.is_contiguous() and not (home.is_conj() or home.is_neg())
        return home.as_strided([home.numel()], [1]).view(torch.uint8) if plain and len(message.pieces) == 1 else None

    def finish(self) -> None:
        for piece in self._to_copy:
            values = self._data[piece.offset : piece.offset + piece.size].view(_dtype(piece))
            self._home(piece).copy_(values.view(piece.shape))


def _dtype(piece: Piece) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, piece.entry.dtype)
    return dtype


def transfer(
    team: Ranks, schedule: Schedule, parts: Mapping[str, Sequence[Part]], tensors: Mapping[str, Lazy], threads: int
) -> None:
    """Fill each rank's `parts` from `tensors`, which only rank 0 has and reads on so many threads."""
    todo = rounds(schedule, team.rank)
    with ExitStack() as stack:
        advance: Callable[[int], None] = lambda count: None  # noqa: E731
        if team.rank:
            buffer = _Buffer(team.device)
            filled: Iterator[tuple[Round, torch.Tensor]] = ((one, buffer.first(one.buffer_size)) for one in todo)
        else:
            filled = stack.enter_context(closing(_read_ahead(todo, tensors, threads, team.device)))
            advance = stack.enter_context(progress("loading", schedule.nbytes))
        step: _Step | None = None

        def next_step() -> _Step | None:
            if step:
                step.finish()
                advance(step.nbytes)
            coming = next(filled, None)
            return coming and _Step(*coming, parts, team.rank)

        while step := team.each(next_step):
            for number in sorted(step.batches):
                team.exchange(step.batches[number])
