"""The printed flags build the config's model, or the import is refused. So is the export of what they would train."""

import json
from dataclasses import replace

import pytest
import torch
import yaml

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok
from tests.trainers.megatron.bridge.models import BRIDGED
from tests.trainers.megatron.models import MODELS
from tests.trainers.megatron.trainer import printed_flags

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
_LLAMA3 = MODELS["llama"].sizes["rope_parameters"]


def save(name, home, **rotary):
    if name not in MODELS:
        BRIDGED[name].save(home)
    else:
        sizes = MODELS[name].sizes | ({"rope_parameters": {"rope_theta": 500.0, **rotary}} if rotary else {})
        replace(MODELS[name], sizes=sizes).save(home / "hf")
    return {"input_dir": home / "hf", "output_dir": home / "run"}


@pytest.mark.parametrize(
    ("name", "rotary", "mention", "flag"),
    [
        ("qwen3", {"rope_type": "dynamic", "factor": 2.0}, "dynamic rotary scaling", None),
        ("qwen3", {"rope_type": "linear", "factor": 2.5}, "2.5", "rotary_seq_len_interpolation_factor"),
        ("qwen3", {"rope_type": "default", "rope_theta": 500.5}, "fractional rotary base", None),
        ("qwen3", _YARN | {"attention_factor": 1.0}, "attention_factor", None),
        ("llama", _LLAMA3 | {"high_freq_factor": 2.0}, "bands", None),
        ("deepseek_v3", _YARN | {"beta_fast": 16.0}, "beta_fast the value 16", "beta_fast"),
        ("deepseek_v3", _YARN | {"original_max_position_embeddings": 2048}, "0.19 and earlier reject", None),
        ("exaone_moe", {}, "--mtp-num-layers", None),
        ("ernie4_5_moe", {}, "sigmoid", None),
    ],
)
def test_a_model_that_the_flags_would_not_build_is_refused_unless_allowed(tmp_path, name, rotary, mention, flag):
    folders = save(name, tmp_path, **rotary)

    assert_refused(cli("hf-to-megatron", **folders), mention, "--allow-incomplete-flags")
    assert not (tmp_path / "run").exists()

    assert flag not in printed_flags(ok("hf-to-megatron", **folders, allow_incomplete_flags=True).out)
    [gap] = json.loads((tmp_path / "run/ckptjobs.json").read_text())["details"]["incomplete_flags"]
    assert mention in gap


@pytest.mark.parametrize(
    ("name", "rotary", "flags"),
    [
        ("qwen3", {"rope_type": "linear", "factor": 2.0}, {"rotary_seq_len_interpolation_factor": 2}),
        ("qwen3", _YARN | {"attention_factor": 1.138629436111989}, {"rotary_scaling_factor": 4}),
        ("deepseek_v3", _YARN, {"rotary_scaling_factor": 4, "original_max_position_embeddings": None}),
        ("hy_v3", {}, {"mtp_num_layers": 1}),
    ],
)
def test_what_the_flags_can_say_is_printed_without_a_warning(tmp_path, name, rotary, flags):
    result = ok("hf-to-megatron", **save(name, tmp_path, **rotary))
    printed = printed_flags(result.out)
    assert {key: repr(printed.get(key)).removesuffix(".0") for key in flags} == {k: repr(v) for k, v in flags.items()}
    assert "warning" not in result.err


@pytest.mark.parametrize(
    ("name", "trainer"),
    [("kimi_k2", "Megatron up to 0.18"), ("olmoe", "Megatron-Bridge, which alone"), ("qwen3_vl", "vision tower")],
)
def test_the_advice_names_the_trainer_that_builds_the_model(tmp_path, name, trainer):
    assert trainer in ok("hf-to-megatron", **save(name, tmp_path)).out


def _export(home, **flags):
    return cli("convert", home / "run", home / "out", origin_hf_dir=home / "hf", force=True, **flags)


def test_an_origin_that_computes_what_megatron_cannot_is_refused_on_the_way_back(tmp_path):
    folders = save("qwen3", tmp_path, rope_type="dynamic", factor=2.0)
    ok("convert", **folders, to="megatron", allow_incomplete_flags=True)
    assert_refused(_export(tmp_path), "dynamic rotary scaling", "--allow-origin-mismatch")
    assert _export(tmp_path, allow_origin_mismatch=True).status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "hf"))


def test_an_ernie_run_is_exported_only_if_bridge_corrected_its_router(tmp_path):
    ok("hf-to-megatron", **save("ernie4_5_moe", tmp_path), allow_incomplete_flags=True)
    assert_refused(_export(tmp_path), "sigmoid", "--allow-origin-mismatch")
    torch.save({"checkpoint_version": 3.0}, tmp_path / "run/release/common.pt")

    def built_by(spec):
        model = {"transformer_layer_spec": {"_target_": f"megatron.bridge.models.ernie.{spec}"}}
        (tmp_path / "run/release/run_config.yaml").write_text(yaml.safe_dump({"model": model}))

    built_by("_ernie45_decoder_block_spec")  # Bridge 0.6, which has Megatron's plain router
    assert_refused(_export(tmp_path), "sigmoid")
    built_by("ernie45_decoder_block_spec")
    assert _export(tmp_path).status == 0
