"""How many threads fill blocks at a time: one for small pieces, a few for large ones, and all while reads wait.

Each piece lets go of the GIL, so two threads with small pieces wake each other for longer than they work. One alone is
quicker, and keeps the interpreter in one core's cache. That ends once the pieces wait for storage, however briefly.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ckptjobs.storage.streams import CORES, Streams

FEW = 2 * max(CORES, 2)
_BUSY = 0.6  # cores. A process that uses fewer is waiting.
_PAUSE = 16  # blocks that go side by side after one that waited


class FillThreads:
    """The others sleep and do not poll, as each waking takes the GIL from those at work."""

    def __init__(self, reads: Streams) -> None:
        self._reads = reads
        self._changed = threading.Condition()
        self.size: float = FEW
        self._pause = 0
        self._is_dismissed = False

    def wait_until_wanted(self, number: int) -> None:
        """Number 0 always is."""
        with self._changed:
            self._changed.wait_for(lambda: number < self.size or self._is_dismissed)

    def dismiss(self) -> None:
        with self._changed:
            self._is_dismissed = True
            self._changed.notify_all()

    @contextmanager
    def filling(self, small_pieces: bool) -> Iterator[None]:
        with self._changed:
            self._pause = max(0, self._pause - 1)
            size = math.inf if self._reads.slow else 1 if small_pieces and not self._pause else FEW
            if size > self.size:
                self._changed.notify_all()
            self.size = size
        wall, processor = time.perf_counter(), time.process_time()
        yield
        if size == 1 and time.process_time() - processor < _BUSY * (time.perf_counter() - wall):
            self._pause = _PAUSE + 1
