"""What does not depend on the number of ranks, in a process that has no group."""

import io
import os
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from ckptjobs import Refusal
from ckptjobs import rank0_load_and_broadcast_weights as load
from ckptjobs.live import storage
from tests.helpers import assert_same_tensors, save_dcp
from tests.live.models import ModelState, Net
from tests.trainers.megatron_llm.comparing import assert_same_trees


class OwnReader(dcp.FileSystemReader):
    pass


@dataclass
class Progress:
    step: int


class Bomb:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


readers = pytest.mark.parametrize("reader", [dcp.FileSystemReader, OwnReader])


@readers
def test_values_that_are_no_tensors_come_back(tmp_path, reader):
    saved = {"lr": np.float64(0.5), "betas": (0.9, 0.8), "seen": {1, 2}, "rng": np.random.RandomState(1).get_state()}
    saved |= {"groups": [{"names": ["a", "b"], "scale": torch.tensor(2.0)}], "nothing": None, "empty": torch.ones(0, 3)}
    save_dcp({"trainer": saved, "extra": io.BytesIO(b"bytes")}, tmp_path)
    blank = dict.fromkeys(saved, 0) | {"groups": [{"names": [], "scale": torch.tensor(0.0)}], "empty": torch.ones(0, 3)}
    state = {"trainer": blank, "extra": None}

    load(state, reader(tmp_path), strict=True)

    assert_same_trees(state["trainer"], saved)
    assert state["extra"].getvalue() == b"bytes"


def test_param_groups_that_an_old_torch_saved_as_one_value_are_loaded(tmp_path):
    with pytest.warns(UserWarning):
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        dcp.save({"optimizer.param_groups": [{"lr": 0.5}]}, checkpoint_id=tmp_path, planner=planner, no_dist=True)
    state = {"optimizer": {"param_groups": [{"lr": 0.1}]}}
    assert load(state, dcp.FileSystemReader(tmp_path), strict=True).unused == []
    assert state == {"optimizer": {"param_groups": [{"lr": 0.5}]}}


def test_no_code_of_the_checkpoint_runs(tmp_path):
    folder = save_dcp({"value": Bomb(tmp_path / "ran")}, tmp_path / "in")
    with pytest.raises(Refusal, match="value"):
        load({"value": None}, dcp.FileSystemReader(folder))
    (folder / ".metadata").write_bytes(pickle.dumps(Bomb(tmp_path / "ran")))
    with pytest.raises(Refusal, match="metadata"):
        load({"value": None}, dcp.FileSystemReader(folder))
    assert not (tmp_path / "ran").exists()


def test_a_class_that_the_user_allows_is_loaded(tmp_path):
    state = {"progress": None}
    with torch.serialization.safe_globals([Progress]):
        load(state, dcp.FileSystemReader(save_dcp({"progress": Progress(7)}, tmp_path)))
    assert state["progress"] == Progress(7)


@readers
def test_a_missing_key_is_named_and_keeps_its_value_and_strict_changes_nothing(tmp_path, caplog, reader):
    saved, model, before = Net(seed=1).state_dict(), Net(seed=2), Net(seed=2).state_dict()
    saved["spare"] = saved.pop("up.bias")
    save_dcp({"model": saved}, tmp_path)
    with pytest.raises(Refusal, match=r"model\.up\.bias"):
        load({"model": ModelState(model)}, reader(tmp_path), strict=True)
    assert_same_tensors(model.state_dict(), before)

    result = load({"model": ModelState(model)}, reader(tmp_path))

    assert (result.missing, result.unused, len(result.loaded)) == (["model.up.bias"], ["model.spare"], len(saved) - 1)
    assert "model.up.bias" in caplog.text
    assert_same_tensors(model.state_dict(), {name: saved.get(name, tensor) for name, tensor in before.items()})


def test_a_weight_that_the_checkpoint_lacks_stays_on_the_meta_device(tmp_path):
    saved = {name: tensor for name, tensor in Net(seed=1).state_dict().items() if name != "up.bias"}
    model = Net(seed=2).to("meta")
    load({"model": model}, dcp.FileSystemReader(save_dcp({"model": saved}, tmp_path)))
    assert_same_tensors({name: t for name, t in model.state_dict().items() if not t.is_meta}, saved)


@pytest.mark.parametrize("left_out", ["embed.weight", "head.weight"])
def test_either_name_of_a_tied_weight_fills_it(tmp_path, left_out):
    want, model = Net(seed=1, tied=True).state_dict(), Net(seed=2, tied=True)
    save_dcp({"model": {name: tensor for name, tensor in want.items() if name != left_out}}, tmp_path)
    load({"model": ModelState(model)}, dcp.FileSystemReader(tmp_path), strict=True)
    assert_same_tensors(model.state_dict(), want)


def test_two_different_weights_are_not_loaded_into_one(tmp_path):
    save_dcp({"model": Net(seed=1)}, tmp_path)
    with pytest.raises(Refusal, match=r"model\.embed\.weight and model\.head\.weight"):
        load({"model": ModelState(Net(seed=2, tied=True))}, dcp.FileSystemReader(tmp_path))


def test_another_reader_is_asked_for_one_slab_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_SLAB", 100)
    want, model = {name: t.contiguous() for name, t in Net(seed=1).state_dict().items()}, Net(seed=2)
    save_file({f"model.{name}": tensor for name, tensor in want.items()}, tmp_path / "model.safetensors")
    load({"model": ModelState(model)}, dcp.HuggingFaceStorageReader(str(tmp_path)), strict=True)
    assert_same_tensors(model.state_dict(), want)
