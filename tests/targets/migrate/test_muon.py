"""torch's Muon for the layers' matrices, beside AdamW for the rest."""

import pytest
import torch

from tests.helpers import assert_refused, assert_same_tensors, cli, ok, save_dcp, tiny_model
from tests.targets.migrate import adam
from tests.trainers.own_names.test_torchtitan import as_torchtitan


def optimizers_of(model, lr=0.02):
    matrices = [param for name, param in model.named_parameters() if param.ndim == 2 and ".layers." in name]
    others = [param for param in model.parameters() if all(param is not matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, lr=lr, momentum=0.5 + lr), torch.optim.AdamW(others, lr=lr / 2)]


def train(optimizers, steps=1):
    for optimizer in optimizers * steps:
        adam.step_towards_zero(optimizer)
    return optimizers


@pytest.fixture
def model(tmp_path):
    model = tiny_model(dtype=torch.float32)
    model.save_pretrained(tmp_path / "origin")
    return model


def migrate(tmp_path, to):
    return cli("migrate", tmp_path / "run", tmp_path / "out", origin_hf_dir=tmp_path / "origin", to=to)


def test_the_moved_run_takes_the_same_next_step(model, tmp_path):
    optimizers = train(optimizers_of(model), steps=2)
    save_dcp(adam.state_of(model, optimizers), tmp_path / "run")

    result = migrate(tmp_path, "dcp")

    assert result.status == 0 and "torch.optim.Muon" in result.out and "torch.optim.AdamW" in result.out
    other = tiny_model(seed=1, dtype=torch.float32)
    train(adam.resume(other, optimizers_of(other, lr=0.3), tmp_path / "out"))
    train(optimizers)
    assert_same_tensors(other.state_dict(), model.state_dict())
    assert "Muon" in ok("inspect", tmp_path / "out").out
    ok("diff", tmp_path / "run", tmp_path / "out", optimizer=True)


def test_joining_its_matrices_is_refused_with_the_reason(model, tmp_path):
    save_dcp(adam.state_of(model, train(optimizers_of(model))), tmp_path / "run")
    assert_refused(migrate(tmp_path, "megatron"), "Muon", "orthogonal", "gate_proj", "joined")
    assert_refused(migrate(tmp_path, "deepspeed"), "Muon", "--to dcp")


@pytest.mark.parametrize(("matrix", "moves"), [("qkv_linear.wqkv", False), ("wo", True)])
def test_a_matrix_of_torchtitans_moves_unless_it_would_be_cut(model, tmp_path, matrix, moves):
    saved, name = as_torchtitan(model.state_dict(), model.config), f"layers.0.attention.{matrix}.weight"
    [group] = torch.optim.Muon([torch.zeros(2, 3)]).param_groups
    saved |= {f"optimizer.param_groups.{name}.{key}": value for key, value in group.items() if key != "params"}
    save_dcp(saved | {f"optimizer.state.{name}.momentum_buffer": saved[name] / 3}, tmp_path / "run")
    result = migrate(tmp_path, "dcp")
    if moves:
        assert result.status == 0, result.err
    else:
        assert_refused(result, "Muon", "wqkv", "cut")
