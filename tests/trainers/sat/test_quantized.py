import pytest
import torch

from ckptjobs.trainers import runs
from tests.helpers import assert_refused, assert_same_tensors
from tests.trainers.megatron_llm.comparing import as_torch
from tests.trainers.sat.saving import LAYER, Model, load_ranks, quantize, save_ranks, save_sat
from tests.trainers.sat.test_reshard import assert_ranks, reshard

DENSE, DOWN = f"{LAYER}attention.dense.weight", f"{LAYER}mlp.dense_4h_to_h.weight"


def save_quantized(folder, tp, bits, model=None):
    model = model or Model()
    return save_ranks([quantize(rank, bits) for rank in model.ranks(tp)], folder, config=model.config(tp))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("glm", [True, False])
def test_each_new_rank_is_quantised_on_its_own_in_float16(tmp_path, bits, glm):
    model = Model(glm)
    model.blocks[0]["down"][3] = 0
    result = reshard(save_sat(tmp_path / "in", 4, model=model), 3, quantization_bit_width=bits)
    assert_ranks(result, tmp_path / "out", [quantize(rank, bits) for rank in model.ranks(3)])


@pytest.mark.parametrize("bits", [4, 8])
def test_millions_of_quotients_round_as_torchs_do(tmp_path, bits):
    model = Model(heads=32, head=16, inner=4000, layers=1, bare=True)
    model.blocks[0]["a"] *= torch.logspace(-1.5, 4, 4000)[:, None].half()
    result = reshard(save_sat(tmp_path / "in", 2, model=model), 1, quantization_bit_width=bits)
    assert_ranks(result, tmp_path / "out", [quantize(model.rank(0, 1), bits)])


def test_a_row_whose_scale_is_subnormal_keeps_its_signs(tmp_path):
    model = Model()
    model.blocks[0]["down"][:2] = 0
    model.blocks[0]["down"][:2, :2] = torch.tensor([[1e-5, -1e-5], [1e-6, -1e-6]])

    assert reshard(save_sat(tmp_path / "in", 1, model=model), 1, quantization_bit_width=8).status == 0

    [rank] = load_ranks(tmp_path / "out")
    assert rank[DOWN][:2, :2].tolist() == [[127, -128], [0, 0]]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_split_keeps_every_step_and_each_part_keeps_its_ranks_scales(tmp_path, bits):
    source = save_quantized(tmp_path / "in", 2, bits)
    saved, want = load_ranks(source), [quantize(rank, bits) for rank in Model().ranks(6)]
    for number, rank in enumerate(want):
        for name in [name for name in rank if name.endswith(("dense.weight", "dense_4h_to_h.weight"))]:
            rank[name] = saved[number // 3][name].chunk(3, 1)[number % 3]
            rank[f"{name}_scale"] = saved[number // 3][f"{name}_scale"]

    assert_ranks(reshard(source, 6), tmp_path / "out", want)

    before, after = (as_torch(runs.open_any(folder)[1].state.weights) for folder in (source, tmp_path / "out"))
    assert_same_tensors(after, before)


def test_columns_are_joined_only_where_their_scales_are_equal(tmp_path):
    source = save_quantized(tmp_path / "in", 2, 8)
    assert_refused(reshard(source, 1), "scales differ", f"{DENSE}_scale")
    assert_refused(reshard(source, 3), "scales differ")
    assert reshard(source, 4).status == 0
    split = (tmp_path / "out").rename(tmp_path / "split")
    assert_ranks(reshard(split, 2), tmp_path / "out", load_ranks(source))


def test_int4_needs_an_even_number_of_columns_on_each_rank(tmp_path):
    model = Model(inner=36)
    assert_refused(
        reshard(save_sat(tmp_path / "in", 2, model=model), 4, quantization_bit_width=4), "int4", "1, 2, 3, 6."
    )
    assert_refused(reshard(save_quantized(tmp_path / "packed", 2, 4, model), 4), "int4")


def test_what_cannot_be_quantised_is_refused(tmp_path):
    broken = Model()
    broken.blocks[0]["down"][1, 2] = torch.nan
    for source, word in [
        (save_quantized(tmp_path / "twice", 2, 8), "already"),
        (save_sat(tmp_path / "wide", 2, model=Model(dtype=torch.float32)), "float32"),
        (save_sat(tmp_path / "diverged", 2, model=broken), DOWN),
    ]:
        assert_refused(reshard(source, 2, quantization_bit_width=4), word)
        assert not (tmp_path / "out").exists()


def test_steps_without_scales_are_refused(tmp_path):
    rank = quantize(Model().rank(0, 1), 8)
    del rank[f"{DENSE}_scale"]
    assert_refused(reshard(save_ranks([rank], tmp_path / "in"), 2), f"{DENSE}_scale")
