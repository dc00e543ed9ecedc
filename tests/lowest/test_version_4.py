"""What `.ci/lowest` runs under transformers 4."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, save_dcp, tiny_model
from tests.lowest.by_version_5 import KNOWN_TO_4, LATER
from tests.trainers.megatron.models import TOKENS

SAVED = Path(os.environ.get("CKPTJOBS_TEST_VERSION_5", ""))


def assert_computes_as_under_version_5(folder, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        logits = model(TOKENS, use_cache=False).logits
    torch.testing.assert_close(logits, torch.load(SAVED / name / "logits.pt"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in KNOWN_TO_4 if name in transformers.CONFIG_MAPPING])
def test_a_config_that_was_worked_out_means_the_same_to_both_versions(tmp_path, name):
    is_inexact = name == "ernie4_5_moe"  # Megatron's router is not this family's
    ok("hf-to-megatron", input_dir=SAVED / name / "hf", output_dir=tmp_path / "run", allow_incomplete_flags=is_inexact)
    flags = {"model_type": name, "allow_origin_mismatch": is_inexact}
    ok("megatron-to-hf", load=tmp_path / "run", output_dir=tmp_path / "out", **flags)
    assert_computes_as_under_version_5(tmp_path / "out", name)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_an_origins_config_from_version_5_gains_the_keys_that_version_4_needs(tmp_path, name):
    ok("convert", SAVED / name / "dcp", tmp_path / "out", origin_hf_dir=SAVED / name / "hf")
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(SAVED / name / "hf"))
    assert_computes_as_under_version_5(tmp_path / "out", name)


def test_experts_that_version_5_stacked_are_taken_apart_only_where_we_know_how(tmp_path):
    home = SAVED / "mixtral"
    ok("convert", home / "dcp", tmp_path / "out", origin_hf_dir=home / "hf")
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(home / "hf"))

    bare = shutil.copytree(home / "hf", tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    result = cli("convert", home / "dcp", tmp_path / "other", origin_hf_dir=bare)
    assert_refused(result, "stacked experts", "needs transformers 5")


def test_a_model_that_version_4_does_not_know_goes_by_its_headers_and_what_is_unchecked_is_refused(tmp_path):
    origin = SAVED / LATER / "hf"
    saved = save_dcp(hf_weights(origin), tmp_path / "in")
    ok("convert", saved, tmp_path / "out", origin_hf_dir=origin)
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(origin))

    flags = {"origin_hf_dir": origin, "dtype": "bfloat16"}
    assert_refused(cli("convert", saved, tmp_path / "cast", **flags), "must stay float32", "knows no model of type")
    ok("convert", saved, tmp_path / "cast", allow_unchecked=True, **flags)
    assert_refused(cli("convert", origin, tmp_path / "dcp", to="dcp"), "knows no model of type", "Upgrade transformers")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("kind", "auto"),
    [
        ("gemma", "AutoModelForCausalLM"),
        ("mixtral", "AutoModelForCausalLM"),
        ("gpt2", "AutoModelForCausalLM"),
        ("bert", "AutoModelForMaskedLM"),
        ("t5", "AutoModelForSeq2SeqLM"),
    ],
)
def test_with_a_config_alone_version_4_decides_the_names_and_ties(tmp_path, kind, auto, tied):
    model = tiny_model(kind, auto=auto, tie_word_embeddings=tied, d_ff=44, d_kv=5)
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "origin")

    ok("convert", save_dcp(model.state_dict(), tmp_path / "in"), tmp_path / "out", origin_hf_dir=tmp_path / "origin")

    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "saved"))
