"""A run that reads another's outputs."""

import pytest

from tests.helpers import assert_refused, assert_same_tensors, hf_weights

FIRST = "hf/dense/{iteration:07d}"


def write(nightly, first=None, **second):
    """The second run comes first in the file."""
    wide = {"job": "convert", "input": FIRST, "options": {"dtype": "float32"}} | second
    nightly.write(runs={"wide": wide, "dense": first or {}})


def assert_widened(nightly, iteration, folder=None):
    wanted = {name: tensor.float() for name, tensor in nightly.saved["dense", iteration].items()}
    assert_same_tensors(hf_weights(folder or nightly.output(iteration, "wide")), wanted)


@pytest.mark.parametrize("iterations", ["all", "latest"])
@pytest.mark.parametrize("spelling", [FIRST, "./hf/dense/"])
def test_one_run_converts_both_and_each_keep_deletes_what_is_done_with(nightly, spelling, iterations):
    write(nightly, {"keep": {"last": 1}}, input=spelling, keep={"last": 2}, iterations=iterations)
    (nightly.home / "runs/dense").mkdir(parents=True)
    assert nightly.is_well()
    for iteration in (100, 200, 300):
        nightly.save(iteration)
        assert (nightly.item(iteration, "wide")["reason"], nightly.is_well()) == (f"for dense {iteration}", True)
        assert f"wide {iteration}" in nightly.ok("submit", dry_run=True).out
        nightly.ok("run")
        assert_widened(nightly, iteration)
    assert (nightly.outputs(), nightly.outputs("wide"), nightly.is_well()) == ([300], [200, 300], True)


def test_keep_holds_an_output_until_the_second_run_is_done_with_it(nightly):
    write(nightly, {"keep": {"last": 1}})
    for iteration in (100, 200):
        nightly.save(iteration)
        nightly.ok("run", only="dense")
    assert nightly.outputs() == [100, 200] and "once the run wide" in nightly.item(100)["reason"]
    nightly.ok("run")
    assert nightly.outputs() == [200]
    assert_widened(nightly, 100)


@pytest.mark.parametrize(
    "first", [{"link": "newest"}, {"iterations": "latest", "output": "newest"}], ids=["link", "fixed output"]
)
def test_one_folder_that_the_first_run_replaces_is_followed(nightly, first):
    write(nightly, first, input="newest", output="wide", iterations="latest")
    for iteration in (100, 200):
        nightly.save(iteration)
        assert (nightly.item("release", "wide")["state"], nightly.is_well()) == ("waiting", True)
        nightly.ok("run")
        assert_widened(nightly, iteration, nightly.home / "wide")


def test_a_save_that_is_written_again_reaches_the_end_and_one_that_is_refused_is_reported_once(nightly):
    write(nightly)
    for _ in range(2):
        nightly.save(100)
        nightly.ok("run")
        assert_widened(nightly, 100)
    nightly.save(200)
    nightly.diverge(200)
    assert nightly("run").status == 2
    assert [(item["run"], item["iteration"]) for item in nightly.items() if item["alarm"]] == [("dense", 200)]


@pytest.mark.parametrize("first_reads", ["hf/wide/{iteration:07d}", FIRST], ids=["the second", "itself"])
def test_a_ring_is_refused_with_its_line(nightly, first_reads):
    write(nightly, {"input": first_reads})
    lines = nightly.manifest.read_text().splitlines()
    result = nightly("run")
    assert_refused(result, "ring", "dense")
    named = int(result.err.partition("line ")[2].partition(":")[0])
    assert {lines[named - 1].strip(), lines[named - 2].strip()} & {"dense:", "wide:"}
