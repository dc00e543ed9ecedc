"""A diverged save is refused by every target, unless the user means it."""

import pytest
import torch

import ckptjobs
from ckptjobs.engine.execute import Context
from ckptjobs.jobs import options_of, run
from tests.helpers import assert_refused, assert_same_bits, cli, ok, tiny_model

NAME = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def diverged(tmp_path):
    model = tiny_model()
    model.state_dict()[NAME][5, 7:9] = torch.nan
    model.state_dict()["model.norm.weight"][-1] = -torch.inf
    model.save_pretrained(tmp_path / "in")
    return model.state_dict()


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ({"max_shard_size": "10kB"}, [NAME, "model.norm.weight"]),
        ({"dtype": "float32"}, [NAME, "model.norm.weight"]),
        ({"to": "dcp"}, [NAME, "model.norm.weight"]),
        ({"to": "megatron"}, ["linear_fc2.weight", "final_layernorm.weight"]),
        ({"to": "megatron", "format": "legacy"}, ["layers.1.mlp.linear_fc2.weight", "final_layernorm.weight"]),
    ],
    ids=str,
)
def test_nan_and_infinity_are_counted_and_named_and_nothing_is_left(tmp_path, diverged, flags, names):
    result = cli("convert", tmp_path / "in", tmp_path / "out", **flags)
    assert_refused(result, "3 values are NaN or infinite", *names, "--allow-non-finite")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_flag_that_the_refusal_names_writes_them_as_they_are(tmp_path, diverged):
    ok("convert", tmp_path / "in", tmp_path / "out", allow_non_finite=True)
    assert_same_bits(ckptjobs.open_checkpoint(tmp_path / "out")[NAME][...], diverged[NAME])


def test_a_file_with_nan_is_never_left_for_another_task_to_publish(tmp_path, diverged):
    options = options_of("convert").of({"input_dir": tmp_path / "in", "output_dir": tmp_path / "out"})
    for share in ((0, 2), None):
        with pytest.raises(ckptjobs.Refusal, match="3 values are NaN"):
            run("convert", options, Context(share=share))
