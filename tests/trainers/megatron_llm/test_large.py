import shutil
import zipfile

import pytest
import torch

from tests.helpers import ok
from tests.trainers.megatron_llm.comparing import assert_same_trees
from tests.trainers.megatron_llm.saving import Model, load_trees, rank_trees, save_trees

COUNT = (1 << 29) + 1000  # of 8 bytes each
STEP = 100_003


def embedding(tree):
    return tree["mp_rank_00"]["model"]["language_model"]["embedding"]


@pytest.mark.large
def test_a_record_over_4_gib_and_the_records_beyond_it_are_read_and_written(tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    places = torch.cat([torch.arange(1, COUNT, STEP), torch.arange(COUNT - 2000, COUNT)]).unique()
    huge = torch.from_file(str(tmp_path / "sparse"), shared=True, size=COUNT, dtype=torch.int64)
    huge[places] = places
    trees = rank_trees(Model())
    embedding(trees)["huge"] = huge
    source = save_trees(trees, tmp_path / "in")

    ok("permute-qkv", input_dir=source, output_dir=tmp_path / "out")

    [written] = (tmp_path / "out").rglob("*.pt")
    with zipfile.ZipFile(written) as archive:
        assert archive.testzip() is None
        assert max(entry.file_size for entry in archive.infolist()) == 8 * COUNT
        assert sum(entry.header_offset > 1 << 32 for entry in archive.infolist()) > 20
    got = load_trees(tmp_path / "out")
    assert torch.equal(embedding(got).pop("huge"), huge)
    assert_same_trees(got, rank_trees(Model(), pairs=True))

    shutil.rmtree(source)
    ok("permute-qkv", input_dir=tmp_path / "out", output_dir=tmp_path / "back", revert=True)

    back = load_trees(tmp_path / "back")
    assert torch.equal(embedding(back).pop("huge")[places], places)
    assert_same_trees(back, rank_trees(Model()))
