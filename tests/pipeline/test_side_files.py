"""Only a model's files go out, and no weights beside the model are skipped."""

import json
import shlex

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, save_dcp, snapshot, tiny_model
from tests.pipeline.test_match_origin import edit_config

MODEL = {"ckptjobs.json", "config.json", "generation_config.json", "model.safetensors"}
HEAD = {"v_head.summary.weight": torch.ones(1, 24)}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"file": "of {name}"}}')


def details(folder):
    return json.loads((folder / "ckptjobs.json").read_text())["details"]


@pytest.fixture
def save(tmp_path):
    tiny_model(seed=1).save_pretrained(tmp_path / "origin")
    tiny_model().save_pretrained(tmp_path / "in")
    return tmp_path / "in"


def test_from_a_trainers_folder_only_the_files_that_a_model_needs_go_out(tmp_path, save):
    needed = ["tokenizer.bin", "spk_dict.pt", "modeling_own.py", "layers.py", "table.csv", "LICENSE"]
    private = [".env", "training_args.bin", "wandb/run/args.json", "train.jsonl", "train.py", "data/secret.json"]
    write(save, *needed, *private)
    (save / "modeling_own.py").write_text("from .layers import Block\nTABLE = 'table.csv'")
    edit_config(save, auto_map={"AutoModel": "modeling_own.Own"})
    ok("convert", save, tmp_path / "out")
    assert set(snapshot(tmp_path / "out")) == MODEL | set(needed)
    assert set(details(tmp_path / "out")["left_behind"]) == {name.partition("/")[0] for name in private}


def test_no_folder_gives_hidden_files_pickles_or_what_a_link_reaches_outside(tmp_path, save):
    origin, kept = tmp_path / "origin", ["figures/plot.json", "notes.txt", "original/params.json"]
    write(origin, *kept, ".env", ".git/config", "figures/.key", "cache.pkl", "params.json")
    write(tmp_path, "private/train.jsonl", "shared/merges.txt")
    links = {"data": "../private", "train.jsonl": "../private/train.jsonl", "key.txt": ".env", "gone": "nowhere"}
    for name, target in (links | {"merges.txt": "../shared/merges.txt", "again.txt": "notes.txt"}).items():
        (origin / name).symlink_to(target)
    ok("convert", save, tmp_path / "out", origin_hf_dir=origin)
    assert set(snapshot(tmp_path / "out")) == MODEL | {*kept, "merges.txt", "again.txt"}

    (origin / "vocab.txt").symlink_to("../private/train.jsonl")
    assert_refused(cli("convert", save, tmp_path / "no", origin_hf_dir=origin), "vocab.txt", "link")


def test_a_dcp_save_with_its_own_config_gives_a_folder_that_reads_as_a_model(tmp_path):
    model = tiny_model()
    model.config.save_pretrained(save_dcp(model.state_dict(), tmp_path / "in"))
    ok("convert", tmp_path / "in", tmp_path / "out")
    assert set(snapshot(tmp_path / "out")) == MODEL - {"generation_config.json"}
    ok("diff", tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("origin", [None, "origin"])
def test_a_value_head_and_an_embedders_layers_are_carried(tmp_path, save, origin):
    for folder, scale in ((save, 1), (tmp_path / "origin", 2)):
        write(folder, "1_Pooling/config.json", "2_Dense/config.json", "trainer_state.json")
        (folder / "modules.json").write_text(json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense")]))
        for name in ("value_head.safetensors", "2_Dense/model.safetensors"):
            save_file({"weight": torch.ones(3) * scale}, folder / name)
    ok("convert", save, tmp_path / "out", origin_hf_dir=origin and tmp_path / origin)
    written = ("ckptjobs.json", "config.json", "trainer_state.json")
    got, want = snapshot(tmp_path / "out", written), snapshot(save, written)
    assert got.keys() == want.keys() and all(got[name] == want[name] for name in want if name != "model.safetensors")

    assert_refused(cli("convert", save, tmp_path / "dcp", to="dcp"), "value_head.safetensors", "2_Dense/*")
    ok("convert", save, tmp_path / "dcp", to="dcp", leave_behind=["value_head.*", "2_Dense/*"])


def test_a_carried_head_with_nan_is_refused(tmp_path, save):
    save_file({"head.weight": torch.tensor([1.0, torch.nan])}, save / "value_head.safetensors")
    assert_refused(cli("convert", save, tmp_path / "out"), "1 value is NaN", "head.weight")


@pytest.mark.parametrize("folder", ["in", "origin"])
@pytest.mark.parametrize("name", ["model_1.safetensors", "ema.pt", "projector/pytorch_model.bin"])
@pytest.mark.parametrize("flag", ["--carry", "--leave-behind"])
def test_unknown_weights_are_refused_by_name_and_either_advice_works(tmp_path, save, folder, name, flag):
    path = tmp_path / folder / name
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(HEAD, path)
    command = ["convert", save, tmp_path / "out", "--origin-hf-dir", tmp_path / "origin"]
    result = cli(*command)
    assert_refused(result, name)
    advice = shlex.split(result.err[result.err.index(flag) :].split(". ")[0])
    ok(*command, *advice)
    assert (tmp_path / "out" / name).exists() == (flag == "--carry")


def test_the_trainers_own_files_and_other_formats_are_left_behind_and_listed(tmp_path, save):
    for name in ("optimizer.pt", "pytorch_model.bin", *(f"rng_state_{rank}.pth" for rank in range(8))):
        torch.save(HEAD, save / name)
    torch.save(torch.arange(5), save / "tokens.pt")
    write(save, "tf_model.h5")
    ok("convert", save, tmp_path / "out")
    listed = ["optimizer.pt", "pytorch_model.bin", "rng_state_*.pth", "tf_model.h5", "tokens.pt"]
    assert details(tmp_path / "out")["left_behind"] == listed


def test_one_file_of_a_save_can_be_the_input(tmp_path, save):
    policy = tiny_model(seed=2).state_dict()
    save_file(policy, save / "model_1.safetensors")
    ok("convert", save / "model_1.safetensors", tmp_path / "out")
    assert_same_tensors(hf_weights(tmp_path / "out"), policy)


def test_a_megatron_flag_that_is_ignored_stays_out_of_the_receipt(tmp_path, save):
    ok("convert", save, tmp_path / "megatron", to="megatron")
    ok("convert", tmp_path / "megatron", tmp_path / "out", origin_hf_dir=save, num_layers=3, wandb_key="a-secret")
    receipt = (tmp_path / "out" / "ckptjobs.json").read_text()
    assert "--num-layers 3" in receipt and "a-secret" not in receipt


def test_an_unknown_flag_is_called_unknown(tmp_path, save):
    assert_refused(cli("convert", save, tmp_path / "out", frobnicate=3), "--frobnicate: there is no such option")
    assert_refused(cli("convert", save, tmp_path / "out", num_layers=3), "--num-layers", "does not apply here")
