import io
import zipfile

import pytest
import torch
from xxhash import xxh3_128_hexdigest

from ckptjobs.formats import zip_sums


def archive(count):
    buffer = io.BytesIO()
    torch.save(torch.randn(count), buffer)
    return buffer.getvalue()


def directory(data):
    return data[zipfile.ZipFile(io.BytesIO(data)).start_dir : data.rindex(b"PK\x06\x06")]


@pytest.mark.parametrize("counts", [[900], [900] * 200, [70, 900] * 20, [5000, *[900] * 60, 70, *[1800] * 9, 900]])
def test_the_digest_covers_each_archive_once(tmp_path, counts):
    archives = [archive(count) for count in counts]
    (tmp_path / "rank").write_bytes(b"".join(archives))
    assert zip_sums.digest(tmp_path / "rank") == xxh3_128_hexdigest(b"".join(map(directory, reversed(archives))))


def test_a_file_with_other_bytes_between_its_archives_has_no_digest(tmp_path):
    archives = [archive(900) for _ in range(20)]
    archives[7] = bytes(len(archives[7]))
    (tmp_path / "rank").write_bytes(b"".join(archives))
    assert zip_sums.digest(tmp_path / "rank") is None
