"""Tensors whose order no logits of transformers can prove, against layouts spelt out here.

transformers builds no multi-token-prediction layer, and an indexer chooses every token of a short sequence.
"""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import assert_refused, assert_same_bits, assert_same_tensors, cli, hf_weights, ok
from tests.trainers.megatron.models import MODELS, MTP_NAMES
from tests.trainers.megatron.test_writing import rank_files
from tests.trainers.megatron.writer import megatron_layer, under


def converted(name, tmp_path, **flags):
    MODELS[name].save(tmp_path / "hf")
    ok("hf-to-megatron", input_dir=tmp_path / "hf", output_dir=tmp_path / "run", format="legacy", **flags)
    model = rank_files(tmp_path / "run")["mp_rank_00"]["model"]
    kept = {name.removeprefix("language_model."): tensor for name, tensor in model.items() if tensor is not None}
    return hf_weights(tmp_path / "hf"), kept


def back(tmp_path, **flags):
    return cli(
        "megatron-to-hf", load=tmp_path / "run", hf_checkpoint=tmp_path / "hf", output_dir=tmp_path / "out", **flags
    )


def edit_rank_file(tmp_path, edit):
    state = rank_files(tmp_path / "run")["mp_rank_00"]
    torch.save(state | {"model": edit(state["model"])}, next(tmp_path.glob("run/*/*/model_optim_rng.pt")))


@pytest.mark.parametrize(
    ("name", "swapped"),
    [("deepseek_v3", False), ("glm4_moe", False), ("qwen3_5", False), ("mimo", True), ("qwen3_next", True)],
)
def test_an_mtp_layer_has_its_own_norms_and_projection_in_their_places(tmp_path, name, swapped):
    hf, megatron = converted(name, tmp_path)
    inner, outer, own = MTP_NAMES[MODELS[name].mtp]

    for ours, theirs in zip(("enorm", "hnorm", "final_layernorm", "eh_proj"), own, strict=True):
        want = hf[f"{outer}{theirs}.weight"]
        want = torch.cat([want[:, 24:], want[:, :24]], 1) if swapped and ours == "eh_proj" else want
        assert_same_bits(megatron[f"mtp.layers.0.{ours}.weight"], want, ours)
    layer = under("mtp.layers.0.transformer_layer.", megatron)
    assert_same_bits(layer["self_attention.linear_proj.weight"], hf[f"{inner}self_attn.o_proj.weight"])
    if name == "mimo":
        assert_same_tensors(layer, megatron_layer(under(inner, hf), groups=2))


def test_the_newer_name_of_the_mtp_module_is_read_and_kept(tmp_path):
    hf, _ = converted("deepseek_v3", tmp_path)
    edit_rank_file(
        tmp_path, lambda model: {k.replace("transformer_layer", "mtp_model_layer"): t for k, t in model.items()}
    )

    assert back(tmp_path).status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), hf)
    ok("megatron-reshard", input_dir=tmp_path / "run", output_dir=tmp_path / "two", target_tp=2)
    assert "mtp.layers.0.mtp_model_layer.mlp.router.weight" in rank_files(tmp_path / "two")["mp_rank_01"]["model"]


def test_an_mtp_layer_is_written_though_the_origin_has_none(tmp_path):
    hf, _ = converted("glm4_moe", tmp_path)
    main = {name: tensor.clone() for name, tensor in hf.items() if "layers.3." not in name}
    hf = {name: t.clone() for name, t in hf.items() if not name.endswith(("3.embed_tokens.weight", ".head.weight"))}
    save_file(main, tmp_path / "hf" / "model.safetensors")

    assert back(tmp_path).status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), hf)


def test_an_mtp_layer_that_only_the_origin_has_is_filled_or_dropped_but_never_unasked(tmp_path):
    hf, _ = converted("deepseek_v3", tmp_path, drop="model.layers.3.*")

    assert_refused(back(tmp_path), "model.layers.3.*")
    assert back(tmp_path, fill_from_origin="model.layers.3.*").status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), hf)
    assert back(tmp_path, drop="model.layers.3.*", force=True).status == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text())["num_nextn_predict_layers"] == 0


def test_half_an_mtp_layer_is_refused(tmp_path):
    hf, _ = converted("glm4_moe", tmp_path)
    save_file({k: t.clone() for k, t in hf.items() if "layers.3." not in k}, tmp_path / "hf" / "model.safetensors")
    edit_rank_file(tmp_path, lambda model: {name: t for name, t in model.items() if "enorm" not in name})
    assert_refused(back(tmp_path), "mtp.layers.0.enorm.weight")


def test_mtp_in_a_family_without_it_is_never_dropped_in_silence(tmp_path):
    converted("qwen3", tmp_path)
    edit_rank_file(tmp_path, lambda model: model | {"mtp.layers.0.enorm.weight": torch.ones(24)})

    assert_refused(back(tmp_path), "--drop 'mtp.*'")
    assert back(tmp_path, drop="mtp.*").status == 0


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_an_indexer_has_its_rotary_rows_last_in_megatron(tmp_path, name):
    hf, megatron = converted(name, tmp_path)
    theirs, ours = under("model.layers.1.self_attn.indexer.", hf), under("decoder.layers.1.self_attention.", megatron)

    for key in ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias"):
        assert_same_bits(ours[key], torch.cat([torch.cat([head[8:], head[:8]]) for head in theirs[key].split(26)]), key)
    assert_same_bits(ours["weights_proj.weight"], theirs["weights_proj.weight"])


def test_latent_down_projections_are_whole_on_each_rank_of_transformer_engine(tmp_path):
    MODELS["glm4_moe_lite"].save(tmp_path / "hf")
    hf = hf_weights(tmp_path / "hf")
    ok("hf-to-megatron", input_dir=tmp_path / "hf", output_dir=tmp_path / "run", format="legacy", target_tp=2)

    for rank in rank_files(tmp_path / "run").values():
        ours, theirs = under("decoder.layers.1.self_attention.", rank["model"]), under("model.layers.1.self_attn.", hf)
        assert_same_bits(ours["linear_kv_down_proj.weight"], theirs["kv_a_proj_with_mqa.weight"])
        assert_same_bits(ours["linear_q_up_proj.layer_norm_weight"], theirs["q_a_layernorm.weight"])
    assert back(tmp_path).status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), hf)


def test_experts_stay_stacked_where_the_origin_has_them_so(tmp_path):
    converted("qwen3_5_moe_text", tmp_path)
    in_memory = {name: tensor.clone() for name, tensor in MODELS["qwen3_5_moe_text"].build().state_dict().items()}
    assert "model.layers.0.mlp.experts.gate_up_proj" in in_memory
    save_file(in_memory, tmp_path / "hf" / "model.safetensors")

    assert back(tmp_path).status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), in_memory)


def test_a_frozen_vision_tower_comes_from_the_origin_when_asked(tmp_path):
    hf, megatron = converted("qwen3_vl", tmp_path, drop="model.visual.*")

    assert not under("vision_model.", megatron)
    assert_refused(back(tmp_path), "--fill-from-origin 'model.visual.*'")
    assert back(tmp_path, fill_from_origin="model.visual.*").status == 0
    assert_same_tensors(hf_weights(tmp_path / "out"), hf)
