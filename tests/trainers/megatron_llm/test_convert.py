"""Megatron-LLM's Llama and Mistral, laid out from a transformers model by plain torch, on their way back."""

import argparse

import pytest
import torch

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, tiny_model
from tests.trainers.megatron_llm import saving

PADDED = 104
ARGS = {"num_layers": 4, "hidden_size": 24, "num_attention_heads": 4, "num_attention_heads_kv": 2, "kv_channels": 10}
ARGS |= {"glu_activation": "swiglu", "use_rms_norm": True, "layernorm_epsilon": 1e-6, "rope_theta": 10000.0}
ARGS |= {"position_embedding_type": "rotary", "rope_scaling_factor": 1.0, "tokenizer_type": "SentencePieceTokenizer"}


def _whole(model):
    def heads(linear, pairs):
        rows = linear.weight.unflatten(0, (2, -1, 10))
        return torch.stack(rows.chunk(2, 2), 3).flatten(2, 3) if pairs else rows

    def padded(table):
        return torch.cat([table.weight, torch.full((PADDED - 101, 24), 0.5, dtype=table.weight.dtype)])

    whole = {"embedding.word_embeddings.weight": padded(model.model.embed_tokens), "lm_head": padded(model.lm_head)}
    for number, layer in enumerate(model.model.layers):
        own = layer.self_attn
        qkv = torch.cat([heads(own.q_proj, True), heads(own.k_proj, True), heads(own.v_proj, False)], 1)
        tensors = {
            "input_layernorm": layer.input_layernorm.weight,
            "self_attention.query_key_value": qkv.flatten(0, 2),
            "self_attention.dense": own.o_proj.weight,
            "post_attention_layernorm": layer.post_attention_layernorm.weight,
            "mlp.dense_h_to_4h": torch.cat([layer.mlp.up_proj.weight, layer.mlp.gate_proj.weight]),
            "mlp.dense_4h_to_h": layer.mlp.down_proj.weight,
        }
        whole |= {f"encoder.layers.{number}.{name}.weight": tensor for name, tensor in tensors.items()}
    return {name: tensor.detach() for name, tensor in whole.items()}


def saved(tmp_path, kind="llama", tp=2, pp=2, imported=False, **args):
    model = tiny_model(kind, 1, num_hidden_layers=4)
    model.save_pretrained(tmp_path / "trained")
    tiny_model(kind, num_hidden_layers=4).save_pretrained(tmp_path / "origin")
    trees = {}
    for rank in range(tp):
        for stage in range(pp):
            state = saving._nested(saving._stage(saving.Model(), _whole(model), rank, tp, stage, pp), torch.bfloat16)
            inner = state["language_model"]
            if stage == pp - 1:
                inner["encoder"]["final_layernorm.weight"] = model.model.norm.weight.detach()
            if imported:
                inner["transformer"] = {n.replace("self_att", "att"): t for n, t in inner.pop("encoder").items()}
                inner["embedding"] = {"word_embeddings.weight": inner["embedding"]["word_embeddings"]["weight"]}
            degrees = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
            tree = {"args": argparse.Namespace(**ARGS | degrees | args), "checkpoint_version": 3.0, "model": state}
            trees[f"mp_rank_{rank:02}" + (f"_{stage:03}" if pp > 1 else "")] = tree
    saving.save_trees(trees, tmp_path / "run")
    return {"input_dir": tmp_path / "run", "output_dir": tmp_path / "out", "origin_hf_dir": tmp_path / "origin"}


@pytest.mark.parametrize(
    "layout",
    [{}, {"tp": 1, "pp": 4}, {"kind": "mistral", "sliding_window_size": 4096}, {"tp": 1, "pp": 1, "imported": True}],
)
def test_any_degrees_and_either_spelling_give_the_trained_model(tmp_path, layout):
    flags = saved(tmp_path, **layout)
    ok("convert", **flags)
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "trained"))
    assert "ckptjobs convert" in ok("inspect", flags["input_dir"]).out
    for job, origin in ("convert", flags["origin_hf_dir"]), ("permute-qkv", None):
        ok("init", flags["input_dir"], tmp_path / job, origin_hf_dir=origin)
        assert f"job: {job}" in (tmp_path / job).read_text()


@pytest.mark.parametrize(
    ("args", "mention"),
    [
        ({"rope_theta": 5e5}, "rotary_base"),
        ({"rope_scaling_factor": 2.0}, "interpolation"),
        ({"layernorm_epsilon": 1e-5}, "norm_epsilon"),
        ({"sliding_window_size": 64}, "window_size"),
        ({"glu_activation": "geglu"}, "activation"),
        ({"use_post_ln": True}, "use_post_ln"),
        ({"position_embedding_type": "absolute"}, "rotary"),
    ],
)
def test_a_setting_that_the_origin_lacks_is_refused(tmp_path, args, mention):
    assert_refused(cli("convert", **saved(tmp_path, **args)), mention)


def test_the_rows_of_the_tokenizers_own_tokens_are_cut_off_only_on_request(tmp_path):
    flags = saved(tmp_path, vocab_extra_ids=2)
    assert_refused(cli("convert", **flags), "--vocab-size 103", "--vocab-size 101")
    ok("convert", **flags, vocab_size=103)
    head = hf_weights(tmp_path / "out")["lm_head.weight"]
    assert len(head) == 103 and head[101:].eq(0.5).all()


def test_rows_that_permute_qkv_has_reverted_are_not_reordered_again(tmp_path):
    flags = saved(tmp_path)
    ok("permute-qkv", input_dir=flags["input_dir"], output_dir=tmp_path / "halves", revert=True)
    ok("convert", **flags | {"input_dir": tmp_path / "halves"})
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(tmp_path / "trained"))
