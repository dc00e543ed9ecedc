"""LoRA against peft's own logits, and FP8 against transformers' own quantiser and dequantiser."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import ckptjobs
from tests.fsdp.test_fitting import ARCHITECTURES, config_of, convert, converted, edit_config
from tests.fsdp.trainers import saved_pair
from tests.helpers import (
    assert_refused,
    assert_same_bits,
    assert_same_tensors,
    hf_weights,
    ok,
    randomized,
    save_dcp,
    tiny_model,
)

TOKENS = torch.arange(3, 17)[None]
ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "down_proj"]},
    "rich": {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "modules_to_save": ["lm_head"], "use_rslora": True}
    | {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"layers.1.self_attn.q_proj": 2}},
    "gpt2": {"target_modules": ["c_proj"], "fan_in_fan_out": True},  # square, and stored [in, out]
}


def trained(root, kind):
    base = randomized(ARCHITECTURES["gpt2"]()) if kind == "gpt2" else tiny_model(dtype=torch.float32)
    base.save_pretrained(root / "origin")
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=3, lora_alpha=7, **ADAPTERS[kind])).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    assert not torch.allclose(model(TOKENS).logits, base(TOKENS).logits, atol=1e-2)
    return model


@pytest.mark.parametrize("mode", ["merge", "adapter"])
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("whole", [True, False])
def test_lora_gives_the_logits_of_peft(tmp_path, kind, mode, whole):
    model = trained(tmp_path, kind)
    state = {name: t for name, t in model.state_dict().items() if whole or "lora_" in name or "modules_to_save" in name}
    flags = {"lora_alpha": 7, "fill_from_origin": None if whole else "*"}
    if kind == "rich":
        model.peft_config["default"].save_pretrained(tmp_path / "settings")
        flags["lora_config"] = tmp_path / "settings" / "adapter_config.json"

    converted(tmp_path, {"model": state}, lora=mode, **flags)

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / ("out" if mode == "merge" else "origin"))
    if mode == "adapter":
        loaded = peft.PeftModel.from_pretrained(loaded, tmp_path / "out")
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits, atol=1e-5 * (mode == "merge"), rtol=0)


def test_lora_is_refused_by_default_and_alpha_is_never_guessed(tmp_path):
    model = trained(tmp_path, "plain")
    assert_refused(convert(tmp_path, model.state_dict()), "LoRA", "--lora merge")
    assert_refused(convert(tmp_path, lora="merge"), "--lora-alpha")
    model.peft_config["default"].save_pretrained(tmp_path / "in")
    assert_refused(convert(tmp_path, lora="merge", lora_alpha=16), "7", "16")
    assert convert(tmp_path, lora="merge").status == 0


def test_an_adapter_is_refused_if_training_changed_the_base_too(tmp_path):
    state = trained(tmp_path, "plain").state_dict()
    state["base_model.model.model.norm.weight"][0] += 1
    assert_refused(convert(tmp_path, state, lora="adapter", lora_alpha=7), "model.norm.weight", "--lora merge")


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


def test_quantizing_like_the_origin_gives_the_bits_of_transformers(tmp_path, fp8):
    assert_same_tensors(converted(tmp_path, fill_from_origin=fp8.frozen, quantize_like_origin=True), fp8.quantized)
    assert config_of(tmp_path / "out") == config_of(tmp_path / "origin")


def test_hf_to_dcp_dequantises_as_transformers_does(tmp_path, fp8):
    ok("hf-to-dcp", input_dir=tmp_path / "origin", output_dir=tmp_path / "dcp")
    for name, tensor in ckptjobs.open_checkpoint(tmp_path / "dcp").items():
        assert_same_bits(tensor[...], fp8.plain_origin.pop(name))
    assert not fp8.plain_origin
