"""A file has the same bytes and checksum whether it is written past the page cache or through it."""

import errno
import fcntl
import os
import random

import numpy as np
import pytest
from xxhash import xxh3_128_hexdigest

from ckptjobs.engine import copier, output_files
from ckptjobs.engine.output_files import PAGE
from ckptjobs.engine.plan import File
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.lazy import Held
from tests.formats.test_torch_file import Folder


class Summed(Folder):
    def finish(self, unit, checksums):
        self.checksums = list(checksums)


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def assert_written_whole(folder, *contents):
    """Each file is a list of byte strings, which become headers and tensors in turn. The files are one unit."""
    files = [
        File(str(n), [Held(np.frombuffer(p, np.uint8), dtypes.UINT8) if at % 2 else p for at, p in enumerate(parts)])
        for n, parts in enumerate(contents)
    ]
    copier.write([files], destination := Summed(folder), 4, lambda count: None)
    want = [b"".join(parts) for parts in contents]
    assert [(folder / file.name).read_bytes() for file in files] == want
    assert destination.checksums == list(map(xxh3_128_hexdigest, want))


@pytest.fixture
def writes(tmp_path, monkeypatch):
    """Whether each write was direct, and its size."""
    with open(tmp_path / "probe", "wb") as probe:
        if not output_files._is_on_local_disk(probe.fileno()):
            pytest.skip("the temporary folder is not on a local disk")
    seen, pwrite = [], os.pwrite

    def noted(descriptor, data, position):
        seen.append((is_direct(descriptor), len(data)))
        return pwrite(descriptor, data, position)

    monkeypatch.setattr(os, "pwrite", noted)
    return seen


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_parts_may_begin_and_end_anywhere_in_a_page(tmp_path, monkeypatch, seed, local):
    monkeypatch.setattr(output_files, "_is_on_local_disk", lambda descriptor: local)
    dice = random.Random(seed)
    monkeypatch.setattr(copier, "BLOCK", dice.choice([900, PAGE, 5 * PAGE + 1]))
    sizes = [0, 1, 700, PAGE - 1, PAGE, PAGE + 1, 9 * PAGE, 30_011]
    contents = [list(map(dice.randbytes, dice.choices(sizes, k=dice.randint(1, 7)))) for _ in range(dice.randint(1, 3))]
    assert_written_whole(tmp_path, *contents)


def test_a_local_disk_gets_one_direct_write_a_block_and_the_last_page_through_the_cache(tmp_path, writes):
    assert_written_whole(tmp_path, [b"header", random.Random(0).randbytes(3 * copier.BLOCK)])
    assert writes == [(True, copier.BLOCK)] * 3 + [(False, len(b"header"))]


@pytest.mark.parametrize("trouble", ["refuses direct writes", "writes short", "cannot preallocate"])
def test_a_disk_that_takes_less_than_it_is_asked_still_gets_the_whole_file(tmp_path, monkeypatch, writes, trouble):
    pwrite = os.pwrite

    def refusing(descriptor, data, position):
        if is_direct(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwrite(descriptor, data, position)

    def short(descriptor, data, position):
        return min(pwrite(descriptor, data[: 8 * PAGE], position), 7 * PAGE + 1)

    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    if trouble == "cannot preallocate":
        monkeypatch.setattr(os, "posix_fallocate", unsupported)
    else:
        monkeypatch.setattr(os, "pwrite", short if trouble == "writes short" else refusing)
    assert_written_whole(tmp_path, [b"header", random.Random(0).randbytes(2 * copier.BLOCK + 5)])
    assert writes


def test_the_headers_of_tiny_tensors_do_not_grow_a_block_without_end(tmp_path, writes):
    assert_written_whole(tmp_path, [bytes([n % 251]) * (2 if n % 2 else 1500) for n in range(20_000)])
    assert max(size for _, size in writes) < 4 << 20
