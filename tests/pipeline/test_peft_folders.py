"""Adapters as peft's `save_pretrained` leaves them. peft's own merge gives the right answers."""

import copy
import json
import shlex
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, randomized, save_dcp, tiny_model
from tests.pipeline.test_lora import TOKENS, assert_logits
from tests.pipeline.test_match_origin import ARCHITECTURES, config_of


def save_base(root, dtype=torch.float32, **sizes):
    tiny_model(dtype=dtype, **sizes).save_pretrained(root / "base")
    return AutoModelForCausalLM.from_pretrained(root / "base")


def train(base, name="default", std=0.2, **settings):
    settings = {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "down_proj"]} | settings
    model = peft.get_peft_model(base, peft.LoraConfig(**settings), adapter_name=name).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * std
    return model


def assert_merged_as_by_peft(folder, model):
    loaded = type(model.get_base_model()).from_pretrained(folder)
    assert_logits(loaded, model)
    torch.testing.assert_close(loaded.state_dict(), copy.deepcopy(model).merge_and_unload().state_dict())


@pytest.mark.parametrize("name", ["default", "sft"])
@pytest.mark.parametrize("pickled", [False, True])
def test_the_command_that_inspect_gives_merges_into_the_base_that_the_adapter_names(tmp_path, name, pickled):
    model = train(save_base(tmp_path), name, use_dora=pickled)
    model.save_pretrained(tmp_path / "run" / "checkpoint-4", safe_serialization=not pickled)
    assert_refused(cli("convert", tmp_path / "run", tmp_path / "out"), "--lora merge")

    command = json.loads(ok("inspect", tmp_path / "run", json=True).out)["command"]
    ok(*(tmp_path / "out" if word == "OUT" else word for word in shlex.split(command)[1:]))

    assert_merged_as_by_peft(tmp_path / "out", model)


def test_a_base_that_has_moved_is_asked_for(tmp_path):
    model = train(save_base(tmp_path))
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "base").rename(tmp_path / "moved")
    assert_refused(
        cli("convert", tmp_path / "in", tmp_path / "out", lora="merge"), "adapter_config.json", "--origin-hf"
    )

    ok("convert", tmp_path / "in", tmp_path / "out", lora="merge", origin_hf_dir=tmp_path / "moved")

    assert_merged_as_by_peft(tmp_path / "out", model)


def test_a_config_without_weights_beside_the_adapter_is_not_its_base(tmp_path):
    model = train(save_base(tmp_path))
    model.save_pretrained(tmp_path / "in")
    model.config.save_pretrained(tmp_path / "in")
    ok("convert", tmp_path / "in", tmp_path / "out", lora="merge")
    assert_merged_as_by_peft(tmp_path / "out", model)


def test_a_whole_save_that_lacks_a_frozen_weight_is_not_filled_unasked(tmp_path):
    state = train(save_base(tmp_path)).state_dict()
    del state["base_model.model.model.norm.weight"]
    flags = {"lora": "merge", "lora_alpha": 7, "origin_hf_dir": tmp_path / "base"}
    assert_refused(cli("convert", save_dcp(state, tmp_path / "in"), tmp_path / "out", **flags), "model.norm.weight")


@pytest.mark.parametrize("first", ["default", "dpo"])
def test_several_adapters_are_listed_and_one_can_be_named(tmp_path, first):
    model = train(save_base(tmp_path), first)
    model.add_adapter("sft", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "in")

    result = cli("convert", tmp_path / "in", tmp_path / "out", lora="merge")
    assert_refused(result, "several adapters", "sft/adapter_model.safetensors")

    ok("convert", result.err.strip().rpartition(" as in ")[2], tmp_path / "out", lora="merge")
    assert_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


@pytest.mark.parametrize("origin", [None, "base"])
def test_an_adapter_beside_its_base_is_merged_into_that_base(tmp_path, origin):
    save_base(tmp_path)
    tiny_model(seed=1, dtype=torch.float32).save_pretrained(tmp_path / "in")
    model = train(AutoModelForCausalLM.from_pretrained(tmp_path / "in"))
    model.save_pretrained(tmp_path / "in")
    assert_refused(cli("convert", tmp_path / "in", tmp_path / "out"), "--lora")
    assert_refused(cli("hf-to-dcp", input_dir=tmp_path / "in", output_dir=tmp_path / "out"), "--lora")

    ok("convert", tmp_path / "in", tmp_path / "out", lora="merge", origin_hf_dir=origin and tmp_path / origin)

    assert_merged_as_by_peft(tmp_path / "out", model)


def test_an_adapter_of_another_method_beside_its_base_is_refused(tmp_path):
    peft.get_peft_model(save_base(tmp_path), peft.IA3Config()).save_pretrained(tmp_path / "base")
    assert_refused(cli("convert", tmp_path / "base", tmp_path / "out"), "IA3")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("words", "settings"),
    [
        (104, {}),
        (97, {}),
        (104, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (104, {"trainable_token_indices": [5, 102]}),
    ],
    ids=["grown", "shrunk", "trained whole", "single tokens"],
)
def test_resized_embeddings_keep_their_rows(tmp_path, tied, words, settings):
    base = save_base(tmp_path, tie_word_embeddings=tied)
    base.resize_token_embeddings(words, mean_resizing=False)
    model = train(base, **settings)
    model.save_pretrained(tmp_path / "in")

    ok("convert", tmp_path / "in", tmp_path / "out", lora="merge")

    assert_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)
    config = config_of(tmp_path / "out")
    assert (config["vocab_size"], config["tie_word_embeddings"]) == (words, tied and "modules_to_save" not in settings)


@pytest.mark.parametrize(("kind", "labels"), [("llama", 1), ("tied", 3), ("headless", 1), ("bert", 3)])
def test_a_reward_models_head_gives_the_output_its_class_and_padding(tmp_path, kind, labels):
    base = tiny_model(dtype=torch.float32, tie_word_embeddings=kind == "tied", pad_token_id=None)
    if kind == "bert":
        base = randomized(transformers.BertForPreTraining(ARCHITECTURES["bert"]().config))
    (base.model if kind == "headless" else base).save_pretrained(tmp_path / "base")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(50)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(tmp_path / "base")
    tokenizer.pad_token = "w0" if kind == "bert" else "w16"
    padding = tokenizer.pad_token_id
    start = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=labels, pad_token_id=padding
    )
    model = train(start, task_type="SEQ_CLS", target_modules=["query" if kind == "bert" else "q_proj"])
    model.save_pretrained(tmp_path / "in")
    tokenizer.save_pretrained(tmp_path / "in")

    ok("convert", tmp_path / "in", tmp_path / "out", lora="merge")

    assert config_of(tmp_path / "out")["architectures"] == [type(start).__name__]
    assert_merged_as_by_peft(tmp_path / "out", model)
    assert hf_weights(tmp_path / "out").keys() == copy.deepcopy(model).merge_and_unload().state_dict().keys()


def test_an_adapter_with_the_names_of_an_earlier_transformers_is_merged(tmp_path):
    """Before version 4.52, a model's names in memory were those on disk."""
    randomized(ARCHITECTURES["llava"]()).save_pretrained(tmp_path / "base")
    base = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path / "base")
    model = train(base, target_modules=r".*language_model.*\.q_proj")
    model.save_pretrained(tmp_path / "in")
    file = tmp_path / "in" / "adapter_model.safetensors"
    save_file(
        {n.replace("model.language_model.", "language_model.model."): t for n, t in load_file(file).items()}, file
    )

    ok("convert", tmp_path / "in", tmp_path / "out", lora="merge")

    loaded = type(base).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.merge_and_unload().state_dict())


def test_a_merge_says_how_much_of_a_small_update_is_rounded_away(tmp_path):
    model = train(save_base(tmp_path, torch.bfloat16), std=0.0003)
    model.save_pretrained(tmp_path / "in")
    before, exact = hf_weights(tmp_path / "base"), model.float().merge_and_unload().state_dict()

    assert "rounds away" not in ok("convert", tmp_path / "in", tmp_path / "wide", lora="merge", dtype="float32").err
    assert "--dtype float32" in ok("convert", tmp_path / "in", tmp_path / "out", lora="merge").err

    def distance(tensors):
        return torch.cat([(tensors[name].float() - exact[name]).flatten() for name in exact]).norm().item()

    said = json.loads((tmp_path / "out" / "ckptjobs.json").read_text())["details"]["lora_update_rounded_away"]
    assert said == pytest.approx(distance(hf_weights(tmp_path / "out")) / distance(before), abs=0.05)


@pytest.mark.parametrize(
    ("settings", "written"),
    [
        ({}, ["down_proj", "q_proj"]),
        ({"target_modules": ["q_proj"], "layers_to_transform": [1]}, ["model.layers.1.self_attn.q_proj"]),
    ],
)
def test_an_adapters_targets_are_a_list(tmp_path, settings, written):
    model = train(save_base(tmp_path), **settings)
    model.save_pretrained(tmp_path / "in")

    ok("convert", tmp_path / "in", tmp_path / "out", lora="adapter")

    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["target_modules"] == written
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "in"))
    assert_logits(peft.AutoPeftModel.from_pretrained(tmp_path / "out"), model)


def test_an_adapter_is_refused_until_the_saved_base_can_be_compared(tmp_path):
    save_dcp(train(save_base(tmp_path)).state_dict(), tmp_path / "in")
    shutil.copy(tmp_path / "base" / "config.json", tmp_path / "in")
    flags = {"lora": "adapter", "lora_alpha": 7}
    assert_refused(cli("convert", tmp_path / "in", tmp_path / "out", **flags), "base weights", "--origin-hf-dir")
    ok("convert", tmp_path / "in", tmp_path / "out", origin_hf_dir=tmp_path / "base", **flags)


def test_an_adapter_of_the_model_without_its_head_keeps_its_names(tmp_path):
    save_base(tmp_path)
    model = train(transformers.AutoModel.from_pretrained(tmp_path / "base"), task_type="FEATURE_EXTRACTION")
    model.save_pretrained(tmp_path / "in")

    ok("convert", tmp_path / "in", tmp_path / "out", lora="adapter")

    loaded = peft.AutoPeftModelForFeatureExtraction.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded(TOKENS).last_hidden_state, model(TOKENS).last_hidden_state)
