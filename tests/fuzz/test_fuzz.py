"""A quick, seeded round of what `python -m tests.fuzz` does at length."""

import random

import pytest

from tests.fuzz import seeds, targets

FOUND = {
    "pickles": [b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n."],
    "zip_records": [b"\x80\x04\x8e" + b"\xff" * 9],
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    home = tmp_path_factory.mktemp("fuzz")
    return home, seeds.make(home)


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.choice([1, 1, 2, 4, 9])
        choices = [rng.randbytes(length), b"\xff" * length, bytes(length), data[other : other + length]]
        data[at : at + rng.choice([length, length, length, 0, 1])] = rng.choice(choices)
    return bytes(data)


@pytest.mark.parametrize("name", targets.TARGETS)
def test_each_input_is_read_or_refused(corpus, name):
    home, sound = corpus[0], corpus[1][name]
    rng = random.Random(0)
    assert all(targets.attempt(name, home, seed) for seed in sound)
    accepted = [targets.attempt(name, home, mutated(rng.choice(sound), rng)) for _ in range(1500)]
    assert not all(accepted)
    assert not any(targets.attempt(name, home, data) for data in FOUND.get(name, ()))
