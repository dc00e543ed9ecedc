"""Saves of `torch_checkpointing`'s own, from FSDP2 on three ranks, over which no size divides."""

import json
import shutil

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, on_ranks, tiny_model
from tests.targets.migrate import adam


def _gather_on_the_cpu():
    tensor = torch.tensor
    torch.tensor = lambda *args, device=None, **keywords: tensor(*args, **keywords)
    torch.Tensor.cuda = lambda self: self


def _save(root):
    from torch_checkpointing.checkpoint_layout import LayoutInfo, SafetensorsSerialization
    from torch_checkpointing.checkpoint_manager import CheckpointManager
    from torch_checkpointing.default_resharder import DefaultResharder
    from torch_checkpointing.schema import ItemSpec
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    model = fully_shard(tiny_model(seed=1, dtype=torch.float32), mesh=init_device_mesh("cpu", (3,)))
    weights, moments = get_state_dict(model, adam.step_towards_zero(adam.adamw(model)))
    _gather_on_the_cpu()
    bare = LayoutInfo("rank_{rank}/weights.safetensors", SafetensorsSerialization())
    for name, layout in {"dtensors": None, "safetensors": bare}.items():
        config = CheckpointManager.Config.with_sync_save()
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        config.items = {
            "model": ItemSpec(resharder=DefaultResharder(), layout=layout),
            "optimizer": ItemSpec(resharder=DefaultResharder()),
        }
        manager = config.build()
        manager.save(str(root / name / "step-3"), {"model": weights, "optimizer": moments, "step": 3})
        manager.close()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("items")
    tiny_model(dtype=torch.float32).save_pretrained(root / "origin")
    on_ranks(3, _save, root, seconds=120)
    return root


@pytest.mark.parametrize("name", ["dtensors", "safetensors"])
def test_uneven_shards_give_the_model_and_its_optimizer(root, tmp_path, name):
    model = tiny_model(seed=1, dtype=torch.float32)
    optimizer = adam.step_towards_zero(adam.adamw(model))

    ok("convert", root / name, tmp_path / "hf", origin_hf_dir=root / "origin")
    ok("migrate", root / name, tmp_path / "moved", origin_hf_dir=root / "origin")

    torch.testing.assert_close(hf_weights(tmp_path / "hf"), dict(model.state_dict()))
    other = tiny_model(seed=2, dtype=torch.float32)
    resumed = adam.resume(other, adam.adamw(other), tmp_path / "moved")
    assert_same_tensors(other.state_dict(), hf_weights(tmp_path / "hf"))
    torch.testing.assert_close(adam.tensors_of(other, resumed), adam.tensors_of(model, optimizer))


def test_a_save_that_is_not_whole_is_neither_taken_nor_converted(root, tmp_path):
    run = tmp_path / "run"
    for name in ("step-3", "step-4", "tmp_step-5"):
        shutil.copytree(root / "dtensors" / "step-3", run / name)
    (run / "step-4" / "model_2.pt").unlink()

    facts = json.loads(ok("inspect", run, json=True).out)

    assert (facts["trainer"], facts["iteration"]) == ("torch_checkpointing", 3)
    assert [save["finished"] for save in facts["iterations"]] == [True, False]
    for name, mention in {"step-4": "model_2.pt", "tmp_step-5": "did not finish"}.items():
        assert_refused(cli("convert", run / name, tmp_path / "out", origin_hf_dir=root / "origin"), mention)
    ok("init", run, tmp_path / "m.yaml", origin_hf_dir=root / "origin")
    ok("run", tmp_path / "m.yaml")
    ok("diff", tmp_path / "hf" / "run" / "0000003", run / "step-3")
