"""A run that was trained from scratch. Each family's logits are in test_real_megatron.py and bridge/."""

import argparse
import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import ckptjobs
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, tiny_model
from tests.trainers.megatron.models import MODELS
from tests.trainers.megatron.origins import logits
from tests.trainers.megatron.writer import on_disk, save_megatron

_ARGS = {"ffn_hidden_size": 44, "normalization": "RMSNorm", "norm_epsilon": 1e-3, "add_bias_linear": False}
_ARGS |= {"position_embedding_type": "rope", "rotary_base": 500, "max_position_embeddings": 64}


@pytest.fixture(scope="module")
def llama():
    rotary = {"rope_type": "default", "rope_theta": 500.0}
    return tiny_model(dtype=torch.float32, rms_norm_eps=1e-3, rope_parameters=rotary)


def save_tokenizer(folder, size):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(size)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w7").save_pretrained(folder)
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("job", ["megatron-to-hf", "convert"])
def test_the_plainest_family_is_taken_and_named_and_the_lack_of_a_tokenizer_is_said(llama, run, tmp_path, job):
    llama.save_pretrained(tmp_path / "trained")
    result = ok(job, load=save_megatron(llama, run, tp=2, args=_ARGS), output_dir=tmp_path / "out")

    assert all(words in result.err for words in ("this is llama", "mistral", "no tokenizer"))
    assert_same_tensors(hf_weights(tmp_path / "out"), on_disk(llama))
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "trained"))


@pytest.mark.parametrize(("typed", "written"), [("mistral", "mistral"), ("GPT", "llama")])
def test_model_type_chooses_among_those_that_fit(llama, run, tmp_path, typed, written):
    ok("megatron-to-hf", load=save_megatron(llama, run, args=_ARGS), output_dir=tmp_path / "out", model_type=typed)
    assert config_in(tmp_path / "out")["model_type"] == written


def test_flags_stand_in_for_args_that_were_not_saved(llama, run, tmp_path):
    save_megatron(llama, run, args=None)
    assert_refused(cli("megatron-to-hf", load=run, output_dir=tmp_path / "out"), "num_layers", "--origin-hf-dir")

    line = """--num-layers 3 --hidden-size 24 --ffn-hidden-size 44 --num-attention-heads 4 --group-query-attention
        --num-query-groups 2 --kv-channels 10 --swiglu --normalization RMSNorm --norm-epsilon 1e-3 --rotary-base 500
        --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights --vocab-size 101"""
    ok("megatron-to-hf", *line.split(), load=run, output_dir=tmp_path / "out")
    llama.save_pretrained(tmp_path / "trained")
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "trained"))


@pytest.mark.parametrize(
    ("args", "model_type"),
    [
        ({"rotary_percent": 0.5}, None),
        ({"rotary_interleaved": True}, None),
        ({"apply_layernorm_1p": True}, None),
        ({"qk_l2_norm": True}, None),
        ({"no_rope_freq": 2}, None),
        ({"softmax_scale": 0.1}, None),
        ({"use_mup": True}, None),
        ({"window_size": (4, 0)}, "llama"),
    ],
    ids=str,
)
def test_a_setting_that_the_architecture_cannot_express_is_refused_by_name(llama, run, tmp_path, args, model_type):
    save_megatron(llama, run, args=_ARGS | args)
    assert_refused(cli("megatron-to-hf", load=run, output_dir=tmp_path / "out", model_type=model_type), *args)


def test_a_window_leads_to_a_family_that_has_one(llama, run, tmp_path):
    save_megatron(llama, run, args=_ARGS | {"window_size": (4, 0)})
    ok("megatron-to-hf", load=run, output_dir=tmp_path / "out")
    assert config_in(tmp_path / "out").items() >= {"model_type": "mistral", "sliding_window": 5}.items()


def test_the_tokenizer_that_is_named_or_saved_goes_into_the_output_and_gives_the_vocabulary(llama, run, tmp_path):
    save_megatron(llama, run, args=_ARGS | {"vocab_size": None})
    assert_refused(cli("megatron-to-hf", load=run, output_dir=tmp_path / "out"), "--tokenizer", "--vocab-size")

    tokenizer = save_tokenizer(tmp_path / "words", 101)
    ok("megatron-to-hf", load=run, output_dir=tmp_path / "named", tokenizer=tokenizer)
    shutil.copytree(tokenizer, run / "iter_0000020" / "tokenizer")
    ok("megatron-to-hf", load=run, output_dir=tmp_path / "saved")

    for out in (tmp_path / "named", tmp_path / "saved"):
        assert_same_tensors(hf_weights(out), on_disk(llama))
        assert config_in(out)["eos_token_id"] == 7
        assert (out / "tokenizer.json").read_bytes() == (tokenizer / "tokenizer.json").read_bytes()


def test_a_tokenizer_with_more_tokens_than_there_are_rows_is_refused(llama, run, tmp_path):
    flags = {"load": save_megatron(llama, run, args=_ARGS), "output_dir": tmp_path / "out"}
    assert_refused(cli("megatron-to-hf", tokenizer=save_tokenizer(tmp_path / "words", 300), **flags), "300")


def test_beside_an_origin_only_a_rival_model_type_is_refused(trained, run):
    save_megatron(trained().model, run)
    for harmless in ("llama", "llama2-7B"):
        trained().assert_converts(run, model_type=harmless)
    assert_refused(trained().convert(run, model_type="mistral"), "--model-type")


def test_a_config_that_was_worked_out_gives_the_names_of_a_dcp_output(run, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 14, "norm_topk_prob": True}
    model = tiny_model("qwen3_moe", **sizes)
    model.save_pretrained(tmp_path / "trained")
    ok("convert", tmp_path / "trained", run, to="megatron")

    ok("convert", run, tmp_path / "out", to="dcp", tokenizer=save_tokenizer(tmp_path / "tokenizer", 101))

    written = ckptjobs.open_checkpoint(tmp_path / "out")
    assert_same_tensors({name: tensor[...] for name, tensor in written.items()}, model.state_dict())


def there_and_back(tiny, home):
    tiny.save(home / "hf")
    ok("hf-to-megatron", input_dir=home / "hf", output_dir=home / "run")
    ok("convert", home / "run", home / "out")
    torch.testing.assert_close(logits(home / "out"), logits(home / "hf"), atol=1e-5, rtol=0)
    return config_in(home / "out")


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "deepseek_v32", "glm_moe_dsa"])
def test_an_import_in_slimes_layout_comes_back_but_a_run_without_its_keys_asks_for_the_origin(name, tmp_path):
    there_and_back(MODELS[name], tmp_path)

    common = torch.load(tmp_path / "run/release/common.pt", weights_only=False)
    args = {key: value for key, value in vars(common["args"]).items() if key != "hf_config_keys"}
    torch.save(common | {"args": argparse.Namespace(**args)}, tmp_path / "run/release/common.pt")
    assert_refused(cli("convert", tmp_path / "run", tmp_path / "again"), "its args do not give", "--origin-hf-dir")
    ok("convert", tmp_path / "run", tmp_path / "again", origin_hf_dir=tmp_path / "hf")


_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "first_k_dense_replace": 1}
_HALF_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}}


@pytest.mark.parametrize(
    ("name", "sizes", "keys"),
    [
        ("deepseek_v3", {}, _SIGMOID),
        ("deepseek_v32", {}, _SIGMOID),
        ("minimax_m2", _HALF_ROTARY, {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 8}),
    ],
)
def test_the_config_has_the_keys_from_which_servers_build_the_model(name, sizes, keys, tmp_path):
    config = there_and_back(replace(MODELS[name], sizes=MODELS[name].sizes | sizes), tmp_path)
    assert {key: config.get(key) for key in keys} == keys
