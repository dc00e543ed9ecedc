"""Requests to the file system: one after another while they return at once, and many at a time where each waits.

On Lustre, GPFS and NFS only many streams together are fast. On a local disk they would only fight for the cores.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST = 48
"""The threads that the whole process has for requests, besides those that ask."""

_WAITED = 0.002
"""A call that spends more seconds than this off the processor has waited."""
_WEIGHT = 0.25  # of the latest call in the share of calls that waited
_TRUSTED = 16  # quick calls in a row

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_BUSY = 0.4 * max(CORES, 2)
"""While the process uses so many cores, a wait may be for the GIL, a core or a file's lock, and proves nothing."""

_helpers = ThreadPoolExecutor(MOST, "stream")


class _Clocks(NamedTuple):
    wall: float
    thread: float | None = None
    process: float = 0


class _Calls(Generic[T, R]):
    """Any thread takes the next. After an error, none is begun."""

    def __init__(self, function: Callable[[T], R], items: Iterable[T], streams: "Streams") -> None:
        self._function, self._streams = function, streams
        self.todo = deque(enumerate(items))
        self.results: list[Any] = [None] * len(self.todo)
        self.errors: dict[int, BaseException] = {}
        self._helping = 0
        self._changed = threading.Condition()

    def make_one(self) -> bool:
        try:
            index, item = self.todo.popleft()
        except IndexError:
            return False
        before = self._streams.clocks()
        try:
            self.results[index] = self._function(item)
        except BaseException as error:
            self.errors[index] = error
            self.todo.clear()
        self._streams.note(before)
        return True

    def help(self) -> None:
        with self._changed:
            self._helping += 1
        while self.make_one():
            pass
        with self._changed:
            self._helping -= 1
            self._changed.notify()

    def end(self) -> None:
        self.todo.clear()
        with self._changed:
            self._changed.wait_for(lambda: not self._helping)


class Streams:
    """Calls of one kind, such as a job's reads. It remembers whether most of the last ones waited."""

    def __init__(self, always_wait: bool = False) -> None:
        self.always_wait = always_wait
        """Each call is a request over the network, so there is nothing to find out."""
        self._share_that_waited = 0.5  # so that the first call decides
        self._quick_in_a_row = 0

    @property
    def slow(self) -> bool:
        return self.always_wait or self._share_that_waited > 0.5

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The results in order, or the error of the first item that fails. No call is under way afterwards.

        The caller takes part, so a call may use `map` in its turn, however busy the threads are.
        """
        calls = _Calls(function, items, self)
        try:
            while not self.slow and calls.make_one():
                pass
            with suppress(RuntimeError):  # a limit on threads only makes it slower
                for _ in range(min(len(calls.todo) - 1, MOST)):
                    _helpers.submit(copy_context().run, calls.help)
            while calls.make_one():
                pass
        finally:
            calls.end()
        if calls.errors:
            in_order = [error for _, error in sorted(calls.errors.items())]
            raise min(in_order, key=lambda error: isinstance(error, Exception))  # a signal comes before any error
        return calls.results

    def clocks(self) -> _Clocks:
        """Asking for processor time costs as much as a small read, so it stops while all calls are quick."""
        if self._quick_in_a_row > _TRUSTED:
            return _Clocks(time.perf_counter())
        return _Clocks(time.perf_counter(), time.thread_time(), time.process_time())

    def note(self, before: _Clocks) -> None:
        """Once there are many streams, they may keep the process busy themselves."""
        seconds = time.perf_counter() - before.wall
        self._quick_in_a_row = 0 if seconds > _WAITED else self._quick_in_a_row + 1
        waited = False
        if seconds > _WAITED and before.thread is not None:
            waited = seconds - (time.thread_time() - before.thread) > _WAITED
        if waited and not self.slow:
            waited = time.process_time() - before.process < _BUSY * seconds
        self._share_that_waited += _WEIGHT * (waited - self._share_that_waited)


def overlapped(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for a function that opens, lists or looks at files."""
    return Streams().map(function, items)


def at_once(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for a function that makes requests over the network."""
    return Streams(always_wait=True).map(function, items)


def together(first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """Two such functions."""
    calls: list[Callable[[], Any]] = [first, second]
    one, other = at_once(lambda call: call(), calls)
    return one, other
