"""FP8 against transformers' own quantiser and dequantiser."""

import json
import shlex
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import ckptjobs
from tests.helpers import (
    assert_refused,
    assert_same_bits,
    assert_same_tensors,
    cli,
    hf_weights,
    ok,
    randomized,
    save_dcp,
    tiny_model,
)
from tests.pipeline.test_match_origin import ARCHITECTURES, config_of, convert, converted, edit_config
from tests.trainers.fsdp.trainers import saved_pair


def by_transformers(name, weight, block):
    """Its quantiser takes whole blocks only, and zeros change no block's scale."""
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    values, scales = Fp8Quantize(quantizer).convert({name: padded}).values()
    back = Fp8Dequantize(quantizer).convert({"weight": values, "weight_scale_inv": scales})["weight"]
    return {name: values[:rows, :columns].contiguous(), f"{name}_scale_inv": scales}, back[:rows, :columns].bfloat16()


@pytest.fixture(params=[(4, 2), (16, 7)], ids=["whole blocks", "ragged blocks"])
def fp8(request, tmp_path):
    """The origin is FP8. The checkpoint is bfloat16, and lacks one weight."""
    _, want = saved_pair(tmp_path)
    frozen, origin = "model.layers.2.mlp.up_proj.weight", hf_weights(tmp_path / "origin")
    want["model.layers.0.mlp.up_proj.weight"][:16, :7] = 0
    save_dcp({name: tensor for name, tensor in want.items() if name != frozen}, tmp_path / "in")
    quantized, plain_origin = dict(want), dict(origin)
    for name in [name for name in want if "_proj" in name]:
        stored, plain_origin[name] = by_transformers(name, origin[name], request.param)
        origin |= stored
        quantized |= stored if name == frozen else by_transformers(name, want[name], request.param)[0]
    want[frozen] = plain_origin[frozen]
    save_file(origin, tmp_path / "origin" / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": request.param}
    edit_config(tmp_path / "origin", quantization_config=settings)
    return SimpleNamespace(plain=want, quantized=quantized, frozen=frozen, plain_origin=plain_origin)


def test_over_an_fp8_origin_the_output_is_bfloat16_and_says_so(tmp_path, fp8):
    assert_same_tensors(converted(tmp_path, fill_from_origin=fp8.frozen), fp8.plain)
    assert "quantization_config" not in config_of(tmp_path / "out")


@pytest.mark.parametrize("key", ["quantization_config", "compression_config", None])
def test_plain_weights_get_nothing_that_would_have_vllm_read_them_as_quantised(tmp_path, key):
    model, want = saved_pair(tmp_path)
    origin = hf_weights(tmp_path / "origin") | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    save_file(origin, tmp_path / "origin" / "model.safetensors")
    edit_config(tmp_path / "origin", **({key: {"quant_method": "modelopt"}} if key else {}))
    (tmp_path / "origin" / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')

    assert_same_tensors(converted(tmp_path, model.state_dict()), want)
    assert key not in config_of(tmp_path / "out") and not (tmp_path / "out" / "hf_quant_config.json").exists()

    ok("convert", tmp_path / "origin", tmp_path / "copy")
    assert (tmp_path / "copy" / "hf_quant_config.json").exists()


def test_quantizing_like_the_origin_gives_the_bits_of_transformers(tmp_path, fp8):
    assert_same_tensors(converted(tmp_path, fill_from_origin=fp8.frozen, quantize_like_origin=True), fp8.quantized)
    assert config_of(tmp_path / "out").items() >= config_of(tmp_path / "origin").items()


def test_hf_to_dcp_dequantises_as_transformers_does(tmp_path, fp8):
    ok("hf-to-dcp", input_dir=tmp_path / "origin", output_dir=tmp_path / "dcp")
    for name, tensor in ckptjobs.open_checkpoint(tmp_path / "dcp").items():
        assert_same_bits(tensor[...], fp8.plain_origin.pop(name))
    assert not fp8.plain_origin


def test_hugging_face_to_itself_quantises_dequantises_and_reshards(tmp_path, fp8):
    ok("convert", tmp_path / "origin", tmp_path / "plain", dtype="bfloat16")
    assert_same_tensors(hf_weights(tmp_path / "plain"), fp8.plain_origin)
    assert "quantization_config" not in config_of(tmp_path / "plain")

    ok("convert", tmp_path / "origin", tmp_path / "shards", max_shard_size="10kB")
    assert_same_tensors(hf_weights(tmp_path / "shards"), hf_weights(tmp_path / "origin"))

    flags = {"origin_hf_dir": tmp_path / "origin", "quantize_like_origin": True}
    ok("convert", tmp_path / "trained", tmp_path / "fp8", **flags)
    name = "model.layers.1.mlp.up_proj.weight"
    assert_same_bits(hf_weights(tmp_path / "fp8")[name], fp8.quantized[name])


BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 4]}


def save_fp8(folder, suffix="weight_scale_inv", scale_dtype=torch.float32, model=None, extra=None):
    """Gives the model's true values, in float32 where they are quantised."""
    (model or tiny_model()).save_pretrained(folder)
    true, stored = hf_weights(folder), hf_weights(folder)
    for name in [name for name in true if name.endswith("_proj.weight")]:
        blocks = true[name].float().unflatten(0, (-1, 4)).unflatten(2, (-1, 4))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        scales = scales if scale_dtype is torch.float32 else scales.log2().ceil().exp2()
        small = (blocks / scales).to(torch.float8_e4m3fn)
        stored[name], true[name] = small.reshape(true[name].shape), (small.float() * scales).reshape(true[name].shape)
        scales = scales.log2() + 127 if scale_dtype is torch.uint8 else scales
        stored[name.removesuffix("weight") + suffix] = scales[:, 0, :, 0].to(scale_dtype).contiguous()
    save_file(stored | (extra or {}), folder / "model.safetensors")
    edit_config(folder, quantization_config=BLOCK_FP8)
    return true


SCALES = [("weight_scale_inv", torch.float32), ("scale", torch.float8_e8m0fnu), ("qscale_weight", torch.uint8)]


@pytest.mark.parametrize(("suffix", "scale_dtype"), SCALES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_job_rounds_the_float32_product_once(tmp_path, dtype, suffix, scale_dtype):
    origin = tmp_path / "origin"
    want = {name: t.to(getattr(torch, dtype)) for name, t in save_fp8(origin, suffix, scale_dtype).items()}
    saved = save_dcp(hf_weights(origin), tmp_path / "in")
    norm_alone = save_dcp({"model.norm.weight": want["model.norm.weight"]}, tmp_path / "norm")
    ways = [("convert", origin, None), ("fsdp-to-hf", origin, None), ("fsdp-to-hf", saved, None)]
    for job, source, fill in [*ways, ("convert", norm_alone, "*")]:
        flags = {"origin_hf_dir": origin, "dtype": dtype, "fill_from_origin": fill, "force": True}
        ok(job, input_dir=source, output_dir=tmp_path / "out", **flags)
        assert_same_tensors(hf_weights(tmp_path / "out"), want)
        assert "quantization_config" not in config_of(tmp_path / "out")
    ok("diff", origin, tmp_path / "out", cast=True)


def test_over_an_unquantised_origin_fp8_takes_the_origins_dtype(tmp_path):
    want = {name: tensor.float() for name, tensor in save_fp8(tmp_path / "in").items()}
    tiny_model(dtype=torch.float32).save_pretrained(tmp_path / "origin")
    assert_same_tensors(converted(tmp_path, dtype="origin"), want)


def test_dropping_the_scales_does_not_make_fp8_weights_plain(tmp_path):
    save_fp8(tmp_path / "fp8")
    tiny_model().save_pretrained(tmp_path / "origin")
    assert_refused(convert(tmp_path, hf_weights(tmp_path / "fp8"), drop="*_scale_inv"), "scales are missing")


def test_lora_is_added_to_the_unrounded_values_of_an_fp8_base(tmp_path):
    import peft

    true = save_fp8(tmp_path / "origin")
    base = tiny_model(dtype=torch.float32)
    base.load_state_dict(true)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "in")
    want = dict(model.merge_and_unload().state_dict())
    torch.testing.assert_close(converted(tmp_path, lora="merge", dtype="float32"), want, atol=1e-7, rtol=1e-6)


def test_quantisation_that_is_stated_in_text_config_counts(tmp_path):
    want = save_fp8(tmp_path / "in", model=randomized(ARCHITECTURES["llava"]()))
    config = config_of(tmp_path / "in")
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (tmp_path / "in" / "config.json").write_text(json.dumps(config))

    ok("convert", tmp_path / "in", tmp_path / "copy")
    ok("convert", tmp_path / "in", tmp_path / "plain", dtype="float32")

    assert_same_tensors(hf_weights(tmp_path / "copy"), hf_weights(tmp_path / "in"))
    assert config_of(tmp_path / "copy")["text_config"]["quantization_config"] == BLOCK_FP8
    assert_same_tensors(hf_weights(tmp_path / "plain"), want)
    assert "quantization_config" not in config_of(tmp_path / "plain")["text_config"]


@pytest.mark.parametrize(("suffix", "scale_dtype"), SCALES[1:])
def test_scales_that_are_stored_as_exponents_are_powers_of_two(tmp_path, suffix, scale_dtype):
    save_fp8(tmp_path / "origin", suffix, scale_dtype)
    save_fp8(tmp_path / "want", suffix, scale_dtype, tiny_model(seed=1))
    got = converted(tmp_path, tiny_model(seed=1).state_dict(), quantize_like_origin=True)
    assert_same_tensors(got, hf_weights(tmp_path / "want"))


def test_scales_of_activations_are_neither_left_over_nor_left_out_unasked(tmp_path):
    name = "model.layers.0.mlp.up_proj.activation_scale"
    true = save_fp8(tmp_path / "origin", extra={name: torch.ones(1)})
    assert_refused(convert(tmp_path, tiny_model().state_dict(), quantize_like_origin=True), name)

    line = ["convert", tmp_path / "origin", tmp_path / "out", "--dtype", "float32"]
    result = cli(*line)
    assert_refused(result, name)
    ok(*line, *shlex.split(result.err.rpartition(" add ")[2]))

    assert_same_tensors(hf_weights(tmp_path / "out"), {name: tensor.float() for name, tensor in true.items()})


def test_weights_that_are_packed_beside_block_fp8_are_refused(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    save_fp8(tmp_path / "origin", "scale", extra={name: torch.ones(44, 12, dtype=torch.int8)})
    assert_refused(cli("convert", tmp_path / "origin", tmp_path / "out", dtype="bfloat16"), name)
    assert_refused(convert(tmp_path, tiny_model().state_dict(), quantize_like_origin=True), "up_proj")


def test_a_weight_that_cannot_be_quantised_is_named(tmp_path):
    save_fp8(tmp_path / "origin")
    state, name = tiny_model().state_dict(), "model.layers.1.mlp.up_proj.weight"
    state[name][3, 2] = torch.nan
    assert_refused(convert(tmp_path, state, quantize_like_origin=True), name, "NaN")
