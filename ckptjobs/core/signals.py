"""Making a signal stop the program: at once, and once only."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from ckptjobs.core.errors import Stopped

_NUDGE = signal.SIGURG  # does nothing by default, and nothing else here uses it


@contextmanager
def handled(number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def do_nothing(number: int, frame: FrameType | None) -> None:
    """Unlike SIG_IGN, this is not inherited by children, and it interrupts a system call."""


def stop(number: int, frame: FrameType | None) -> None:
    """Unwind the stack as Ctrl-C does. Both Slurm and a task signal the worker, so a repeat must not unwind again."""
    signal.signal(number, do_nothing)
    raise Stopped(number)


@contextmanager
def waking_the_main_thread() -> Iterator[None]:
    """Interrupt whatever the main thread waits for, when any thread takes a signal.

    Only the main thread runs Python's handlers, and it sleeps through a signal that the kernel gives to another.
    The kernel does so when two signals come together, as Slurm's do: it sends SIGCONT just ahead of each.
    """
    main, (reading, writing) = threading.get_ident(), socket.socketpair()
    writing.setblocking(False)

    def relay() -> None:
        while number := reading.recv(1):
            if number[0] != _NUDGE:
                signal.pthread_kill(main, _NUDGE)

    thread = threading.Thread(target=relay, daemon=True)
    with reading, writing, handled(_NUDGE, do_nothing):
        thread.start()
        before = signal.set_wakeup_fd(writing.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            writing.shutdown(socket.SHUT_WR)  # closing is not enough: a forked child may hold it open
            thread.join()
