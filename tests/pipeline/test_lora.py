"""LoRA against peft's own logits."""

import copy
import dataclasses
import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from ckptjobs.hf.weights import adapter_config as settings
from tests.helpers import assert_refused, hf_weights, ok, randomized, save_dcp, tiny_model, words
from tests.pipeline.test_match_origin import ARCHITECTURES, convert, converted

TOKENS = torch.arange(3, 17)[None]
EXPERTS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "down_proj"]},
    "rich": {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "modules_to_save": ["lm_head"], "use_rslora": True}
    | {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"layers.1.self_attn.q_proj": 2}},
    "gpt2": {"target_modules": ["c_proj"], "fan_in_fan_out": True},  # square, and stored [in, out]
    "experts": {"target_modules": ["q_proj"], "target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 2}},
    "square experts": {"target_modules": [], "target_parameters": EXPERTS[:1]},
    "transposed experts": {"target_modules": [], "target_parameters": EXPERTS},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [9, 4, 15]},
    "tied tokens": {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [9, 4, 15]}},
    "dora": {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True},
    "dora gpt2": {"target_modules": ["c_proj", "c_fc"], "fan_in_fan_out": True, "use_dora": True},
    "tied, two copies": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "tied, two factors": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "tied copy": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}
OTHERS = {"pissa": {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
BASES = {
    "experts": ("qwen3_moe", {**MOE, "num_experts": 5}),
    "square experts": ("qwen3_moe", {**MOE, "num_experts": 5, "moe_intermediate_size": 24}),
    "transposed experts": ("gpt_oss", {"num_experts_per_tok": 2, "num_local_experts": 5, "intermediate_size": 24}),
    "tied tokens": ("llama", {"tie_word_embeddings": True}),
    "tied copy": ("llama", {"tie_word_embeddings": True}),
    "tied, two copies": ("llama", {"tie_word_embeddings": True}),
    "tied, two factors": ("llama", {"tie_word_embeddings": True}),
}


def adapted(root, base, std=0.2, check=True, **config):
    base.save_pretrained(root / "origin")
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=3, lora_alpha=7, **config)).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=std)
    assert not check or not torch.allclose(model(TOKENS).logits, base(TOKENS).logits, atol=1e-2)
    return model


def trained(root, kind):
    model_type, sizes = BASES.get(kind, ("llama", {}))
    base = randomized(ARCHITECTURES["gpt2"]()) if "gpt2" in kind else tiny_model(model_type, 0, torch.float32, **sizes)
    return adapted(root, base, **(ADAPTERS | OTHERS)[kind])


def assert_logits(loaded, model, atol=1e-5):
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits, atol=atol, rtol=0)


def test_a_merge_into_a_plain_class_imports_neither_torch_nor_transformers(tmp_path):
    model = trained(tmp_path, "plain")
    folders = {"input_dir": save_dcp(model.state_dict(), tmp_path / "in"), "output_dir": tmp_path / "out"}
    line = words("fsdp-to-hf", **folders, origin_hf_dir=tmp_path / "origin", lora="merge", lora_alpha=7)
    script = f"import sys; from ckptjobs.cli import main; assert not main({line!r});"
    script += "assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


@pytest.mark.parametrize("mode", ["merge", "adapter"])
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("saved", ["whole", "trained", "by peft"])
def test_lora_gives_the_logits_of_peft(tmp_path, kind, mode, saved):
    model = trained(tmp_path, kind)
    state = peft.get_peft_model_state_dict(model) if saved == "by peft" else model.state_dict()
    if saved == "trained":
        state = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}
    flags = {"lora_alpha": 7}
    if kind not in ("plain", "gpt2"):
        model.peft_config["default"].save_pretrained(tmp_path / "settings")
        flags["lora_config"] = tmp_path / "settings" / "adapter_config.json"

    converted(tmp_path, {"model": state}, lora=mode, **flags)

    if mode == "merge":
        assert_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)
    else:
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "origin")
        assert_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out"), model, atol=0)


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


def test_every_field_of_pefts_config_is_accounted_for():
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields == {*settings.HONOURED, *settings.INERT, *settings.REFUSED, *settings.UNMERGEABLE}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    model = trained(root, "plain")
    save_dcp(peft.get_peft_model_state_dict(model), root / "in")
    model.peft_config["default"].save_pretrained(root)
    return root, model


def with_config(root, folder, **changes):
    config = json.loads((root / "adapter_config.json").read_text()) | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder / "adapter_config.json"


@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        *(({field: {"set": 1}}, field) for field in (*settings.REFUSED, *settings.UNMERGEABLE)),
        *(({"init_lora_weights": start}, start) for start in ("pissa_niter_4", "olora", "corda", "loftq", "new_way")),
        ({"a_field_of_next_year": True}, "a_field_of_next_year"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"lora_alpha": 0}, "alpha"),
        ({"alpha_pattern": {"q_proj": 0}}, "alpha"),
        ({"rank_pattern": {"q_proj": 4}}, "rank"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
    ],
    ids=str,
)
def test_a_setting_that_a_merge_cannot_honour_is_refused_by_name(plain, tmp_path, changes, mention):
    root, _ = plain
    config = with_config(root, tmp_path, **changes)
    assert_refused(convert(root, lora="merge", fill_from_origin="*", lora_config=config), mention)


def test_verls_note_gives_the_alpha_that_its_merger_left_at_0(plain, tmp_path):
    root, model = plain
    shutil.copytree(root / "in", tmp_path / "in")
    (tmp_path / "origin").symlink_to(root / "origin")
    (tmp_path / "in" / "lora_adapter").mkdir()
    with_config(root, tmp_path / "in" / "lora_adapter", lora_alpha=0)
    assert_refused(convert(tmp_path, lora="merge", fill_from_origin="*"), "alpha")
    (tmp_path / "in" / "lora_train_meta.json").write_text('{"r": 3, "lora_alpha": 7, "task_type": "CAUSAL_LM"}')
    assert_refused(convert(tmp_path, lora="merge", fill_from_origin="*", lora_alpha=16), "lora_train_meta.json")

    converted(tmp_path, lora="merge", fill_from_origin="*")

    assert_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def test_pissa_merges_into_the_base_that_it_changed_and_into_no_other(tmp_path):
    model = trained(tmp_path, "pissa")
    model.peft_config["default"].save_pretrained(tmp_path / "in")
    assert_refused(
        convert(tmp_path, peft.get_peft_model_state_dict(model), lora="merge", fill_from_origin="*"), "pissa"
    )
    assert_refused(convert(tmp_path, lora="adapter"), "pissa")

    converted(tmp_path, model.state_dict(), lora="merge")

    assert_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


@pytest.mark.parametrize("saved", ["whole", "adapter alone", "adapter alone, without its config"])
@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_a_trained_copy_of_a_tied_weight_is_not_tied_again(tmp_path, module, saved):
    base = tiny_model(dtype=torch.float32, tie_word_embeddings=True)
    model = adapted(tmp_path, base, target_modules=["q_proj"], modules_to_save=[module])
    if "without" not in saved:
        model.peft_config["default"].save_pretrained(tmp_path / "in")
    state = model.state_dict() if saved == "whole" else peft.get_peft_model_state_dict(model)
    assert_refused(convert(tmp_path, state, lora="merge", lora_alpha=7, fill_from_origin="*"), "tie", module)


def test_a_merge_in_float32_keeps_an_update_that_bfloat16_would_round_away(tmp_path):
    model = adapted(tmp_path, tiny_model(), target_modules=["q_proj"], std=0.01, check=False)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    want = model.float().merge_and_unload().state_dict()
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.allclose(want[name].bfloat16().float(), want[name], atol=1e-5, rtol=0)

    got = converted(tmp_path, state, lora="merge", lora_alpha=7, dtype="float32")

    torch.testing.assert_close(got, dict(want), atol=1e-7, rtol=0)


def test_dora_is_right_for_weights_of_many_blocks_and_for_their_shards(tmp_path):
    sizes = {"hidden_size": 640, "intermediate_size": 2000, "vocab_size": 2100, "num_hidden_layers": 1}
    model = adapted(tmp_path, tiny_model(dtype=torch.float32, **sizes), check=False, **ADAPTERS["dora"])
    model.save_pretrained(tmp_path / "in")
    flags = {"origin_hf_dir": tmp_path / "origin"}

    ok("convert", tmp_path / "in", tmp_path / "cut", lora="merge", to="megatron", format="legacy", target_tp=2, **flags)
    ok("convert", tmp_path / "cut", tmp_path / "out", **flags)

    torch.testing.assert_close(hf_weights(tmp_path / "out"), dict(model.merge_and_unload().state_dict()))
