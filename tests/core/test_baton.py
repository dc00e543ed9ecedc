"""Small pieces go one thread at a time, but never while they wait for storage."""

from types import SimpleNamespace

import pytest

from ckptjobs.core import baton


def held_while_working(monkeypatch, steps):
    """Each step is whether it is small, and the cores that the process uses meanwhile."""
    used, relay, held = [], baton.Baton(), []
    monkeypatch.setattr(baton, "time", SimpleNamespace(perf_counter=lambda: len(used), process_time=lambda: sum(used)))
    waiting = iter(steps)
    for _ in steps:
        with relay.next(waiting.__next__, lambda step: step[0]) as (_, cores):
            held.append(relay._lock.locked())
            used.append(cores)
    return held


def test_only_small_work_keeps_the_baton(monkeypatch):
    steps = [(number % 3 > 0, 1) for number in range(30)]
    assert held_while_working(monkeypatch, steps) == [is_small for is_small, _ in steps]


def test_work_that_waits_seldom_keeps_it_and_does_again_once_the_waits_end(monkeypatch):
    held = held_while_working(monkeypatch, [(True, 0.2)] * 170 + [(True, 1)] * 50)
    assert sum(held[:170]) <= 10 and all(held[-30:])


def test_an_error_frees_it():
    relay = baton.Baton()
    with pytest.raises(ZeroDivisionError), relay.next(int, lambda work: True) as work:
        1 / work
    assert not relay._lock.locked()
