"""Requests to the file system: one after another while they return at once, and many at a time where each waits.

On Lustre, GPFS and NFS only many streams together are fast. On a local disk they would only fight for the cores.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST = 48
"""The threads that the whole process has for requests, besides those that ask."""

_WAITED = 0.002
"""A call that spends more seconds than this off the processor has waited."""
_WEIGHT = 0.25  # of the latest call in the share of calls that waited

_helpers = ThreadPoolExecutor(MOST, "stream")


def _seconds_off_processor() -> float:
    return time.perf_counter() - time.thread_time()


class _Calls(Generic[T, R]):
    """Any thread takes the next. After an error, none is begun."""

    def __init__(self, function: Callable[[T], R], items: Iterable[T], note: Callable[[bool], None]) -> None:
        self._function, self._note = function, note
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
        before = _seconds_off_processor()
        try:
            self.results[index] = self._function(item)
        except BaseException as error:
            self.errors[index] = error
            self.todo.clear()
        self._note(_seconds_off_processor() - before > _WAITED)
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

    def __init__(self) -> None:
        self._share_that_waited = 0.5  # so that the first call decides

    @property
    def slow(self) -> bool:
        return self._share_that_waited > 0.5

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The results in order, or the error of the first item that fails. No call is under way afterwards.

        The caller takes part, so a call may use `map` in its turn, however busy the threads are.
        """
        calls = _Calls(function, items, self._note)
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

    def _note(self, waited: bool) -> None:
        self._share_that_waited += _WEIGHT * (waited - self._share_that_waited)


def overlapped(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for a function that opens, lists or looks at files."""
    return Streams().map(function, items)
