"""FP8 against transformers' own quantiser and dequantiser."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import ckptjobs
from tests.fsdp.test_fitting import config_of, converted, edit_config
from tests.fsdp.trainers import saved_pair
from tests.helpers import (
    assert_same_bits,
    assert_same_tensors,
    hf_weights,
    ok,
    save_dcp,
)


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
