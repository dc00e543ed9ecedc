"""Pickles that would stall or crash Python's own unpickler are refused, under a cap on memory and CPU time."""

import argparse
import io
import json
import pickle
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch

from ckptjobs.formats import pickles
from ckptjobs.storage.sources import SourceFile

ONE, PUT, GET = b"K\x01", b"q\x00", b"h\x00"
SIZE, ORDERED, UNKNOWN = b"ctorch\nSize\n", b"ccollections\nOrderedDict\n", b"ctrainer\nState\n"

DEEP = ONE + pickle.TUPLE1 * 300_000
DOUBLING = ONE + (PUT + GET + pickle.TUPLE2) * 80
DOUBLING_WITH_MARKS = ONE + PUT + (b"0(" + GET * 2 + pickle.TUPLE + PUT) * 80
DOUBLING_SIZES = ONE + PUT + (b"0" + SIZE + b"](" + GET * 2 + b"e\x85R" + PUT) * 80
DOUBLING_SETS = ONE + PUT + b"K\x02q\x010" + (b"0(h\x00h\x01K\x07\x91(h\x00h\x01\x91" + PUT + b"0q\x01") * 80
WIDE = b"(" + ONE * 200_000 + pickle.TUPLE
LONG_LIST = b"](" + b"".join(b"](J" + n.to_bytes(4, "little") + b"Ne" for n in range(50_000)) + b"e"

KEYS = {
    "deep": DEEP,
    "doubling": DOUBLING,
    "doubling with marks": DOUBLING_WITH_MARKS,
    "doubling sizes": DOUBLING_SIZES,
    "doubling frozensets": DOUBLING_SETS,
    "wide": WIDE,
    "huge integer": pickle.LONG4 + (100_000).to_bytes(4, "little") + b"\x01" * 100_000,
}
USES = {
    "dict key": b"}%sNs",
    "dict keys": b"}(%sNu",
    "old dict": b"(%sNd",
    "set item": b"\x8f(%s\x90",
    "frozenset item": b"(%s\x91",
    "ordered key": ORDERED + b")R%sNs",
    "ordered pair": ORDERED + b"]](%sNea\x85R",
}
COPIES = {
    "arguments": WIDE + PUT + (UNKNOWN + GET + b"R") * 50_000,
    "shapes": WIDE + b"\x85" + PUT + (SIZE + GET + b"R") * 50_000,
    "pairs": LONG_LIST + b"\x85" + PUT + (ORDERED + GET + b"R") * 50_000,
}
HOSTILE = {f"{key} as {use}": USES[use] % KEYS[key] for key in KEYS for use in USES} | COPIES

UNDER_CAPS = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import ckptjobs
said = {}
for folder in sys.argv[1:]:
    try:
        ckptjobs.open_checkpoint(folder)
    except ckptjobs.Refusal as refusal:
        said[folder] = str(refusal)
print(json.dumps(said))
"""


def test_hostile_pickles_are_refused_under_a_cap_on_memory_and_time(tmp_path, monkeypatch):
    for name, body in HOSTILE.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / ".metadata").write_bytes(b"\x80\x04" + body + b".")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread's buffer counts against the cap

    said = json.loads(subprocess.check_output([sys.executable, "-c", UNDER_CAPS, *HOSTILE], cwd=tmp_path))

    assert said.keys() == HOSTILE.keys()
    assert "not the index" in said.pop("pairs")
    assert {name: text for name, text in said.items() if "past a limit" not in text} == {}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_large_tuples_and_small_tuple_keys_are_read_and_written_back(tmp_path, protocol):
    shared = tuple(range(700))
    cycle = ([], "in a list in itself")
    cycle[0].append(cycle)
    tree = {
        "rng_state": (3, shared, None),
        "again": shared,
        "by_place": OrderedDict({(1, ("a", 2.5), torch.Size([3, 4])): 1 << 200}),
        "args": argparse.Namespace(betas=(0.9, 0.95), frozen=frozenset(range(300)), pairs={(1, "x")}),
    }
    (path := tmp_path / "sound").write_bytes(pickle.dumps([tree, cycle], protocol))

    read = pickles.loads(path.read_bytes(), SourceFile(path))
    back, cycle_back = pickle.load(io.BytesIO(pickles.dumps(read, protocol, lambda value: None)))

    assert back == tree
    assert type(back["again"]) is tuple and back["again"] is back["rng_state"][1]
    assert cycle_back[0][0] is cycle_back
