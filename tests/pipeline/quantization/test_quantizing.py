"""`--quantize`: what it chooses, refuses and reports, and what a quantised model can be used for."""

import json
import re
import shlex

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizers_utils import should_convert_module

import ckptjobs
from ckptjobs import jobs
from ckptjobs.engine.execute import Context
from ckptjobs.models.quantization import pending_bands
from tests.helpers import assert_refused, assert_same_bits, assert_same_tensors, cli, hf_weights, ok, save_dcp
from tests.pipeline.quantization import models
from tests.pipeline.quantization.models import COMPRESSED, EXPERTS, relative_error, wide_model
from tests.pipeline.test_fp8 import by_transformers
from tests.pipeline.test_match_origin import ARCHITECTURES, config_of, edit_config

LAYER = "model.layers.0."


@pytest.fixture
def hf(tmp_path):
    wide_model().save_pretrained(tmp_path / "hf")
    return tmp_path / "hf"


def quantized(source, scheme, name="out", **flags):
    ok("convert", source, source.with_name(name), quantize=scheme, **flags)
    return source.with_name(name)


def values_of(folder):
    ok("convert", folder, folder.with_name("values"), dtype="float32", force=True)
    return hf_weights(folder.with_name("values"))


def quantized_modules(folder):
    return {re.sub(r"(\.weight)?_scale(_inv)?$", "", name) for name in hf_weights(folder) if "_scale" in name}


def advice(result):
    return shlex.split(result.err.rpartition(" add ")[2])


def figures_of(folder):
    return json.loads((folder / "ckptjobs.json").read_text())["details"].get("quantization")


@pytest.mark.parametrize("name", ["dense", "experts", "multimodal"])
@pytest.mark.slow
def test_fp8_has_the_bits_of_transformers_quantiser_and_lists_what_it_left(tmp_path, name):
    model = {"dense": wide_model, "experts": lambda: wide_model("mixtral", num_local_experts=2)}
    model = models.with_hard_values(model.get(name, models.multimodal)().bfloat16())
    model.save_pretrained(tmp_path / "hf")
    want = hf_weights(tmp_path / "hf")
    for key in [key for key in want if re.search(r"(_proj|\.w\d)\.weight", key) and "vision" not in key]:
        want |= by_transformers(key, want[key], (128, 128))[0]

    out = quantized(tmp_path / "hf", "fp8")

    assert_same_tensors(hf_weights(out), want)
    settings = config_of(out)["quantization_config"]
    assert settings["ignored_layers"] == settings["modules_to_not_convert"]
    for key, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or key.endswith(".experts"):
            is_in_a_text_layer = ".layers." in key and "vision" not in key
            assert should_convert_module(key, settings["modules_to_not_convert"]) == is_in_a_text_layer, key
    assert 0 < relative_error(models.logits(models.loaded(type(model), out)), models.logits(model)) < 0.15


def test_fp8_takes_stacks_apart_where_transformers_joins_them_again(tmp_path):
    model = wide_model("qwen2_moe", shared_expert_intermediate_size=128, **EXPERTS)
    model.save_pretrained(tmp_path / "apart")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    got, want = (hf_weights(quantized(tmp_path / name, "fp8", f"{name} fp8")) for name in ("stacked", "apart"))
    assert_same_tensors(got, want)


def whisper():
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 20))}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    return transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(d_model=12, vocab_size=50, **sizes, **ids)
    )


STRUCTURES = {
    "bert": (ARCHITECTURES["bert"], r"bert\.encoder\.layer.*(query|key|value|dense)"),
    "t5": (ARCHITECTURES["t5"], r".*\.([qkvo]|wi)"),
    "whisper": (whisper, r"model\.decoder\.layers.*(_proj|fc\d)"),
    "routers": (lambda: wide_model("qwen2_moe", shared_expert_intermediate_size=8, **EXPERTS), r".*_proj"),
    "reward model": (lambda: wide_model(auto="AutoModelForSequenceClassification"), r".*_proj"),
}


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.slow
def test_only_the_language_models_linear_layers_are_quantised(tmp_path, name):
    build, pattern = STRUCTURES[name]
    build().save_pretrained(tmp_path / "hf")
    modules = {key.removesuffix(".weight") for key, t in hf_weights(tmp_path / "hf").items() if t.ndim > 1}
    want = {module for module in modules if re.fullmatch(pattern, module)}

    out = quantized(tmp_path / "hf", "fp8-dynamic")

    assert quantized_modules(out) == want
    ignored = set(config_of(out)["quantization_config"]["ignore"])
    assert modules - want <= ignored and want.isdisjoint(ignored)


def test_a_dry_run_lists_what_is_quantised_and_what_is_left(hf, tmp_path):
    told = ok("convert", hf, tmp_path / "out", quantize="w4a16", keep_precision="*.o_proj", dry_run=True).out
    chosen, left = told.split("These stay")
    assert "model.layers.*.mlp.up_proj.weight" in chosen and "o_proj" not in chosen
    assert "o_proj" in left and "lm_head.weight" in left
    out = quantized(hf, "w4a16", keep_precision="*.o_proj")
    assert f"({sum(file.stat().st_size for file in out.iterdir() if file.name != 'ckptjobs.json')} bytes)" in told


@pytest.mark.parametrize(
    ("flags", "mentions"),
    [
        ({"quantize": "int3"}, ["int3", "w4a16"]),
        ({"quantize": "GPTQ"}, ["calibration", "llmcompressor"]),
        ({"quantize": "w4a16-awq"}, ["calibration", "llmcompressor"]),
        ({"quantize": "gguf"}, ["llama.cpp"]),
        ({"quantize": "fp8", "to": "megatron"}, ["--quantize", "--to hf"]),
        ({"quantize": "fp8", "to": "dcp"}, ["--quantize", "--to hf"]),
        ({"quantize": "fp8", "lora": "adapter"}, ["--lora merge"]),
        ({"quantize": "fp8", "quantize_like_origin": True}, ["one of them"]),
        ({"quantize": "origin"}, ["no quantised weights", "fp8-block"]),
        ({"keep_precision": "*"}, ["Pass --quantize"]),
        ({"quantize": "fp8", "keep_precision": "*"}, ["nothing to quantise"]),
    ],
    ids=str,
)
def test_bad_options_are_refused(hf, tmp_path, flags, mentions):
    assert_refused(cli("convert", hf, tmp_path / "out", **flags), *mentions)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("sizes", "keep", "named", "left"),
    [
        ({"intermediate_size": 192}, [], "mlp.down_proj.weight (192)", r".*mlp.down_proj"),
        ({"model_type": "qwen3_moe", **EXPERTS, "moe_intermediate_size": 96}, [], "(96)", r".*experts.*"),
        ({}, ["--keep-precision", "*.1.self_attn.k_proj"], "1.self_attn.v_proj", r".*1.self_attn.[qkv]_proj"),
        (
            {"model_type": "qwen3_moe", **EXPERTS},
            ["--keep-precision", "*.0.mlp.experts.1.*"],
            "experts.2",
            r".*0.mlp.exp.*",
        ),
    ],
)
def test_odd_widths_and_halves_of_fused_sets_are_refused_with_flags_that_work(tmp_path, sizes, keep, named, left):
    wide_model(num_hidden_layers=2, **sizes).save_pretrained(tmp_path / "hf")
    line = ["convert", tmp_path / "hf", tmp_path / "out", "--quantize", "w4a16", *keep]
    result = cli(*line)
    assert_refused(result, named)

    ok(*line, *advice(result))

    linear = {name.removesuffix(".weight") for name in hf_weights(tmp_path / "hf") if "_proj" in name}
    assert quantized_modules(tmp_path / "out") == {name for name in linear if not re.fullmatch(left, name)}


@pytest.mark.parametrize("scheme", ["w8a16", "nvfp4a16"])
def test_a_weight_that_is_not_finite_is_refused_by_name(hf, tmp_path, scheme):
    out, weights = quantized(hf, scheme), {name: tensor.clone() for name, tensor in hf_weights(hf).items()}
    weights[LAYER + "mlp.up_proj.weight"][5, 7] = torch.inf
    save_file(weights, hf / "model.safetensors")
    assert_refused(cli("convert", hf, tmp_path / "bad", quantize=scheme), "up_proj", "infinite")
    assert cli("diff", hf, out).status == 1


@pytest.mark.parametrize("scheme", ["fp8", *COMPRESSED])
def test_the_reported_errors_are_those_of_the_dequantised_weights(hf, tmp_path, scheme):
    told = ok("convert", hf, tmp_path / "out", quantize=scheme).out
    exact = {name: tensor for name, tensor in hf_weights(hf).items() if "_proj" in name}
    back, figures = values_of(tmp_path / "out"), figures_of(tmp_path / "out")
    each = {name: relative_error(back[name], exact[name]) for name in exact}
    overall = relative_error(*(torch.cat([side[name].flatten() for name in exact]) for side in (back, exact)))

    assert figures["relative_error"] == pytest.approx(overall, 1e-3)
    assert list(figures["worst"].values()) == pytest.approx(sorted(each.values(), reverse=True)[:5], 1e-3)
    assert figures["worst"] == pytest.approx({name: each[name] for name in figures["worst"]}, 1e-3)
    assert f"{figures['relative_error']:.2%}" in told and next(iter(figures["worst"])) in told
    summary = ckptjobs.diff(hf, tmp_path / "out", summary=True)
    assert not summary["equal"] and not summary["differences"]


@pytest.mark.parametrize("tasks_that_ran", [(0, 1, 2), (1,)])
def test_tasks_that_share_a_job_write_what_one_process_does(hf, tmp_path, monkeypatch, tasks_that_ran):
    alone = quantized(hf, "nvfp4a16", "alone")
    monkeypatch.setattr(pending_bands, "ROOM", 20_000)
    flags = {"input_dir": hf, "output_dir": tmp_path / "out", "quantize": "nvfp4a16", "max_shard_size": "20kB"}
    for share in [*((task, 3) for task in tasks_that_ran), None]:
        jobs.run("convert", jobs.options_of("convert").of(flags), Context(share))

    got = hf_weights(tmp_path / "out")
    assert_same_tensors(got, hf_weights(alone))
    assert len({got[f"{LAYER}self_attn.{x}_proj.weight_global_scale"].item() for x in "qkv"}) == 1
    assert figures_of(tmp_path / "out") == figures_of(alone)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16", "nvfp4a16"])
@pytest.mark.slow
def test_diff_says_whether_the_output_is_exactly_this_saves_quantisation(hf, tmp_path, scheme):
    state = wide_model(dtype=torch.float32, seed=1).state_dict()
    save = save_dcp(state, tmp_path / "save")
    out = quantized(save, scheme, origin_hf_dir=hf, dtype="bfloat16")
    ok("diff", save, out, cast=True)
    ok("diff", out, save, cast=True)
    ok("convert", out, tmp_path / "back", dtype="bfloat16")
    ok("diff", out, tmp_path / "back")

    row = state[LAYER + "mlp.down_proj.weight"][3]
    row[row.abs().argmax()] *= -1
    found = ckptjobs.diff(save_dcp(state, tmp_path / "other"), out, cast=True)["differences"]
    assert found and all("down_proj" in one["name"] for one in found)


@pytest.mark.parametrize("scheme", ["fp8-block", "w4a16", "nvfp4a16"])
@pytest.mark.slow
def test_a_quantised_model_serves_as_an_input_and_as_an_origin(hf, tmp_path, scheme):
    origin = quantized(hf, scheme, "origin")
    plain = {name: tensor.bfloat16() for name, tensor in values_of(origin).items()}
    ok("convert", origin, tmp_path / "run", to="megatron", format="legacy", target_tp=2)
    ok("convert", tmp_path / "run", tmp_path / "plain", origin_hf_dir=origin)
    assert_same_tensors(hf_weights(tmp_path / "plain"), plain)
    assert "quantization_config" not in config_of(tmp_path / "plain")

    other = quantized(tmp_path / "plain", "mxfp4a16", "other")
    assert_same_tensors(hf_weights(quantized(origin, "mxfp4a16", "again")), hf_weights(other))
    assert_same_tensors(hf_weights(quantized(origin, "origin", "like", origin_hf_dir=other)), hf_weights(other))

    trained = {LAYER + "self_attn.q_proj.weight": plain[LAYER + "self_attn.q_proj.weight"] * 4}
    save, flags = save_dcp(trained, tmp_path / "save"), {"origin_hf_dir": origin, "fill_from_origin": "*"}
    assert_same_tensors(hf_weights(quantized(save, None, "filled", **flags)), plain | trained)
    anew = hf_weights(quantized(tmp_path / "filled", scheme, "anew"))
    changed = r".*\.[qkv]_proj" if scheme == "nvfp4a16" else r".*\.q_proj"  # these share a global scale
    want = hf_weights(origin) | {name: tensor for name, tensor in anew.items() if re.match(changed, name)}
    assert_same_tensors(hf_weights(quantized(save, "origin", **flags)), want)


@pytest.mark.slow
def test_an_adapter_is_merged_into_a_packed_base_and_quantised_like_it(hf, tmp_path):
    origin = quantized(hf, "w4a16", "origin")
    base = wide_model(dtype=torch.float32)
    base.load_state_dict(values_of(origin))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    flags = {"origin_hf_dir": origin, "lora": "merge"}

    merged = quantized(tmp_path / "adapter", None, "merged", dtype="float32", **flags)
    out = quantized(tmp_path / "adapter", "origin", **flags)

    torch.testing.assert_close(hf_weights(merged), dict(model.merge_and_unload().state_dict()), atol=1e-6, rtol=1e-6)
    anew = hf_weights(quantized(merged, "w4a16", "anew", dtype="bfloat16"))
    assert_same_tensors(hf_weights(out), hf_weights(origin) | {n: t for n, t in anew.items() if "o_proj" in n})


def test_keeping_more_than_the_origin_does_extends_its_list(hf):
    origin = quantized(hf, "w8a16", "origin")
    want = quantized(hf, "w8a16", "want", keep_precision="*down_proj*")
    out = quantized(hf, "origin", origin_hf_dir=origin, keep_precision="*down_proj*")
    assert_same_tensors(hf_weights(out), hf_weights(want))
    assert {*config_of(out)["quantization_config"]["ignore"]} == {*config_of(want)["quantization_config"]["ignore"]}


def test_a_mean_is_quantised(hf, tmp_path):
    wide_model(seed=1).save_pretrained(tmp_path / "other")
    for name, scheme in ("mean", None), ("out", "w4a16"):
        ok("average", hf, tmp_path / "other", output_dir=tmp_path / name, quantize=scheme)
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(quantized(tmp_path / "mean", "w4a16", "want")))


@pytest.mark.slow
def test_gpt_oss_experts_are_quantised_like_their_origin_and_in_no_other_layout(tmp_path):
    model = wide_model("gpt_oss", num_local_experts=3, num_experts_per_tok=2, num_hidden_layers=2)
    models.with_hard_values(model).save_pretrained(tmp_path / "hf")
    model.config.save_pretrained(tmp_path / "origin")
    plain = hf_weights(tmp_path / "hf")
    stacks, packed = [name for name in plain if name.endswith("_proj")], dict(plain)
    for name in stacks:
        count, inputs, outputs = packed.pop(name).shape
        packed[f"{name}_blocks"] = torch.zeros(count, outputs, inputs // 32, 16, dtype=torch.uint8)
        packed[f"{name}_scales"] = torch.zeros(count, outputs, inputs // 32, dtype=torch.uint8)
    save_file(packed, tmp_path / "origin" / "model.safetensors")
    edit_config(tmp_path / "origin", quantization_config={"quant_method": "mxfp4"})
    assert_refused(cli("convert", tmp_path / "hf", tmp_path / "out", quantize="mxfp4a16"), "--quantize origin")

    got = hf_weights(quantized(tmp_path / "hf", "origin", origin_hf_dir=tmp_path / "origin"))

    assert got.keys() == packed.keys()
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    for name in stacks:
        blocks = plain[name].mT.double().unflatten(-1, (-1, 32))
        scales = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().exp2()
        nearest = torch.bucketize((blocks / scales).abs().contiguous(), (levels[1:] + levels[:-1]) / 2, right=True)
        want = (levels[nearest] * scales).copysign(blocks).flatten(-2).mT.bfloat16()
        assert_same_bits(convert_moe_packed_tensors(got[f"{name}_blocks"], got[f"{name}_scales"]), want)
    ok("diff", tmp_path / "hf", tmp_path / "out")
