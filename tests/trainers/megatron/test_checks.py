"""What shapes cannot show: saved args, Megatron's flags and the origin's config must tell one story."""

import json
import shutil

import pytest
import torch
import yaml

from tests.helpers import assert_refused, assert_same_bits, cli, hf_weights, ok
from tests.trainers.megatron.writer import EMBEDDING, save_megatron


def origin_with(trained, tmp_path, **changes):
    """The origin's weights stay as they were, so only its config is wrong."""
    folder = shutil.copytree(trained.origin, tmp_path / "edited origin")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    ("args", "mention"),
    [
        ({"num_attention_heads": 8, "num_query_groups": 4, "kv_channels": 5}, "attention heads"),
        ({"group_query_attention": False}, "key-value heads"),
        ({"kv_channels": None}, "head size"),
        ({"rotary_interleaved": True}, "rotary_interleaved"),
        ({"rotary_percent": 0.5}, "rotary_percent"),
        ({"position_embedding_type": "none"}, "rotary"),
        ({"apply_layernorm_1p": True}, "norm"),
        ({"layernorm_zero_centered_gamma": True, "apply_layernorm_1p": False}, "norm"),
        ({"attention_output_gate": True}, "gate"),
        ({"swiglu": False}, "activation"),
        ({"normalization": "LayerNorm"}, "LayerNorm"),
        ({"moe_mlp_glu_interleave_size": 32}, "interleaved"),
        ({"untie_embeddings_and_output_weights": False}, "tied"),
        ({"num_experts": 8}, "experts"),
        ({"hidden_size": [24]}, "hidden size"),
        ({"hidden_size": 10**400}, "hidden size"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_args_that_give_the_weights_another_meaning_are_refused(trained, run, args, mention):
    assert_refused(trained().convert(save_megatron(trained().model, run, args=args)), mention)
    assert not (run.parent / "out").exists()


@pytest.mark.parametrize(
    ("args", "values"),
    [
        ({"rotary_base": 500000}, ["500000", "10000"]),
        ({"norm_epsilon": 1e-5}, ["1e-05", "1e-06"]),
        ({"layernorm_epsilon": 1e-5}, ["1e-05", "1e-06"]),
    ],
)
def test_another_rotary_base_or_epsilon_is_refused_with_both_values_unless_allowed(trained, run, args, values):
    assert_refused(trained().convert(save_megatron(trained().model, run, args=args)), *values)
    result = trained().assert_converts(run, allow_origin_mismatch=True)
    assert all(word in result.err for word in ["warning", *values])


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ON = [
    ({"rope_parameters": _YARN}, "rotary_scaling_factor"),
    ({"rope_parameters": _YARN | {"rope_type": "linear"}}, "rotary_seq_len_interpolation_factor"),
    ({"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 8192}}, "use_rope_scaling"),
    ({"model_type": "mistral", "sliding_window": 4}, "window_size"),
]
_ROPE = {"position_embedding_type": "rope"}
_OFF = {"rotary_seq_len_interpolation_factor": None, "window_size": None, "use_rope_scaling": False}


@pytest.mark.parametrize(("changes", "name"), _ON)
@pytest.mark.parametrize("said_by", ["defaults", "absence", "flags", "bridge"])
def test_a_setting_that_only_the_origin_has_is_refused_unless_allowed(trained, run, tmp_path, changes, name, said_by):
    args = {"defaults": _ROPE | _OFF | {"rotary_scaling_factor": 1.0}, "absence": _ROPE}.get(said_by)
    save_megatron(trained().model, run, args=args)
    line = "--num-layers 3 --hidden-size 24 --num-attention-heads 4 --position-embedding-type rope"
    words = line.split() if said_by == "flags" else []
    if said_by == "bridge":
        model = _ROPE | {"seq_len_interpolation_factor": None, "window_size": None, "rope_scaling": False}
        (run / "iter_0000020" / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    origin = origin_with(trained(), tmp_path, **changes)

    trained().assert_converts(run, *words)
    assert_refused(trained().convert(run, *words, hf_checkpoint=origin, force=True), name, "--allow-origin-mismatch")
    trained().assert_converts(run, *words, hf_checkpoint=origin, allow_origin_mismatch=True)


@pytest.mark.parametrize(
    ("args", "changes", "name"),
    [
        ({}, {}, "rotary_scaling_factor"),
        ({"yarn_original_max_position_embeddings": 32}, {"rope_parameters": _YARN}, "original_max_position"),
        ({"yarn_beta_fast": 16.0}, {"rope_parameters": _YARN}, "yarn_beta_fast"),
        ({"yarn_correction_range_round_to_int": False}, {"rope_parameters": _YARN}, "round_to_int"),
    ],
)
def test_a_runs_yarn_must_be_the_origins(trained, run, tmp_path, args, changes, name):
    yarn = {
        "position_embedding_type": "yarn",
        "rotary_scaling_factor": 4.0,
        "yarn_original_max_position_embeddings": 16,
    }
    same = origin_with(trained(), tmp_path / "same", rope_parameters=_YARN)
    trained().assert_converts(save_megatron(trained().model, tmp_path / "plain", args=yarn), hf_checkpoint=same)

    save_megatron(trained().model, run, args=yarn | args)
    assert_refused(trained().convert(run, hf_checkpoint=origin_with(trained(), tmp_path, **changes), force=True), name)


def test_a_full_megatron_command_line_is_accepted(trained, run):
    line = """--num-layers 3 --hidden-size=24 --ffn-hidden-size 44 --num-attention-heads 4 --group-query-attention
        --num-query-groups 2 --kv-channels 10 --swiglu --normalization RMSNorm --norm-epsilon 1e-6 --rotary-base 10000
        --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights --bf16 --seed -1
        --tensor-model-parallel-size 8 --num-workers 2 --vocab-file v.json --save elsewhere --ckpt-format torch_dist
        --spec a.b c --moe-layer-freq [0]*1+[1]*2 --a-flag-of-some-fork 3 --tokenizer-type HuggingFaceTokenizer
        --tokenizer-model org/name --model-type GPT"""
    result = trained().assert_converts(save_megatron(trained().model, run, args=None), *line.split())
    assert "warning" not in result.err


@pytest.mark.parametrize(
    "line",
    [
        "--num-attention-heads 8",
        "--num-query-groups=4",
        "--rotary-interleaved",
        "--apply-layernorm-1p",
        "--rotary-percent .5",
        "--num-layers many",
        "--moe-mlp-glu-interleave-size 32",
    ],
)
def test_flags_are_checked_when_the_checkpoint_has_no_args(trained, run, line):
    save_megatron(trained().model, run, args=None)
    assert_refused(trained().convert(run, *line.split()), "command line")
    assert_refused(trained().convert(run, f"--megatron-flags={line}"), "command line")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--check_same", "--check-same"),
        ("--vocabsize", "--vocab-size"),
        ("--itration", "--iteration"),
        ("--out", "--output-dir"),
        ("--dryrun", "--dry-run"),
        ("--rotary-interleave", "--rotary-interleaved"),
        ("-x", "unexpected argument"),
        ("stray", "unexpected argument"),
    ],
)
def test_a_misspelling_is_refused_among_megatrons_flags(trained, run, typed, meant):
    assert_refused(trained().convert(run, typed, "--swiglu"), meant)


def test_the_run_config_of_megatron_bridge_is_checked_like_args(trained, run):
    save_megatron(trained().model, run, args=None)
    path = run / "iter_0000020" / "run_config.yaml"
    model = {"num_attention_heads": 4, "num_query_groups": 2, "share_embeddings_and_output_weights": False}
    path.write_text(yaml.safe_dump({"model": model | {"activation_func": {"_target_": "silu"}}}))
    trained().assert_converts(run)
    path.write_text(yaml.safe_dump({"model": model | {"layernorm_zero_centered_gamma": True}}))
    assert_refused(trained().convert(run), "zero-centred")


@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        ({"model_type": "falcon"}, "qwen3_moe"),
        ({"model_type": ["llama"]}, "known families"),
        ({"num_hidden_layers": 2}, "layers"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "key-value heads"),
        ({"num_key_value_heads": 4}, "linear_qkv"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"head_dim": "10"}, "head_dim"),
        ({"intermediate_size": 46}, "linear_fc1"),
        ({"vocab_size": 129}, "--vocab-size"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused_without_any_args(trained, run, tmp_path, changes, mention):
    save_megatron(trained().model, run, args=None)
    assert_refused(trained().convert(run, hf_checkpoint=origin_with(trained(), tmp_path, **changes)), mention)


def test_a_tied_checkpoint_is_no_untied_model(trained, run, tmp_path):
    save_megatron(trained("tied").model, run, format="legacy", pp=3)
    origin = origin_with(trained("tied"), tmp_path, tie_word_embeddings=False)
    assert_refused(trained("tied").convert(run, hf_checkpoint=origin), "tied")


def test_the_config_decides_the_vocabulary_and_not_the_tokenizer(trained, run):
    trained().assert_converts(save_megatron(trained().model, run, args={"vocab_size": 90}))


@pytest.mark.parametrize(("saved", "flags"), [(108, {}), (None, {"vocab_size": 108}), (120, {"vocab_size": 108})])
def test_added_tokens_keep_their_rows_and_correct_the_config(trained, run, saved, flags):
    save_megatron(trained().model, run, args={"vocab_size": saved})
    assert trained().convert(run, **flags).status == 0
    head = hf_weights(run.parent / "out")["lm_head.weight"]
    assert_same_bits(head, torch.cat([trained().model.lm_head.weight, torch.full((7, 24), 7, dtype=head.dtype)]))
    assert json.loads((run.parent / "out" / "config.json").read_text())["vocab_size"] == 108


@pytest.mark.parametrize("spread", [0.0, 0.02])
def test_rows_that_were_trained_among_the_padding_are_not_cut_unasked(trained, run, spread):
    rows = torch.randn(27, 24, generator=torch.Generator().manual_seed(0)).bfloat16()

    def with_added(added):
        def edit(state, _):
            state["model"][EMBEDDING][101:] = torch.cat([rows[:added] * 0.2, rows[added:] * spread])

        return save_megatron(trained().model, run, args={"vocab_size": None}, format="legacy", edit=edit)

    trained().assert_converts(with_added(0))
    ok("megatron-reshard", input_dir=run, output_dir=run.parent / "wider", target_tp=2)
    trained().assert_converts(run.parent / "wider")

    assert_refused(trained().convert(with_added(5), force=True), "--vocab-size 106", "--vocab-size 101")
    trained().assert_converts(run, vocab_size=101)
    assert trained().convert(run, vocab_size=106, force=True).status == 0
    assert_same_bits(hf_weights(run.parent / "out")["model.embed_tokens.weight"][101:], rows[:5] * 0.2)


def test_check_same_lists_what_differs_and_writes_nothing(trained, run, tmp_path):
    save_megatron(trained().model, run)
    result = trained().convert(run, check_same=True)
    assert (result.status, "model.layers.2.self_attn.k_proj.weight" in result.err) == (1, True)
    assert not (tmp_path / "out").exists()

    trained().model.save_pretrained(tmp_path / "same")
    assert cli("megatron-to-hf", load=run, hf_checkpoint=tmp_path / "same", check_same=True).status == 0
    assert_refused(cli("megatron-to-hf", load=run, hf_checkpoint=tmp_path / "same"), "--output-dir")
