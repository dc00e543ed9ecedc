"""Each case is a program of its own, since a lost signal leaves it waiting for ever."""

import subprocess
import sys

import pytest

START = """
import os, signal, threading, time
from ckptjobs.core import exits

def signal_another_thread(number):
    def take():
        time.sleep(0.2)
        signal.pthread_kill(threading.get_ident(), number)
    threading.Thread(target=take).start()
"""
WAITS = {"pipe": "os.read(os.pipe()[0], 1)", "threads": "threading.Event().wait()"}


def program(text):
    done = subprocess.run([sys.executable, "-c", START + text], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGUSR2", 140)])
def test_a_signal_that_another_thread_takes_ends_the_main_threads_wait(name, status, wait):
    said = program(f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
def warned(number, frame):
    raise exits.Stopped(number)
signal.signal(signal.SIGUSR2, warned)
with exits.as_a_program():
    signal_another_thread(signal.{name})
    print(exits.outcome(lambda: {WAITS[wait]})[0])
""")
    assert said == [str(status)]


def test_a_second_sigterm_does_not_cut_short_the_stop():
    said = program("""
def work():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("tidied")
with exits.as_a_program():
    status, _ = exits.outcome(work)
    signal.raise_signal(signal.SIGTERM)
    print(status)
""")
    assert said == ["tidied", "143"]


def test_a_calling_program_gets_its_signals_back():
    said = program("""
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, signal.set_wakeup_fd(-1), threading.active_count(), os.listdir("/dev/fd")
before = state()
with exits.as_a_program():
    pass
print(state() == before)
""")
    assert said == ["True"]
