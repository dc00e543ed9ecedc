"""`--to deepspeed`, read back with torch. test_real_deepspeed.py lets DeepSpeed load it."""

import pytest
import torch

from tests.helpers import assert_refused, assert_same_tensors, cli, ok, save_dcp, tiny_model
from tests.targets.migrate import adam
from tests.targets.migrate.saving import trained


@pytest.fixture
def moved(tmp_path):
    model, optimizer = trained(tiny_model("qwen2", tie_word_embeddings=True))
    model.save_pretrained(tmp_path / "origin")
    save_dcp(adam.state_of(model, optimizer), tmp_path / "run")
    result = ok("migrate", tmp_path / "run", tmp_path / "out", origin_hf_dir=tmp_path / "origin", to="deepspeed")
    return model, optimizer, result


def test_each_parameter_has_its_folder_and_the_groups_keep_their_order(moved, tmp_path):
    model, optimizer, result = moved
    zero = tmp_path / "out" / (tmp_path / "out" / "latest_universal").read_text() / "zero"
    files = {f"{path.parent.name}:{path.stem.replace('fp32', 'master')}": torch.load(path) for path in zero.glob("*/*")}
    tensors = {name: saved["param"] if isinstance(saved, dict) else saved for name, saved in files.items()}
    assert_same_tensors(tensors, adam.tensors_of(model, optimizer))
    groups = torch.load(zero / "optimizer_state.pt")["param_groups"]
    assert [{key: group[key] for key in adam.SETTINGS} for group in groups] == adam.settings_of(optimizer)
    assert '"load_universal": true' in result.out and "param_groups[1].update(" in result.out


def test_the_output_is_a_run_that_can_move_on(moved, tmp_path):
    model, optimizer, _ = moved
    ok("migrate", tmp_path / "out", tmp_path / "again", to="deepspeed")
    ok("migrate", tmp_path / "again", tmp_path / "back", origin_hf_dir=tmp_path / "origin", to="dcp")
    other = tiny_model("qwen2", 1, torch.float32, tie_word_embeddings=True)
    adam.assert_resumes_as(tmp_path / "back", model, optimizer, other)


def test_it_takes_no_weights_alone(tmp_path):
    assert_refused(cli("convert", tmp_path, tmp_path / "out", to="deepspeed"), "hf, megatron, dcp")
