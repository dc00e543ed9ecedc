"""Every way in which Megatron stores a model gives that model's bits, and every damaged one is refused."""

import argparse
import io
import json
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint import DefaultSavePlanner

from ckptjobs.tensors.values import same_bits
from ckptjobs.trainers import runs
from ckptjobs.trainers.megatron import huggingface as megatron_model
from ckptjobs.trainers.megatron.trainer import MEGATRON
from tests.helpers import assert_refused, swap, tiny_model, words
from tests.trainers.megatron.writer import EMBEDDING, OUTPUT, save_megatron

ITERATION = "iter_0000020"


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", {}),
        ("llama", {"args": None, "iteration": "release"}),
        ("llama", {"format": "fsdp_dtensor"}),
        ("llama", {"format": "legacy"}),
        ("llama", {"format": "legacy", "tp": 4}),  # more ranks than key-value heads
        ("llama", {"format": "legacy", "tp": 2, "pp": 3, "args": None}),
        ("llama", {"format": "legacy", "pp": 4, "stages": [0, 2, 1, 0]}),
        ("deep", {}),
        ("deep", {"format": "legacy", "tp": 2}),
        ("deep", {"format": "legacy", "pp": 2, "stages": [1, 3, 2, 2, 3, 1]}),
        ("tied", {}),
        ("tied", {"format": "legacy", "tp": 2, "pp": 3}),
        ("tied", {"format": "legacy", "pp": 3, "args": None}),
        ("moe", {}),
        ("moe", {"format": "fsdp_dtensor"}),
        ("moe", {"format": "legacy"}),
        ("moe", {"format": "legacy", "ep": 3, "args": None}),
        ("moe", {"format": "legacy", "pp": 2, "args": None}),
        ("moe", {"format": "legacy", "tp": 2, "pp": 2, "ep": 3, "experts": "sequential"}),
        ("moe", {"format": "legacy", "tp": 2, "ep": 4, "etp": 1}),
        ("moe", {"format": "legacy", "tp": 2, "ep": 2, "etp": 1, "args": None}),
        ("moe", {"format": "legacy", "tp": 4, "ep": 3, "etp": 2}),
        ("moe", {"format": "legacy", "tp": 4, "ep": 2, "etp": 1}),
        ("moe", {"format": "legacy", "tp": 2, "etp": 1}),
        ("moe", {"format": "legacy", "tp": 2, "ep": 2, "experts": "stacked"}),
        ("moe", {"format": "legacy", "tp": 2, "ep": 2, "experts": "old"}),
        ("square_moe", {"format": "legacy", "ep": 2, "experts": "old"}),
    ],
    ids=str,
)
def test_each_layout_gives_the_models_bits(trained, run, model, layout):
    trained(model).assert_converts(save_megatron(trained(model).model, run, **layout))


def test_singleton_shards_number_layers_and_experts_and_split_the_glu(trained, run):
    def singletons(state, _):
        model = state["model"]
        for key in [key for key in model if key.startswith("decoder.layers.")]:
            for layer, tensor in enumerate(model.pop(key)):
                name = key.replace("layers.", f"layers.{layer}.")
                if ".experts." not in key:
                    model[name] = tensor.clone()
                    continue
                for number, expert in enumerate(tensor):
                    halves = zip(("_w", "_v"), expert.chunk(2), strict=True) if "fc1" in key else [("", expert)]
                    model.update({name.replace("linear", f"{number}.linear") + end: t.clone() for end, t in halves})

    trained("moe").assert_converts(save_megatron(trained("moe").model, run, edit=singletons))


def test_optimizer_state_is_left_out_even_under_a_weights_name(trained, run):
    def with_optimizer(state, _):
        for name, tensor in list(state["model"].items()):
            state["model"][f"chained_0.optimizer.state.fp32_param.{name}"] = tensor.float().flatten() + 1
        state["model"]["decoder.layers.mlp.linear_fc1._extra_state"] = torch.zeros(5, dtype=torch.uint8)

    trained().assert_converts(save_megatron(trained().model, run, edit=with_optimizer))


def test_the_tracker_chooses_and_ckpt_step_overrides_it(trained, run):
    save_megatron(tiny_model(seed=5), run, 300)
    save_megatron(trained().model, run, 90)
    trained().assert_converts(run)
    save_megatron(tiny_model(seed=6), run, 200)
    trained().assert_converts(run, ckpt_step=90)
    trained().assert_converts(run, iteration=90)


def test_all_formats_and_degrees_read_as_the_same_named_tensors(trained, tmp_path):
    layouts = [{}, {"format": "legacy", "tp": 2, "pp": 2, "ep": 3, "experts": "sequential"}, {"format": "fsdp_dtensor"}]
    saves = [runs.choose(save_megatron(trained("moe").model, tmp_path / str(n), **x)) for n, x in enumerate(layouts)]
    first, *others = (megatron_model.tensors(MEGATRON.read(save).files) for save in saves)

    assert first[EMBEDDING].shape == (101, 24)
    for other in others:
        assert other.keys() == first.keys()
        assert all(same_bits(other[name], first[name]) for name in first)
    assert all(map(MEGATRON.recognises, saves))
    assert not MEGATRON.recognises(runs.choose(trained("moe").origin))
    described = {"format": "legacy", "tp": 2, "pp": 2, "ep": 3, "family": "qwen3_moe", "optimizer_bytes": 0}
    assert megatron_model.describe(MEGATRON.read(saves[1]).files) == described
    assert megatron_model.describe(MEGATRON.read(saves[2]).files)["optimizer_bytes"] > 4 * sum(
        map(torch.numel, trained("moe").model.parameters())
    )


def test_a_plain_copy_imports_neither_torch_nor_transformers(trained, run, tmp_path):
    save_megatron(trained().model, run)
    lines = [
        words("megatron-to-hf", load=run, hf_checkpoint=trained().origin, output_dir=tmp_path / "hf"),
        words("hf-to-megatron", input_dir=tmp_path / "hf", output_dir=tmp_path / "dist"),
        words("megatron-reshard", input_dir=run, output_dir=tmp_path / "legacy", format="legacy", target_tp=2),
    ]
    script = f"import sys; from ckptjobs.cli import main; assert not any(map(main, {lines!r}));"
    script += "assert not {'torch', 'transformers', 'megatron'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("layout", "gone"),
    [
        ({"tp": 2, "pp": 2}, "mp_rank_00_000"),
        ({"tp": 2, "pp": 2}, "mp_rank_01_001"),
        ({"ep": 3}, "mp_rank_00_002"),
        ({"tp": 2, "ep": 2, "etp": 1}, "mp_rank_01_001"),
    ],
    ids=str,
)
def test_a_missing_rank_is_named_even_the_last(trained, run, layout, gone):
    save_megatron(trained("moe").model, run, format="legacy", **layout)
    shutil.rmtree(run / ITERATION / gone)
    assert_refused(trained("moe").convert(run), gone)


def test_folders_of_an_older_save_at_other_degrees_are_refused(trained, run):
    save_megatron(trained().model, run, format="legacy", tp=4)
    save_megatron(trained().model, run, format="legacy", tp=2)
    assert_refused(trained().convert(run), "mp_rank_02", "TP 2")


NORM, PROJECTION = "decoder.final_layernorm.weight", "decoder.layers.0.self_attention.linear_proj.weight"


@pytest.mark.parametrize(
    ("change", "mentions"),
    [
        (lambda state: state.update(iteration=10), ["mp_rank_01", "iteration 10"]),
        (lambda state: state["model"][NORM].add_(1), [NORM, "every TP rank"]),
        (lambda state: state["model"].pop(PROJECTION), [PROJECTION]),
        (lambda state: state["model"].update({PROJECTION: torch.zeros(3)}), [PROJECTION]),
        (lambda state: state["model"].update({PROJECTION: state["model"][PROJECTION].float()}), ["float32"]),
        (lambda state: state["model"].update({PROJECTION: "text"}), ["no plain tensors"]),
        (lambda state: state.update(model={"language_model": {}}), ["before Megatron Core"]),
        (lambda state: state.update(model=[1]), ["not a dict"]),
        (lambda state: state.pop("model"), ["no `model`"]),
    ],
)
def test_a_rank_that_does_not_belong_with_the_others_is_refused(trained, run, change, mentions):
    save_megatron(trained().model, run, format="legacy", tp=2, edit=lambda s, rank: rank == "mp_rank_01" and change(s))
    assert_refused(trained().convert(run), *mentions)


@pytest.mark.parametrize("format", ["torch_dist", "legacy"])
@pytest.mark.parametrize("shape", [(), (3,), (3, 0), (3, 5, 7, 2)], ids=str)
def test_a_tensor_of_any_wrong_shape_is_refused_without_a_traceback(trained, tmp_path, format, shape):
    for part in ("word_embeddings", "linear_qkv.weight", "experts.linear_fc1", "experts.linear_fc2", "router"):

        def misshape(state, _, part=part):
            state["model"].update({name: torch.zeros(shape) for name in state["model"] if part in name})

        run = save_megatron(trained("moe").model, tmp_path / part, format=format, tp=2, edit=misshape)
        assert_refused(trained("moe").convert(run))


@pytest.mark.parametrize("format", ["torch_dist", "legacy"])
def test_a_tensor_without_a_rule_is_refused_until_it_is_dropped(trained, run, format):
    def add(state, rank):
        state["model"]["value_head.weight"] = torch.full((4,), float(rank.endswith("1")))

    save_megatron(trained().model, run, format=format, tp=2, edit=add)
    assert_refused(trained().convert(run), "--drop 'value_head.")
    trained().assert_converts(run, drop="value_head.*")
    assert "value_head.weight" in (run.parent / "out" / "ckptjobs.json").read_text()


def test_a_lost_expert_is_refused(trained, run):
    def lose(state, _):
        state["model"] = {name: t for name, t in state["model"].items() if not re.search(r"weight3$", name)}

    save_megatron(trained("moe").model, run, format="legacy", edit=lose)
    assert_refused(trained("moe").convert(run), "lacks expert 3")


def test_a_tied_copy_that_drifted_is_refused(trained, run):
    def drift(state, _):
        if OUTPUT in state["model"]:
            state["model"][OUTPUT][3, 3] += 1

    save_megatron(trained("tied").model, run, format="legacy", pp=3, edit=drift)
    assert_refused(trained("tied").convert(run), "lm_head.weight")


def test_a_torch_dist_save_without_its_last_file_is_unfinished(trained, run):
    save_megatron(trained().model, run)
    (run / ITERATION / "metadata.json").unlink()
    assert_refused(trained().convert(run), "metadata.json", "did not finish")


def test_a_lost_common_pt_is_refused_because_its_args_could_matter(trained, run):
    save_megatron(trained().model, run)
    (run / ITERATION / "common.pt").unlink()
    assert_refused(trained().convert(run), "common.pt")


def test_args_are_found_in_the_common_state_object_of_newer_saves(trained, run):
    def with_common(state, _):
        torch.save([{"args": argparse.Namespace(rotary_base=77)}], stored := io.BytesIO())
        state["model"]["common_state/shard_0_1"] = stored

    with mock.patch.object(DefaultSavePlanner, "transform_object", lambda self, item, value: value):  # as Megatron's
        save_megatron(trained().model, run, edit=with_common)
    (run / ITERATION / "common.pt").unlink()
    assert_refused(trained().convert(run), "77")


def test_zarr_is_refused_by_name(trained, run):
    save_megatron(trained().model, run)
    (run / ITERATION / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    assert_refused(trained().convert(run), "zarr")


@pytest.mark.parametrize("format", ["torch_dist", "legacy"])
def test_the_old_order_of_qkv_rows_is_refused(trained, run, format):
    save_megatron(trained().model, run, format=format, common={"checkpoint_version": 1.0})
    assert_refused(trained().convert(run), "checkpoint_version")


@pytest.mark.parametrize("degree", [0, -1, "2", 2.5, [2], 10**9, 10**400])
def test_a_senseless_saved_degree_is_refused(trained, run, degree):
    def spoil(state, _):
        state["args"].tensor_model_parallel_size = degree

    assert_refused(trained().convert(save_megatron(trained().model, run, format="legacy", edit=spoil)))


def _numbered(state, rank):
    """As the trainer numbers the ranks of TP 2 with three data-parallel ranks."""
    tensor, stage = map(int, rank.split("_")[2:])
    state["args"] = argparse.Namespace(**vars(state["args"]), rank=6 * stage + tensor)


@pytest.mark.parametrize(
    ("edit", "pairs", "mention"),
    [
        (_numbered, [("00_001", "01_001")], "mp_rank_00_001 holds rank 7's"),
        (_numbered, [("00_001", "00_002"), ("01_001", "01_002")], "mp_rank_00_001 holds rank 12's"),
        (lambda *_: None, [("00_000", "00_001"), ("01_000", "01_001")], "out of order"),
    ],
    ids=["tensor ranks", "middle stages", "first stage, with no rank in args"],
)
def test_legacy_ranks_in_each_others_folders_are_refused(trained, run, edit, pairs, mention):
    save = save_megatron(trained("deep").model, run, format="legacy", tp=2, pp=4, edit=edit) / "iter_0000020"
    trained("deep").assert_converts(run)
    for one, other in pairs:
        swap(save / f"mp_rank_{one}", save / f"mp_rank_{other}")
    assert_refused(trained("deep").convert(run, force=True), mention)


def test_a_legacy_stage_of_another_run_at_the_same_iteration_is_refused(trained, run, tmp_path):
    stage = "iter_0000020/mp_rank_00_001/model_optim_rng.pt"
    save_megatron(trained().model, run, format="legacy", pp=3, args={"seed": 1})
    other = save_megatron(trained().model, tmp_path / "other", format="legacy", pp=3, args={"seed": 2})
    (other / stage).replace(run / stage)
    assert_refused(trained().convert(run), "args.seed", "mp_rank_00_001")
