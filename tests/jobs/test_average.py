"""`average`: the right answer is the weighted sum in float32, taken with torch from the models that were saved."""

import json
import math

import peft
import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, randomized, save_dcp, tiny_model
from tests.pipeline.test_match_origin import edit_config
from tests.pipeline.test_run_files import tokenizer


def mean_of(states, weights=None, dtype=torch.bfloat16):
    weights = weights or [1] * len(states)
    sums = {
        name: sum(state[name].float() * weight for state, weight in zip(states, weights, strict=True))
        for name in states[0]
    }
    return {name: (total / sum(weights)).to(dtype) for name, total in sums.items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("average")
    tiny_model().save_pretrained(root / "origin")
    states = {step: tiny_model(seed=step).state_dict() for step in (50, 90, 100, 200, 1000)}
    for step, state in states.items():
        save_dcp({"model": state}, root / "run" / f"step_{step}")
    return root, states


def average(root, out, *inputs, **flags):
    return cli("average", *inputs or [root / "run"], origin_hf_dir=root / "origin", output_dir=out, **flags)


@pytest.mark.parametrize(
    ("flags", "steps", "weights"),
    [
        ({}, [100, 200, 1000], [1, 1, 1]),
        ({"iteration": 100, "weights": "-1,3,5"}, [50, 90, 100], [-1, 3, 5]),
        ({"iteration": 200, "every": 50, "weights": "ema:0.5"}, [50, 100, 200], [0.25, 0.5, 1]),
        ({"weights": "minus-sqrt"}, [100, 200, 1000], [math.sqrt((i + 1) / 3) - math.sqrt(i / 3) for i in range(3)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [None, "float32", "float16"])
def test_a_window_is_summed_in_float32_and_rounded_once(run, tmp_path, flags, steps, weights, dtype):
    root, states = run
    assert average(root, tmp_path / "out", last=3, dtype=dtype, **flags).status == 0
    want = mean_of([states[step] for step in steps], weights, getattr(torch, dtype or "bfloat16"))
    assert_same_tensors(hf_weights(tmp_path / "out"), want)
    listed = json.loads((tmp_path / "out" / "ckptjobs.json").read_text())["details"]["inputs"]
    assert [(one["iteration"], one["weight"]) for one in listed] == list(zip(steps, weights, strict=True))


@pytest.mark.parametrize("target", ["hf", "megatron", "dcp"])
def test_any_mix_of_formats_goes_to_any_target(run, tmp_path, target):
    root, states = run
    ok("convert", root / "run", tmp_path / "megatron", origin_hf_dir=root / "origin", to="megatron", target_tp=2)
    inputs = [root / "run" / "step_50", tmp_path / "megatron", root / "origin"]
    assert average(root, tmp_path / "out", *inputs, to=target).status == 0
    ok("convert", tmp_path / "out", tmp_path / "back", origin_hf_dir=root / "origin")
    assert_same_tensors(hf_weights(tmp_path / "back"), mean_of([states[50], states[1000], tiny_model().state_dict()]))


def test_adapters_are_merged_before_they_are_averaged(run, tmp_path):
    root, merged = run[0], []
    for seed in (1, 2):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=1, lora_alpha=1, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(tiny_model().float(), config)
        model.save_pretrained(tmp_path / str(seed))
        merged.append(model.merge_and_unload().state_dict())
    inputs = tmp_path / "1", tmp_path / "2"
    assert average(root, tmp_path / "out", *inputs, lora="merge").status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), mean_of(merged))
    assert_refused(average(root, tmp_path / "no", *inputs, lora="adapter"), "--lora merge")


def test_whole_numbers_must_agree_and_are_copied(tmp_path):
    model = tiny_model()
    model.register_buffer("table", torch.arange(5))
    for seed, name in enumerate(["origin", "a", "b"]):
        randomized(model, seed).save_pretrained(tmp_path / name)
    inputs = tmp_path / "a", tmp_path / "b"
    assert average(tmp_path, tmp_path / "out", *inputs).status == 0
    assert hf_weights(tmp_path / "out")["table"].tolist() == list(range(5))
    model.table[2] = 7
    model.save_pretrained(tmp_path / "b")
    assert_refused(average(tmp_path, tmp_path / "no", *inputs), "table", inputs[0], inputs[1])


def with_nan(folder):
    weights = {name: tensor.clone() for name, tensor in hf_weights(folder).items()}
    weights["model.norm.weight"][3] = torch.nan
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        (lambda folder: tiny_model(num_hidden_layers=2).save_pretrained(folder), "model.layers.2."),
        (lambda folder: tiny_model(intermediate_size=40).save_pretrained(folder), "mlp"),
        (lambda folder: edit_config(folder, rms_norm_eps=0.1), "rms_norm_eps"),
        (lambda folder: edit_config(folder, eos_token_id=7), "eos_token_id"),
        (lambda folder: tokenizer("another").save_pretrained(folder), "chat template"),
        (lambda folder: save_file({"w": torch.ones(1)}, folder / "value_head.safetensors"), "--leave-behind"),
        (with_nan, "model.norm.weight has NaN"),
    ],
)
def test_an_input_that_is_unlike_the_others_is_named_with_its_difference(tmp_path, change, mention):
    for seed, name in enumerate(["odd", "usual"]):
        tiny_model(seed=seed).save_pretrained(tmp_path / name)
        tokenizer().save_pretrained(tmp_path / name)
    change(tmp_path / "odd")
    result = cli("average", tmp_path / "odd", tmp_path / "usual", output_dir=tmp_path / "out")
    assert_refused(result, f"{tmp_path / 'odd'}: ", mention)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        ({"last": 6}, "it has 5"),
        ({}, "only one input"),
        ({"last": 2, "every": 2}, "--every 20"),
        ({"last": 2, "weights": "1,2,3"}, "3 numbers for 2 inputs"),
        ({"last": 2, "weights": "1,-1"}, "sum to zero"),
        ({"last": 2, "weights": "1,nan"}, "--weights"),
        ({"last": 2, "weights": "ema:2"}, "decay"),
        ({"last": [2, 3]}, "given twice"),
    ],
    ids=str,
)
def test_options_that_do_not_fit_are_refused(run, tmp_path, flags, mention):
    assert_refused(average(run[0], tmp_path / "out", **flags), mention)
