"""`diff --summary` and `--plot`."""

import pytest
import torch
from matplotlib.image import imread

import ckptjobs
from tests.helpers import assert_refused, cli, save_dcp, tiny_model


@pytest.fixture(params=[torch.bfloat16, torch.float32])
def saves(tmp_path, request):
    """Layer 1 and every `k_proj` are frozen. The optimizer's state changes too."""
    before = tiny_model(dtype=request.param).state_dict()
    step = 0.05 if request.param is torch.bfloat16 else 1e-6
    after = {
        name: tensor if ".layers.1." in name or "k_proj" in name else tensor + step * torch.randn_like(tensor)
        for name, tensor in before.items()
    }
    for name, state in (("a", before), ("b", after)):
        save_dcp({"model": state, "optimizer": {"exp_avg": torch.randn(3)}}, tmp_path / name)
    return before, after


def change(before, after, part):
    a, b = (torch.cat([t.double().flatten() for name, t in side.items() if part in name]) for side in (before, after))
    return pytest.approx(float((b - a).norm() / a.norm()), rel=1e-9)


def test_the_figures_are_float64s_and_what_is_frozen_is_named(tmp_path, saves):
    found = ckptjobs.diff(tmp_path / "a", tmp_path / "b", summary=True)
    assert found["change"] == change(*saves, "")
    assert found["layers"] == {f"model.model.layers.{n}": change(*saves, f".layers.{n}.") for n in range(3)}
    assert found["modules"]["mlp.up_proj"] == change(*saves, "up_proj")
    assert found["unmoved"] == ["model.model.layers.1", "self_attn.k_proj"]
    assert {row["name"]: row["change"] for row in found["by_tensor"]} == {
        f"model.{name}": change(*saves, name) for name in saves[0]
    }


def test_the_text_is_short_and_the_picture_shows_what_did_not_move(tmp_path, saves):
    result = cli("diff", tmp_path / "a", tmp_path / "b", plot=tmp_path / "change.png")
    assert result.status == 1 and "did not move: model.model.layers.1, self_attn.k_proj" in result.out
    assert len(result.out.splitlines()) < 20
    grey = (abs(imread(tmp_path / "change.png")[..., :3] - 211 / 255) < 0.005).all(-1)
    assert 0.05 < grey.mean() < 0.3
    assert_refused(cli("diff", tmp_path / "a", tmp_path / "b", plot=tmp_path / "no" / "x.png"), "no such folder")


def test_tensors_that_cannot_be_compared_are_named(tmp_path):
    tiny_model().save_pretrained(tmp_path / "a")
    tiny_model(vocab_size=103).save_pretrained(tmp_path / "b")
    result = cli("diff", tmp_path / "a", tmp_path / "b", summary=True)
    assert result.status == 1 and "not compared: lm_head.weight" in result.out
    assert cli("diff", tmp_path / "a", tmp_path / "a", summary=True).status == 0
