"""Small pieces are filled by one thread, but never while they wait for storage."""

import math
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

from ckptjobs.engine import fill_threads


def sizes(monkeypatch, steps, slow=False):
    """Each step is whether its pieces are small, and the cores that the process uses meanwhile."""
    used, threads, found = [], fill_threads.FillThreads(SimpleNamespace(slow=slow)), []
    monkeypatch.setattr(
        fill_threads, "time", SimpleNamespace(perf_counter=lambda: len(used), process_time=lambda: sum(used))
    )
    for is_small, cores in steps:
        with threads.filling(is_small):
            found.append(threads.size)
            used.append(cores)
    return found


def test_only_small_pieces_get_one_thread_and_slow_reads_get_all(monkeypatch):
    steps = [(number % 3 > 0, 1) for number in range(30)]
    assert sizes(monkeypatch, steps) == [1 if is_small else fill_threads.FEW for is_small, _ in steps]
    assert set(sizes(monkeypatch, steps, slow=True)) == {math.inf}


def test_pieces_that_wait_seldom_get_one_thread_and_do_again_once_the_waits_end(monkeypatch):
    found = sizes(monkeypatch, [(True, 0.2)] * 170 + [(True, 1)] * 50)
    assert found[:170].count(1) <= 10 and set(found[-30:]) == {1}


def test_a_thread_sleeps_until_it_is_wanted_or_all_are_dismissed(monkeypatch):
    monkeypatch.setattr(fill_threads, "_BUSY", 0)
    threads = fill_threads.FillThreads(SimpleNamespace(slow=False))
    with ThreadPoolExecutor(2) as pool:
        try:
            with threads.filling(small_pieces=True):
                second, spare = (pool.submit(threads.wait_until_wanted, number) for number in (1, fill_threads.FEW))
                assert not wait([second, spare], 0.05).done
            with threads.filling(small_pieces=False):
                second.result(30)
                assert not spare.done()
        finally:
            threads.dismiss()
        spare.result(30)
