"""A pretrained model, in each scheme that its widths allow, loads in transformers and still predicts text."""

import pytest

from benchmarks.perplexity import download, perplexity
from tests.helpers import assert_refused, cli, ok

TOKENS = 128


@pytest.fixture(scope="module")
def model():
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    return folder, perplexity(folder, TOKENS)


@pytest.mark.parametrize(("scheme", "most"), [("fp8-dynamic", 1.15), ("nvfp4a16", 1.8), ("mxfp4a16", 2.5)])
def test_perplexity_stays_near_the_unquantised_one(model, tmp_path, scheme, most):
    folder, exact = model
    ok("convert", folder, tmp_path / "out", quantize=scheme)
    assert 0.9 < perplexity(tmp_path / "out", TOKENS) / exact < most


def test_groups_that_do_not_divide_its_width_are_refused(model, tmp_path):
    assert_refused(cli("convert", model[0], tmp_path / "out", quantize="w4a16"), "(576)", "nvfp4a16")
