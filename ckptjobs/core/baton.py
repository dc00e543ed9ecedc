"""One thread at a time for work in many small pieces.

Each piece lets go of the GIL, so two such threads wake each other for longer than they work, and one alone is quicker.
That ends once the pieces wait for storage, however briefly.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_BUSY = 0.6  # cores. A process that uses fewer is waiting.
_PAUSE = 16  # pieces of work that go side by side after one that waited


class Baton:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pause = 0

    @contextmanager
    def next(self, take: Callable[[], T], is_small: Callable[[T], bool]) -> Iterator[T]:
        """Work is taken under the baton, so its holder never waits for earlier work that still needs it."""
        with self._lock:
            work = take()
            self._pause = max(0, self._pause - 1)
            if not self._pause and is_small(work):
                wall, processor = time.perf_counter(), time.process_time()
                yield work
                if time.process_time() - processor < _BUSY * (time.perf_counter() - wall):
                    self._pause = _PAUSE + 1
                return
        yield work
