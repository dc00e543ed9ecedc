"""Each way in which DeepSpeed saves, and what can be wrong with such a save."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from ckptjobs.tensors.reader import Reader
from ckptjobs.trainers import runs
from tests.helpers import assert_refused, assert_same_bits, assert_same_tensors, cli, hf_weights, ok, on_ranks, swap
from tests.trainers.deepspeed.training import MOMENTS, SETUPS, WRAPPED, build, train_every_way
from tests.trainers.sat import saving as sat

MODEL = "mp_rank_00_model_states.pt"
MODEL_1 = f"zero_pp_rank_1_{MODEL}"
OPTIMIZER_0, OPTIMIZER_1 = (f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1))


@dataclass
class Runs:
    root: Path
    held: dict

    def origin(self, setup):
        folder = self.root / "origins" / setup
        if not folder.exists():
            build(**SETUPS[setup][2]).save_pretrained(folder)
        return folder

    def on_disk(self, setup, step, folder, dtype=None):
        """What `save_pretrained` writes for the masters."""
        model, masters = build(**SETUPS[setup][2]), self.held[setup, step]["master"]
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = masters[name].to(dtype or masters[name].dtype)
        model.save_pretrained(folder / "want")
        return hf_weights(folder / "want")

    def copy(self, setup, folder, tag=""):
        return Path(shutil.copytree(self.root / setup / tag, folder))

    def convert(self, setup, source, folder, job="deepspeed-to-hf", **flags):
        return cli(job, input_dir=source, origin_hf_dir=self.origin(setup), output_dir=folder / "out", **flags)

    def assert_converts(self, setup, source, step, folder, **flags):
        result = self.convert(setup, source, folder, force=True, **flags)
        assert result.status == 0, result.err
        assert_same_tensors(hf_weights(folder / "out"), self.on_disk(setup, step, folder))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("a team's runs")
    return Runs(root, on_ranks(2, train_every_way, root)[0])


def edit(path, change):
    tree = torch.load(path, weights_only=False)
    change(tree)
    torch.save(tree, path)


def finished(root):
    return {save.iteration: save.finished for save in runs.saves(root)}


@pytest.mark.parametrize("setup", SETUPS)
def test_the_output_is_the_masters_of_the_tag_that_latest_names(trained, tmp_path, setup):
    trained.assert_converts(setup, trained.root / setup, 1, tmp_path)


@pytest.mark.parametrize("setup", WRAPPED)
def test_a_wrapper_whose_state_dict_has_other_names_than_its_parameters_gives_one_model(trained, tmp_path, setup):
    run = trained.root / f"{setup}, wrapped"
    assert_refused(trained.convert(setup, run, tmp_path), "v_head.weight")
    trained.assert_converts(setup, run, "wrapped", tmp_path, drop="v_head.*")


@pytest.mark.parametrize("setup", ["stage 2", "stage 3, sub-groups"])
def test_a_universal_checkpoint_gives_the_same(trained, tmp_path, setup):
    trained.copy(setup, tmp_path / "run" / "global_step1_universal", "global_step1_universal")
    shutil.copy(trained.root / setup / "latest_universal", tmp_path / "run")
    trained.assert_converts(setup, tmp_path / "run", 1, tmp_path)


@pytest.mark.parametrize("job", ["deepspeed-to-hf", "convert"])
@pytest.mark.parametrize(("inside", "flags"), [("", {"tag": "best"}), ("", {"iteration": 2}), ("best", {})])
def test_a_tag_is_chosen_by_name_by_step_or_by_path(trained, tmp_path, job, inside, flags):
    trained.assert_converts("stage 2", trained.root / "stage 2" / inside, 2, tmp_path, job=job, **flags)
    assert json.loads((tmp_path / "out/ckptjobs.json").read_text())["source"]["iteration"] == 2


@pytest.mark.parametrize(
    ("flags", "mentions"),
    [({"tag": "final"}, ["final", "best", "global_step1"]), ({"tag": "best", "iteration": 2}, ["--iteration"])],
)
def test_a_choice_that_names_no_one_save_is_refused(trained, tmp_path, flags, mentions):
    assert_refused(trained.convert("stage 2", trained.root / "stage 2", tmp_path, **flags), *mentions)


@pytest.mark.parametrize(
    ("setup", "tag"),
    [
        *((setup, "global_step1") for setup in SETUPS if setup not in ("stage 0", "stage 2, reordered")),
        ("stage 2", "global_step1_universal"),
        ("stage 3, sub-groups", "global_step1_universal"),
    ],
)
def test_adams_state_is_that_of_the_engine(trained, setup, tag):
    optimizer = runs.open_any(trained.root / setup / tag)[1].read_optimizer()

    held = trained.held[setup, 1]
    assert (optimizer.step, optimizer.samples) == (1, 4)
    with Reader() as reader:
        for name, master in held["master"].items():
            [group] = optimizer.groups_of(name)
            if name not in held["exp_avg"]:
                assert group is None
                continue
            assert (group.lr, group.weight_decay) == ((0.01, 0.1) if master.ndim > 1 else (0.02, 0.0))
            for slot in ("master", *MOMENTS):
                assert_same_bits(torch.from_numpy(optimizer.slots[slot][name].values(reader)), held[slot][name], name)


def test_lightnings_folders_are_a_run_and_the_newest_may_be_the_last(trained, tmp_path):
    for name, tag in {"epoch=0-step=1.ckpt": "global_step1", "last.ckpt": "best"}.items():
        trained.copy("stage 3", tmp_path / "run" / name / "checkpoint", tag)
        (tmp_path / "run" / name / "latest").write_text("checkpoint")

    assert finished(tmp_path / "run") == {1: True, 2: True}
    trained.assert_converts("stage 3", tmp_path / "run", 2, tmp_path)
    trained.assert_converts("stage 3", tmp_path / "run/epoch=0-step=1.ckpt", 1, tmp_path)


def test_of_accelerates_two_models_neither_is_picked_in_silence(trained, tmp_path):
    save = tmp_path / "run/checkpoint_0"
    trained.copy("stage 2", save / "pytorch_model", "global_step1")
    trained.copy("stage 2", save / "pytorch_model_1", "best")
    (save / "latest").write_text("pytorch_model_1")

    for source in (save, save.parent):
        assert_refused(trained.convert("stage 2", source, tmp_path), "pytorch_model_1", "--tag")
    trained.assert_converts("stage 2", save, 1, tmp_path, tag="pytorch_model")


def test_a_model_beside_the_tag_keeps_its_fingerprint_and_its_job(trained, tmp_path):
    save = tmp_path / "run/checkpoint-1"
    build(buffers=True).save_pretrained(save)
    before = runs.at(save).fingerprint
    trained.copy("stage 3", save / "global_step1", "global_step1")
    (save / "latest").write_text("global_step1")

    assert runs.at(save).fingerprint == before
    for source in (save, save.parent):
        trained.assert_converts("stage 3", source, 1, tmp_path, job="convert")
        assert trained.convert("stage 3", source, tmp_path, "fsdp-to-hf", force=True).status == 0
        assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(save))


@pytest.mark.parametrize("setup", ["stage 2", "stage 3"])
def test_a_first_save_is_unfinished_until_every_file_is_whole(trained, tmp_path, setup):
    whole, tag = trained.root / setup / "global_step1", tmp_path / "run/global_step1"
    tag.mkdir(parents=True)
    for file in sorted(whole.iterdir(), key=lambda path: "optim" in path.name):
        for part in (b"", file.read_bytes()[:-40]):
            assert finished(tag.parent) == {1: False}
            (tag / file.name).write_bytes(part)
        assert_refused(trained.convert(setup, tag.parent, tmp_path), "no save is finished")
        shutil.copy(file, tag)
    assert finished(tag.parent) == {1: True}

    (tag.parent / "latest").write_text("global_step1")  # older releases write it when rank 0 is done
    (tag / OPTIMIZER_1).unlink()
    assert finished(tag.parent) == {1: False}


def test_without_optimizer_files_stage_2_gives_the_training_weights_and_says_so(trained, tmp_path):
    run = trained.copy("stage 2, reordered", tmp_path / "run")
    for name in (OPTIMIZER_0, OPTIMIZER_1):
        (run / "global_step1" / name).unlink()

    assert "not the masters" in trained.convert("stage 2, reordered", run, tmp_path).err
    assert_same_tensors(
        hf_weights(tmp_path / "out"), trained.on_disk("stage 2, reordered", 1, tmp_path, torch.bfloat16)
    )


@pytest.mark.parametrize("fault", ["missing", "cut", "from a later step"])
@pytest.mark.parametrize(
    ("setup", "file"),
    [("stage 2", MODEL), ("stage 2", OPTIMIZER_1), ("stage 3", MODEL_1), ("stage 3", OPTIMIZER_0)],
)
def test_a_faulty_rank_file_is_refused_by_name(trained, tmp_path, setup, file, fault):
    run = trained.copy(setup, tmp_path / "run")
    path = run / "global_step1" / file
    data = (run / "best" / file).read_bytes() if fault == "from a later step" else path.read_bytes()[:-100]
    path.unlink()
    if fault != "missing":
        path.write_bytes(data)

    assert_refused(trained.convert(setup, run, tmp_path), file)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("setup", "other", "file", "place"),
    [
        ("stage 2, offloaded", "stage 2, reordered", OPTIMIZER_1, OPTIMIZER_1),
        ("BF16_Optimizer", "BF16_Optimizer", OPTIMIZER_0, OPTIMIZER_1),
        ("stage 2", "stage 3", OPTIMIZER_1, OPTIMIZER_1),
        ("stage 3", "stage 3, sub-groups", OPTIMIZER_1, OPTIMIZER_1),
        ("stage 3", "stage 3", OPTIMIZER_1, OPTIMIZER_1.replace("rank_1", "rank_2")),
    ],
)
def test_a_file_of_the_same_step_from_another_run_or_rank_is_refused(trained, tmp_path, setup, other, file, place):
    tag = trained.copy(setup, tmp_path / "tag", "global_step1")
    shutil.copy(trained.root / other / "global_step1" / file, tag / place)
    assert_refused(trained.convert(setup, tag, tmp_path), place)


@pytest.mark.parametrize("file", [OPTIMIZER_1, MODEL_1])
def test_stage_3_files_under_each_others_names_are_refused(trained, tmp_path, file):
    tag = trained.copy("stage 3, sub-groups", tmp_path / "tag", "global_step1")
    swap(tag / file, tag / file.replace("pp_rank_1", "pp_rank_0"))
    assert_refused(trained.convert("stage 3, sub-groups", tag, tmp_path), f"was saved as {file}")


@pytest.mark.parametrize("setup", ["stage 2", "stage 3, sub-groups"])
def test_files_that_are_named_after_ulysses_ranks_are_plain_zero(trained, tmp_path, setup):
    run = trained.copy(setup, tmp_path / "run")
    for path in list(run.glob("global_step1/*zero_pp_rank_1_*")):
        path.rename(path.with_name(path.name.replace("mp_rank_00", "mp_rank_01")))

    assert finished(run)[1]
    trained.assert_converts(setup, run, 1, tmp_path)


@pytest.mark.parametrize(
    ("sign", "name"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        (OPTIMIZER_1.replace("mp_rank_00", "mp_rank_01"), "tensor parallelism"),
        ("layer_03-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe"),
        ({"mp_world_size": 2}, "tensor parallelism"),
        ({"ds_autoep_layers": [{"num_experts": 4}]}, "expert parallelism"),
        ({"ds_config": {"zero_optimization": {"stage": 3, "mics_shard_size": 1}}}, "MiCS"),
    ],
)
def test_what_is_cut_in_other_ways_is_refused_by_name(trained, tmp_path, sign, name):
    tag = trained.copy("stage 2", tmp_path / "tag", "global_step1")
    if isinstance(sign, str):
        shutil.copy(tag / MODEL, tag / sign)
    else:
        edit(tag / MODEL, lambda tree: tree.update(sign))
    assert_refused(trained.convert("stage 2", tag, tmp_path, "convert"), name)


def test_sat_trained_with_deepspeed_is_still_sats(trained, tmp_path):
    facts = {"ds_version": "0.14.0", "buffer_names": [], "mp_world_size": 1, "global_steps": 100, "iteration": 100}
    model = sat.Model()
    run = sat.save_ranks(model.ranks(1), tmp_path / "sat", config=model.config(1), beside=facts | {"param_shapes": []})

    assert finished(run) == {100: True}
    assert json.loads(ok("inspect", run, json=True).out)["trainer"] == "SAT"
    assert_refused(trained.convert("stage 2", run, tmp_path), "sat-reshard")
    ok("sat-reshard", input_dir=run, output_dir=tmp_path / "tp2", target_tp=2)
    assert_refused(cli("sat-reshard", input_dir=trained.root / "stage 2", output_dir=tmp_path / "out"), "DeepSpeed")


def test_inspect_counts_a_tied_weight_once(trained):
    facts = json.loads(ok("inspect", trained.root / "stage 3, sub-groups", json=True).out)
    assert (facts["trainer"], facts["ranks"], facts["iteration"]) == ("DeepSpeed", 2, 1)
    assert facts["parameters"] == build(tied=True).num_parameters()
