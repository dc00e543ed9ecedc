"""Progress in bytes: a bar on a terminal, and an occasional plain line in a log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptjobs.core.errors import in_units, log

_SECONDS_A_LINE = 30


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that any thread calls with the bytes that it has just finished."""
    bar = None
    if log.isEnabledFor(logging.INFO) and sys.stderr is not None and sys.stderr.isatty():
        from tqdm import tqdm

        bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False)
    lock = threading.Lock()
    done, began = 0, time.monotonic()
    reported = began

    def advance(count: int) -> None:
        nonlocal done, reported
        with lock:
            done += count
            now = time.monotonic()
            if bar is not None:
                bar.update(count)
            elif now - reported >= _SECONDS_A_LINE:
                reported = now
                log.info("%s: %s of %s, %s/s", label, in_units(done), in_units(total), in_units(done / (now - began)))

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
