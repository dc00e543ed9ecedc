"""The output must compute what the run did: its config, its ties, its scales and its float32 tensors."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.helpers import assert_refused, assert_same_tensors, hf_weights, randomized, save_dcp
from tests.pipeline.test_match_origin import ARCHITECTURES, DEEPSEEK, config_of, convert, converted, edit_config, tower
from tests.trainers.fsdp.trainers import saved_pair

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 10000.0}


@pytest.fixture
def run(tmp_path, request):
    """A save with the run's own config in `huggingface/`, as verl leaves it. Gives that folder."""
    model, _ = saved_pair(tmp_path, getattr(request, "param", "qwen2"))
    save_dcp(model.state_dict(), tmp_path / "in")
    (tmp_path / "in" / "huggingface").mkdir()
    shutil.copy(tmp_path / "origin" / "config.json", tmp_path / "in" / "huggingface")
    return tmp_path / "in" / "huggingface"


@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, "rope_theta"),
        ({"rope_parameters": None, "rope_theta": 1e6}, "rope_theta"),
        ({"rope_parameters": YARN}, "yarn"),
        ({"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True, "sliding_window": 4}, "sliding_window"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_run_with_another_config_is_refused_until_the_user_means_it(tmp_path, run, changes, mention):
    edit_config(run, **changes)
    assert_refused(convert(tmp_path), mention, "--allow-origin-mismatch")

    assert mention in convert(tmp_path, allow_origin_mismatch=True).err

    receipt = json.loads((tmp_path / "out" / "ckptjobs.json").read_text())
    assert receipt["options"]["allow_origin_mismatch"] and mention in str(receipt["details"]["differs_from_origin"])
    assert config_of(tmp_path / "out").items() >= config_of(tmp_path / "origin").items()


def test_the_same_config_in_other_words_is_no_disagreement(tmp_path, run):
    old = {
        key: value for key, value in config_of(run).items() if key not in ("rope_parameters", "layer_types", "dtype")
    }
    del old["hidden_act"], old["rms_norm_eps"]  # the class's defaults
    old |= {"rope_theta": 10000, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.51.0"}
    old |= {"use_cache": False, "attention_dropout": 0.1, "pad_token_id": 2, "architectures": ["FSDPQwen2ForCausalLM"]}
    (run / "config.json").write_text(json.dumps(old | {"sliding_window": 4096, "a_trainers_note": 1}))
    assert_same_tensors(converted(tmp_path), hf_weights(tmp_path / "trained"))


@pytest.mark.parametrize(("value", "is_refused"), [(0.125, True), (1, False)])
def test_a_setting_that_only_the_run_has_counts_if_the_origins_code_reads_it(tmp_path, run, value, is_refused):
    for folder in (run, tmp_path / "origin"):
        edit_config(folder, model_type="tuned")
    (tmp_path / "origin" / "modeling_tuned.py").write_text('logits *= getattr(self.config, "logit_scale", 1)')
    edit_config(run, logit_scale=value, a_trainers_note=1)
    result = convert(tmp_path)
    assert (result.status, "logit_scale" in result.err) == ((2, True) if is_refused else (0, False))


@pytest.mark.parametrize("name", ["gemma", "gpt2", "t5"])
def test_a_tie_that_the_config_leaves_unsaid_holds_all_the_same(tmp_path, name):
    gemma = transformers.GemmaConfig(**tower("gemma", num_key_value_heads=1, vocab_size=50, head_dim=4))
    model = randomized(transformers.GemmaForCausalLM(gemma) if name == "gemma" else ARCHITECTURES[name]())
    model.save_pretrained(tmp_path / "origin")
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    save_file(state, tmp_path / "origin" / "model.safetensors")
    config = {key: value for key, value in config_of(tmp_path / "origin").items() if key != "tie_word_embeddings"}
    (tmp_path / "origin" / "config.json").write_text(json.dumps(config))
    assert_same_tensors(converted(tmp_path, state), state)

    state["lm_head.weight"] += 1
    assert_refused(convert(tmp_path, state, force=True), "lm_head.weight", "tie")


@pytest.mark.parametrize("trained", ["nothing", "the values alone"])
@pytest.mark.parametrize("packed", ["weight", "qweight"])
def test_quantised_values_never_go_without_their_scales(tmp_path, packed, trained):
    _, want = saved_pair(tmp_path)
    module, origin = "model.layers.1.mlp.up_proj", hf_weights(tmp_path / "origin")
    values = (origin.pop(f"{module}.weight").float() * 100).to(torch.int8)
    scales = f"{module}.weight_scale" if packed == "weight" else f"{module}.scales"
    origin = {name: t.clone() for name, t in origin.items()} | {f"{module}.{packed}": values, scales: torch.ones(44, 1)}
    save_file(origin, tmp_path / "origin" / "model.safetensors")
    edit_config(tmp_path / "origin", quantization_config={"quant_method": "compressed-tensors"})
    del want[f"{module}.weight"]
    if trained != "nothing":
        want[f"{module}.{packed}"] = values + 1
    result = convert(tmp_path, want, fill_from_origin="*")
    assert_refused(result, "quantised", module)


@pytest.mark.parametrize("origin", ["bfloat16", "float32", "no weights"])
def test_a_cast_keeps_in_float32_what_transformers_keeps_so(tmp_path, monkeypatch, origin):
    """The class is given a further name, so that no list of ours can know it."""
    kept = ["e_score_correction_bias", "kv_a_layernorm"]
    monkeypatch.setattr(transformers.DeepseekV3ForCausalLM, "_keep_in_fp32_modules_strict", kept)
    model, _ = saved_pair(tmp_path, "deepseek_v3", dtype=torch.float32, **DEEPSEEK)
    for name in ("trained", "origin"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.bfloat16)
        loaded.save_pretrained(tmp_path / f"{name} in bfloat16")
    want = hf_weights(tmp_path / "trained in bfloat16")
    assert want["model.layers.0.self_attn.kv_a_layernorm.weight"].dtype == torch.float32
    if origin == "bfloat16":
        shutil.copytree(tmp_path / "origin in bfloat16", tmp_path / "origin", dirs_exist_ok=True)
    elif origin == "no weights":
        (tmp_path / "origin" / "model.safetensors").unlink()

    assert_same_tensors(converted(tmp_path, model.state_dict(), dtype="bfloat16"), want)


@pytest.mark.parametrize("kind", ["llava", "gemma3"])
def test_the_text_part_of_a_multimodal_origin_goes_back_into_it(tmp_path, kind):
    if kind == "gemma3":
        text = tower("gemma3_text", num_key_value_heads=1, vocab_size=50, head_dim=4)
        vision = tower("siglip_vision_model", image_size=8, patch_size=4)
        config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
        whole = transformers.Gemma3ForConditionalGeneration(config)
    else:
        whole = ARCHITECTURES[kind]()
    randomized(whole, 1).save_pretrained(tmp_path / "origin")
    part = randomized(transformers.AutoModelForCausalLM.from_config(whole.config.text_config), 2)
    whole.model.language_model.load_state_dict(part.model.state_dict())
    whole.lm_head.load_state_dict(part.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "trained")
    save_dcp({"model": part.state_dict()}, tmp_path / "in")
    part.config.save_pretrained(tmp_path / "in")

    assert_refused(convert(tmp_path), "vision_tower", "--fill-from-origin")
    got = converted(tmp_path, fill_from_origin=["vision_tower.*", "multi_modal_projector.*"])

    assert_same_tensors(got, hf_weights(tmp_path / "trained"))
