"""From the ways in which work ends to a message and an exit status."""

import errno
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptjobs.core import signals
from ckptjobs.core.errors import NO_ROOM, Difference, Refusal, Stopped, log

DONE, FAILED, REFUSED = 0, 1, 2

_WRONG_PATH = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP}
_NOT_ALLOWED = {errno.EACCES, errno.EPERM, errno.EROFS}
_GO_ON = "Run the same command again to go on: files that were finished are kept."


def is_user_error(error: Refusal | OSError) -> bool:
    """Otherwise the machine has failed, and another try may succeed."""
    return isinstance(error, Refusal) or error.errno in _WRONG_PATH | _NOT_ALLOWED


def outcome(work: Callable[[], int | None]) -> tuple[int, str]:
    """Do the work, and give its exit status and the message for the user, which is empty if all went well."""
    try:
        return work() or DONE, ""
    except Refusal as refusal:
        return REFUSED, str(refusal)
    except Difference as difference:
        return FAILED, str(difference)
    except OSError as error:
        what = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if is_user_error(error):
            return REFUSED, f"{what}.\nCheck the path{' and its permissions' if error.errno in _NOT_ALLOWED else ''}."
        if error.errno is None:  # another program failed, and has said why
            return FAILED, f"{what}.\nMend that, and run the same command again."
        fix = "Free some space" if error.errno in NO_ROOM else "Check the disk or the network"
        return FAILED, f"{what}.\n{fix}. {_GO_ON}"
    except MemoryError:
        return FAILED, f"out of memory.\nAsk for more, or lower --workers. {_GO_ON}"
    except (Stopped, KeyboardInterrupt) as stop:
        number = signal.Signals(getattr(stop, "signal", signal.SIGINT))
        return 128 + number, f"stopped by {number.name}.\n{_GO_ON}"


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "warning: " if record.levelno == logging.WARNING else ""
        return f"ckptjobs: {level}{record.getMessage()}"


@contextmanager
def as_a_program() -> Iterator[None]:
    """Send our log to standard error, and let SIGTERM unwind the stack as Ctrl-C does."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Plain())
    before = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with signals.waking_the_main_thread(), signals.handled(signal.SIGTERM, signals.stop):
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]
