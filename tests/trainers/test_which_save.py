"""Which of a run's saves is converted, and that nothing is picked in silence where two could be meant."""

import os

import pytest

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, save_dcp, tiny_model
from tests.trainers.saves import backdate, save_as_lightning, save_as_trainer, save_model, weights


@pytest.fixture
def run(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    return tmp_path / "run"


def convert(run, source=None, **flags):
    return cli("convert", source or run, run.parent / "out", origin_hf_dir=run.parent / "base", force=True, **flags)


def assert_takes(run, seed, source=None, **flags):
    result = convert(run, source, **flags)
    assert result.status == 0, result.err
    assert_same_tensors(hf_weights(run.parent / "out"), weights(seed))
    return result


@pytest.mark.parametrize("names", [("step=5.ckpt", "step=5-EMA.ckpt"), ("last.ckpt", "step=5-EMA.ckpt")])
def test_two_saves_of_one_step_that_differ_are_refused_and_either_can_be_named(run, names):
    for seed, name in enumerate(names, 1):
        save_as_lightning(run / name, 5, seed)
    for result in (convert(run), convert(run, iteration=5), cli("inspect", run)):
        assert_refused(result, *names)
    for seed, name in enumerate(names, 1):
        assert_takes(run, seed, source=run / name)


def test_a_second_save_of_the_same_weights_is_no_choice(run):
    for name in ("step=5.ckpt", "step=5-v1.ckpt", "last.ckpt"):
        save_as_lightning(run / name, 5)
    assert_takes(run, 5)


@pytest.mark.parametrize("stated_step", [5, None])
def test_an_old_model_above_newer_saves_is_refused_and_the_advice_works(run, stated_step):
    save_as_trainer(run, 5)
    save_as_trainer(run, 10)
    save_model(run, seed=5, step=stated_step)
    for result in (convert(run), cli("inspect", run)):
        assert_refused(result, "at its top", "checkpoint-10", "--iteration 10", "--iteration final")
    assert_takes(run, 10, iteration=10)
    assert_takes(run, 10, iteration="final")


def test_the_model_at_the_top_is_taken_where_it_is_the_newest(run):
    save_as_trainer(run, 10, of=12)
    save_model(run, seed=10)
    assert_takes(run, 10)
    save_model(run, seed=12)
    assert_refused(convert(run), "--iteration final")
    assert_takes(run, 12, iteration="final")
    save_model(run, seed=12, step=12)
    assert_takes(run, 12)


def test_sharded_master_weights_are_the_model_at_the_top_that_they_round_to(run):
    masters = {f"model.{name}": tensor.float() * (1 + 2**-12) for name, tensor in weights(10).items()}
    save_dcp(masters, run / "checkpoint-10/pytorch_model_fsdp_0")
    save_model(run, seed=10)
    assert_takes(run, 10)


def test_best_and_final_are_the_trainers_own_in_any_letter_case(run):
    save_as_trainer(run, 5, of=15)
    assert_refused(convert(run, iteration="best"), "names no best save")
    save_as_trainer(run, 10, of=15, best=5)
    assert_refused(convert(run, iteration="final"), "step 10 of 15")
    save_as_trainer(run, 15, best=10)
    save_model(run, seed=10)  # as `load_best_model_at_end` leaves it
    assert_takes(run, 10, iteration="Best", to="HF", dtype="BF16")
    assert_takes(run, 15, iteration="FINAL")
    (run / "checkpoint-10/model.safetensors").unlink()
    assert_refused(convert(run, iteration="best"), "checkpoint-10")


@pytest.mark.parametrize("name", ["step=10.ckpt", "last.ckpt"])
def test_a_newest_save_that_is_cut_short_is_named_while_it_is_written_and_refused_after(run, name):
    save_as_lightning(run / "step=5.ckpt", 5)
    os.truncate(save_as_lightning(run / name, 10), 3000)
    assert f"unfinished: {name}" in assert_takes(run, 5).err
    backdate(run, days=1)
    assert_refused(convert(run), name, "--iteration 5")
    assert_takes(run, 5, iteration=5)
