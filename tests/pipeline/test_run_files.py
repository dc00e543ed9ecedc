"""Where the run saved its own tokenizer, template, stop tokens or processor, the output has those."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, save_dcp, snapshot, tiny_model
from tests.pipeline.test_match_origin import config_of, edit_config

WORDS = ["<unk>", "<s>", "</s>", "checkpoints", "Checkpoints", "x"]


def tokenizer(template="base {{ messages }}"):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


@pytest.fixture
def model(tmp_path):
    """The trained model. Its origin has other weights, and a tokenizer with no spare row."""
    tiny_model(seed=1, vocab_size=len(WORDS)).save_pretrained(tmp_path / "origin")
    tokenizer().save_pretrained(tmp_path / "origin")
    return tiny_model(vocab_size=len(WORDS))


def convert(root, **flags):
    return cli("convert", root / "in", root / "out", origin_hf_dir=root / "origin", **flags)


def taken(root, **flags):
    result = convert(root, **flags)
    assert result.status == 0, result.err
    found = json.loads((root / "out" / "ckptjobs.json").read_text())["details"].get("taken_from_run", [])
    assert all(what in result.err for what in found)
    return "; ".join(found)


def loaded(root):
    return transformers.AutoTokenizer.from_pretrained(root / "out")


@pytest.mark.parametrize(
    ("name", "value", "mention"),
    [
        ("chat_template", "mine {{ messages }}", "chat template"),
        ("eos_token", "<s>", "eos_token"),
        ("pad_token", "</s>", "pad_token"),
        ("padding_side", "left", "padding_side"),
    ],
)
def test_the_runs_tokenizer_goes_out_where_it_differs(tmp_path, model, name, value, mention):
    own = tokenizer()
    setattr(own, name, value)
    own.init_kwargs[name] = value
    own.save_pretrained(save_dcp(model.state_dict(), tmp_path / "in") / "huggingface")
    assert mention in taken(tmp_path)
    assert getattr(loaded(tmp_path), name) == value


def test_the_same_files_in_other_bytes_leave_the_origins(tmp_path, model):
    model.save_pretrained(tmp_path / "in")
    tokenizer().save_pretrained(tmp_path / "in")
    for name in ("tokenizer.json", "generation_config.json"):
        path = tmp_path / "in" / name
        path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert taken(tmp_path) == ""
    written = ("model.safetensors", "config.json", "ckptjobs.json")
    assert snapshot(tmp_path / "out", written) == snapshot(tmp_path / "origin", written)


@pytest.mark.parametrize("place", ["in", "in/checkpoint-2"])
@pytest.mark.parametrize(("has_config", "multiple"), [(True, None), (False, None), (False, 8)])
def test_added_tokens_keep_their_rows_and_a_new_stop_token_stops(tmp_path, model, has_config, multiple, place):
    own = tokenizer(template=None)
    own.add_special_tokens({"eos_token": "<end>", "additional_special_tokens": ["<plan>", "</plan>"]})
    model.resize_token_embeddings(len(own), pad_to_multiple_of=multiple, mean_resizing=False)
    model.config.eos_token_id = own.eos_token_id
    save = save_dcp(model.state_dict(), tmp_path / "in" / "checkpoint-2")
    own.save_pretrained(tmp_path / place)
    if has_config:
        model.config.save_pretrained(save)

    assert "<plan>" in taken(tmp_path)

    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_tensors(got.state_dict(), model.state_dict())
    assert got.config.eos_token_id == own.eos_token_id
    assert got.generation_config.eos_token_id == [own.eos_token_id, 2]
    assert loaded(tmp_path).get_vocab() == own.get_vocab()
    assert loaded(tmp_path).chat_template == tokenizer().chat_template


def test_rows_that_nothing_accounts_for_need_a_vocab_size(tmp_path, model):
    model.resize_token_embeddings(16, mean_resizing=False)
    save_dcp(model.state_dict(), tmp_path / "in")
    assert_refused(convert(tmp_path), "--vocab-size 16")
    for size in (16, 9):
        taken(tmp_path, vocab_size=size, force=True)
        model.resize_token_embeddings(size)
        assert_same_tensors(hf_weights(tmp_path / "out"), model.state_dict())
        assert config_of(tmp_path / "out")["vocab_size"] == size
    assert_refused(convert(tmp_path, vocab_size=5, force=True), "6 tokens", "rows for 5")


def test_a_tokenizer_with_more_tokens_than_rows_is_refused_and_another_can_be_named(tmp_path, model):
    own = tokenizer()
    own.add_tokens(["<never trained>"])
    own.save_pretrained(save_dcp(model.state_dict(), tmp_path / "in"))
    assert_refused(convert(tmp_path), "7 tokens", "--tokenizer")
    assert taken(tmp_path, tokenizer=tmp_path / "origin") == ""
    assert loaded(tmp_path).get_vocab() == tokenizer().get_vocab()


def test_an_origin_without_a_tokenizer_gets_the_runs(tmp_path, model):
    save_dcp(model.state_dict(), tmp_path / "in")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.move(tmp_path / "origin" / name, tmp_path / "in")
    assert "tokenizer" in taken(tmp_path)
    assert loaded(tmp_path).chat_template == tokenizer().chat_template


def test_a_template_in_the_runs_settings_replaces_the_origins_file(tmp_path, model):
    own = tokenizer(template=None)
    own.save_pretrained(save_dcp(model.state_dict(), tmp_path / "in"))
    path = tmp_path / "in" / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": "mine"}))
    assert taken(tmp_path) == "the chat template"
    assert loaded(tmp_path).chat_template == "mine"


def test_the_runs_generation_config_and_padding_id_go_out(tmp_path, model):
    model.generation_config.update(eos_token_id=[2, 4], do_sample=True, temperature=0.5)
    model.config.pad_token_id = 3
    model.save_pretrained(tmp_path / "in")
    assert "temperature" in taken(tmp_path)
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (got.generation_config.eos_token_id, got.generation_config.temperature) == ([2, 4], 0.5)
    assert got.config.pad_token_id == 3


@pytest.mark.parametrize("origin_nests", [False, True])
@pytest.mark.parametrize("run_nests", [False, True])
@pytest.mark.parametrize("mean", [0.5, 0.1])
def test_a_processor_is_compared_and_replaced_in_either_layout(tmp_path, model, run_nests, origin_nests, mean):
    model.save_pretrained(tmp_path / "in")
    for folder, nests, value in (("in", run_nests, mean), ("origin", origin_nests, 0.5)):
        settings = {"image_mean": value}
        name = "processor_config.json" if nests else "preprocessor_config.json"
        (tmp_path / folder / name).write_text(json.dumps({"image_processor": settings} if nests else settings))
    assert ("image_mean" in taken(tmp_path)) == (mean != 0.5)
    files = [json.loads(path.read_text()) for path in (tmp_path / "out").glob("*processor_config.json")]
    assert {file.get("image_processor", file).get("image_mean") for file in files} - {None} == {mean}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 5e5}


@pytest.mark.parametrize(
    ("model_type", "changes", "older"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, {"rope_theta": 5e5}),
        ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 256}, {"rope_theta": 5e5}),
        ("gpt_neox", {"rotary_emb_base": 500, "rotary_pct": 1.0}, {"rotary_emb_base": 500, "rotary_pct": 1.0}),
        ("gemma3_text", {"rope_local_base_freq": 50.0}, {"rope_local_base_freq": 50.0, "rope_theta": 1e6}),
    ],
)
def test_rotary_settings_get_the_keys_of_transformers_4_too(tmp_path, model_type, changes, older):
    model = tiny_model(model_type, dtype=torch.float32, **changes, **({"head_dim": 6} if "neox" in model_type else {}))
    model.save_pretrained(tmp_path / "in")
    ok("convert", tmp_path / "in", tmp_path / "out")
    assert config_of(tmp_path / "out").items() >= older.items()
    got, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.arange(3, 20)[None]
    assert torch.equal(got(ids).logits, model(ids).logits)


def test_a_drop_that_leaves_the_config_false_is_refused(tmp_path, model):
    model.save_pretrained(tmp_path / "in")
    assert_refused(convert(tmp_path, drop="model.layers.2.*"), "model.layers.2.", "--allow-missing-weights")
    taken(tmp_path, drop="model.layers.2.*", allow_missing_weights=True)
    assert not any(name.startswith("model.layers.2.") for name in hf_weights(tmp_path / "out"))


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts"])
def test_a_config_with_a_billion_layers_is_refused(tmp_path, model, key):
    model.save_pretrained(tmp_path / "in")
    edit_config(tmp_path / "in", **{key: 10**9})
    assert_refused(cli("convert", tmp_path / "in", tmp_path / "out"), "config.json", key, "10,000")
