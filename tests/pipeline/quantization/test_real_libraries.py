"""Each compressed-tensors scheme against llmcompressor's bytes, and the way back against the library's own."""

import shutil

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from safetensors.torch import save_file

from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.modeling.architecture import Architecture
from ckptjobs.hf.modeling.plain import NAMED_AS_LLAMA, linear_layers_by_name
from ckptjobs.tensors import fused
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, save_dcp
from tests.pipeline.quantization import models
from tests.pipeline.quantization.models import COMPRESSED, EXPERTS, loaded, logits, relative_error, wide_model
from tests.pipeline.quantization.reference import by_llmcompressor
from tests.pipeline.test_match_origin import config_of

USUAL = ["re:.*lm_head", "re:.*embed_tokens", "re:.*gate$"]
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 48, "v_head_dim": 64}
LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4}
MODELS = {
    "dense": lambda: wide_model("qwen2"),
    "tied float16": lambda: wide_model("gemma3_text", dtype=torch.float16, tie_word_embeddings=True),
    "float32": lambda: wide_model("phi3", dtype=torch.float32),
    "mixtral": lambda: wide_model("mixtral", num_local_experts=3),
    "shared expert": lambda: wide_model("qwen2_moe", shared_expert_intermediate_size=128, **EXPERTS),
    "latent attention": lambda: wide_model("deepseek_v3", **EXPERTS | LATENT | {"head_dim": 16}),
    "multimodal": lambda: models.multimodal().bfloat16(),
}


def saved(model, root):
    models.with_hard_values(model).save_pretrained(root / "hf")
    save_dcp({"model": model.state_dict()}, root / "dcp")
    return model


def parsed(folder):
    return QuantizationConfig.model_validate(config_of(folder)["quantization_config"])


def by_the_library(folder):
    """Dequantised."""
    config, tensors = parsed(folder), hf_weights(folder)
    [scheme] = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    for module in [name.removesuffix("weight_scale") for name in tensors if name.endswith("weight_scale")]:
        own = {name.removeprefix(module): tensors.pop(name) for name in list(tensors) if name.startswith(module + "w")}
        tensors[module + "weight"] = compressor.decompress(own, scheme)["weight"]
    return tensors


@pytest.mark.parametrize("scheme", COMPRESSED)
@pytest.mark.parametrize("name", MODELS)
def test_each_scheme_has_llmcompressors_bytes_and_loads(tmp_path, monkeypatch, name, scheme):
    model = saved(MODELS[name](), tmp_path)
    ignore = [*USUAL, "re:vision_tower", "re:multi_modal_projector"]
    want = by_llmcompressor(tmp_path / "hf", tmp_path / "want", scheme, ignore)

    ok("convert", tmp_path / "dcp", tmp_path / "out", origin_hf_dir=tmp_path / "hf", quantize=scheme)

    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(want))
    ours, theirs = (next(iter(parsed(folder).config_groups.values())) for folder in (tmp_path / "out", want))
    unused = {"observer", "observer_kwargs", "zp_dtype"}
    unused = {"weights": unused, "input_activations": unused}
    assert ours.model_dump(exclude=unused) == theirs.model_dump(exclude=unused)
    ok("diff", tmp_path / "dcp", want)

    monkeypatch.setattr(fused, "compiled", False)
    flags = {"origin_hf_dir": want, "quantize": "origin", "max_shard_size": "40kB"}
    ok("convert", tmp_path / "dcp", tmp_path / "like", **flags)
    assert_same_tensors(hf_weights(tmp_path / "like"), hf_weights(want))
    monkeypatch.undo()

    ok("convert", want, tmp_path / "back", dtype=model.dtype)
    if model.dtype is torch.bfloat16 or "fp4" not in scheme:  # the library gives FP4 back as bfloat16 alone
        assert_same_tensors(hf_weights(tmp_path / "back"), by_the_library(want))
    # transformers misreads experts in these two schemes, and gives FP4 back as bfloat16 alone.
    is_misread = scheme in ("fp8-block", "nvfp4a16") and any("experts" in key for key in model.state_dict())
    loads = not is_misread and (model.dtype is torch.bfloat16 or "fp4" not in scheme)
    if loads:
        got, exact = (logits(loaded(type(model), tmp_path / folder)) for folder in ("out", "back"))
        assert relative_error(got, exact) < (0.2 if scheme.startswith("fp8") else 0.001)


@pytest.mark.parametrize("scheme", ["fp8-dynamic", "nvfp4a16"])
def test_stacked_experts_are_taken_apart_and_stacked_again(tmp_path, scheme):
    model = saved(models.stacked_experts().bfloat16(), tmp_path)
    shutil.copytree(tmp_path / "hf", tmp_path / "outputs first")
    save_file(dict(model.state_dict()), tmp_path / "outputs first" / "model.safetensors")
    want = by_llmcompressor(tmp_path / "outputs first", tmp_path / "want", scheme, [*USUAL, "re:.*visual"])
    ok("convert", tmp_path / "dcp", tmp_path / "published", origin_hf_dir=tmp_path / "hf")
    for source in ("published", "outputs first"):
        ok("convert", tmp_path / source, tmp_path / "out", quantize=scheme, force=True)
        assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(want))
        ok("diff", tmp_path / source, tmp_path / "out")
    ok("convert", tmp_path / "dcp", tmp_path / "like", origin_hf_dir=want, quantize="origin")
    assert_same_tensors(hf_weights(tmp_path / "like"), hf_weights(want))

    ok("convert", want, tmp_path / "back", dtype="bfloat16")

    experts = loaded(type(model), tmp_path / "back").model.language_model.layers[0].mlp.experts
    apart = {name.partition("experts.")[2]: tensor for name, tensor in by_the_library(want).items()}
    assert torch.equal(experts.down_proj[2], apart["2.down_proj.weight"])
    assert torch.equal(experts.gate_up_proj[1], torch.cat([apart["1.gate_proj.weight"], apart["1.up_proj.weight"]]))


def test_an_origin_with_only_its_experts_in_int4_as_kimis(tmp_path):
    int4 = QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=32)
    ignore = [*USUAL, "re:.*self_attn", "re:.*shared_experts"]
    for folder, seed in ("origin", 1), ("want", 2):
        model = models.with_hard_values(MODELS["latent attention"](), seed)
        model.save_pretrained(tmp_path / "hf")
        by_llmcompressor(
            tmp_path / "hf", tmp_path / folder, QuantizationScheme(targets=["Linear"], weights=int4), ignore
        )
        narrowed = {
            name: t.int() if "shape" in name else t.clone() for name, t in hf_weights(tmp_path / folder).items()
        }
        save_file(narrowed, tmp_path / folder / "model.safetensors")
    ok("convert", tmp_path / "hf", tmp_path / "run", to="megatron", target_ep=2)

    ok("convert", tmp_path / "run", tmp_path / "out", origin_hf_dir=tmp_path / "origin", quantize="origin")

    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "want"))
    assert parsed(tmp_path / "out") == parsed(tmp_path / "origin")


@pytest.mark.parametrize("scheme", ["w4a16-asym", "w8a8"])
def test_other_compressed_tensors_schemes_are_copied_but_never_misread(tmp_path, scheme):
    wide_model().save_pretrained(tmp_path / "hf")
    folder = by_llmcompressor(tmp_path / "hf", tmp_path / "in", scheme, USUAL)
    assert_refused(cli("convert", folder, tmp_path / "out", dtype="bfloat16"), "down_proj")
    assert_refused(cli("convert", tmp_path / "hf", tmp_path / "out", origin_hf_dir=folder, quantize="origin"), folder)
    ok("convert", folder, tmp_path / "out")
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(folder))


@pytest.mark.parametrize("scheme", ["fp8", "fp8-dynamic", "w4a16", "nvfp4a16"])
def test_gpt2_loads_with_its_conv1d_layers_quantised(tmp_path, scheme):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=50))
    saved(model.bfloat16(), tmp_path)

    ok("convert", tmp_path / "hf", tmp_path / "out", quantize=scheme)
    ok("convert", tmp_path / "out", tmp_path / "back", dtype="bfloat16")

    scaled = {name.partition(".weight")[0] for name in hf_weights(tmp_path / "out") if "scale" in name}
    assert scaled == {f"transformer.h.0.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")}
    assert_same_tensors(
        loaded(type(model), tmp_path / "out").state_dict(), loaded(type(model), tmp_path / "back").state_dict()
    )


@pytest.mark.parametrize(
    ("name", "scheme", "keep"), [("multimodal", "w8a16", "*.mlp.down_proj"), ("mixtral", "fp8-dynamic", "*.experts.*")]
)
def test_what_is_kept_is_listed_under_the_names_that_transformers_uses(tmp_path, name, scheme, keep):
    model = saved(MODELS[name](), tmp_path)
    ok("convert", tmp_path / "hf", tmp_path / "out", quantize=scheme, keep_precision=keep)
    assert relative_error(logits(loaded(type(model), tmp_path / "out")), logits(model)) < 0.3


@pytest.mark.parametrize("name", NAMED_AS_LLAMA)
def test_the_layers_that_we_find_by_name_are_those_of_the_models_structure(tmp_path, name):
    sizes = EXPERTS | (LATENT | {"head_dim": 16} if "Deepseek" in name else {"n_routed_experts": 4})
    wide_model(getattr(transformers, name).config_class.model_type, num_hidden_layers=2, **sizes).save_pretrained(
        tmp_path
    )
    model = Architecture(ModelFolder(tmp_path), trust_remote_code=False)
    by_name = linear_layers_by_name(key for key, tensor in hf_weights(tmp_path).items() if tensor.ndim > 1)
    by_structure = model.linear_layers()
    assert set(map(model.memory_name, by_name.weights)) == by_structure.weights
    assert by_name.other_modules == by_structure.other_modules
