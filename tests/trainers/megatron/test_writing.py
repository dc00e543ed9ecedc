"""hf-to-megatron and megatron-reshard, against layouts made with plain torch. test_real_megatron.py loads them."""

import argparse
import json
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.helpers import assert_refused, assert_same_bits, assert_same_tensors, cli, ok, snapshot
from tests.trainers.megatron.trainer import printed_flags
from tests.trainers.megatron.writer import EMBEDDING, OUTPUT, TRACKER, on_disk, save_megatron


def rank_files(run):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return {path.parent.name: torch.load(path) for path in sorted(run.glob("*/*/model_optim_rng.pt"))}


def dist_tensors(run):
    [folder] = (path for path in run.iterdir() if path.is_dir())
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items() if hasattr(e, "size")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def weights(model):
    """The test writer pads with sevens, and the product with zeros."""
    kept = {name: tensor for name, tensor in model.items() if tensor is not None}
    return {name: t.where(t != 7, 0) if name in (EMBEDDING, OUTPUT) else t for name, t in kept.items()}


def assert_same_ranks(got, want):
    got, want = rank_files(got), rank_files(want)
    assert got.keys() == want.keys()
    for rank in want:
        assert_same_tensors(weights(got[rank]["model"]), weights(want[rank]["model"]))


@pytest.fixture
def hf(trained, tmp_path):
    def save(name="llama", config=(), edit=None):
        folder = tmp_path / "hf"
        trained(name).model.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | dict(config)))
        if edit:
            edit(tensors := on_disk(trained(name).model))
            save_file(tensors, folder / "model.safetensors")
        return folder

    return save


@pytest.mark.parametrize(
    ("model", "tp", "pp", "ep", "stages"),
    [("llama", 4, 2, 1, [2, 1]), ("tied", 2, 3, 1, None), ("deep", 1, 5, 1, [2, 2, 2, 2, 4]), ("moe", 2, 2, 3, None)],
)
def test_legacy_files_hold_what_transformer_engine_would_save(trained, hf, tmp_path, model, tp, pp, ep, stages):
    degrees = {"target_tp": tp, "target_pp": pp, "target_ep": ep}
    want = save_megatron(trained(model).model, tmp_path / "want", format="legacy", tp=tp, pp=pp, ep=ep, stages=stages)
    source = save_megatron(trained(model).model, tmp_path / "source")

    result = ok("hf-to-megatron", input_dir=hf(model), output_dir=tmp_path / "a", format="legacy", **degrees)
    ok("megatron-reshard", input_dir=source, output_dir=tmp_path / "b", format="legacy", **degrees)

    assert_same_ranks(tmp_path / "a", want)
    assert_same_ranks(tmp_path / "b", want)
    assert printed_flags(result.out).get("decoder_last_pipeline_num_layers") == (stages and stages[-1])
    assert [(tmp_path / name / TRACKER).read_text() for name in "ab"] == ["release", "20"]


@pytest.mark.parametrize("model", ["deep", "moe"])
def test_torch_dist_holds_what_transformer_engine_would_save(trained, hf, tmp_path, model):
    want = weights(dist_tensors(save_megatron(trained(model).model, tmp_path / "want", tp=2)))
    if model == "moe":  # where Megatron's local layers look for it
        want["decoder.layers.mlp.linear_fc1.layer_norm_weight"] = want["decoder.layers.pre_mlp_layernorm.weight"]
    source = save_megatron(trained(model).model, tmp_path / "source", format="legacy", pp=2)

    ok("hf-to-megatron", input_dir=hf(model), output_dir=tmp_path / "a", target_tp=2)
    ok("megatron-reshard", input_dir=source, output_dir=tmp_path / "b", format="torch_dist", target_tp=2)

    assert_same_tensors(dist_tensors(tmp_path / "a"), want)
    assert_same_tensors(weights(dist_tensors(tmp_path / "b")), want)


def test_experts_that_the_source_kept_whole_stay_whole(trained, run, tmp_path):
    save_megatron(trained("moe").model, run, format="legacy", tp=2, ep=2, etp=1)
    want = save_megatron(trained("moe").model, tmp_path / "want", format="legacy", tp=4, ep=4, etp=1)
    ok("megatron-reshard", input_dir=run, output_dir=tmp_path / "four", target_tp=4, target_ep=4)
    assert_same_ranks(tmp_path / "four", want)

    ok("megatron-reshard", input_dir=run, output_dir=tmp_path / "three", target_ep=3)
    assert len(rank_files(tmp_path / "three")) == 6  # each pair of ranks that a world of 6 has
    trained("moe").assert_converts(tmp_path / "three")


def test_a_list_of_moe_layers_gives_each_layer_its_own_keys(trained, run, tmp_path):
    save_megatron(trained("moe").model, run, format="legacy", args={"moe_layer_freq": [1, 1]})
    ok("megatron-reshard", input_dir=run, output_dir=tmp_path / "out", format="torch_dist")
    assert dist_tensors(tmp_path / "out")["decoder.layers.1.mlp.experts.experts.linear_fc1.weight"].shape == (
        12,
        28,
        24,
    )


def test_resharding_keeps_the_format_degrees_args_and_every_row_unless_told(trained, run, tmp_path):
    args = {"lr": 0.25, "virtual_pipeline_model_parallel_size": 2, "vocab_size": 90}
    save_megatron(trained("deep").model, run, format="legacy", tp=2, pp=2, stages=[3] * 4, args=args)

    result = ok("megatron-reshard", input_dir=run, output_dir=tmp_path / "out", target_tp=1)

    ranks = rank_files(tmp_path / "out")
    assert list(ranks) == ["mp_rank_00_000", "mp_rank_00_001"]
    first = ranks["mp_rank_00_000"]
    assert (first["iteration"], first["args"].lr, first["args"].virtual_pipeline_model_parallel_size) == (
        20,
        0.25,
        None,
    )
    assert len(first["model"][EMBEDDING]) == first["args"].padded_vocab_size == 256
    assert printed_flags(result.out)["padded_vocab_size"] == 256


def _adam(state, _):
    state["optimizer"] = {"state": {0: {"exp_avg": torch.ones(50)}}}


def _sharded_adam(state, _):
    state["model"]["optimizer.distributed.dp_group_idx_0.exp_avg"] = torch.ones(50)


@pytest.mark.parametrize(("format", "edit"), [("legacy", _adam), ("torch_dist", _sharded_adam), ("legacy", None)])
def test_optimizer_state_that_cannot_be_moved_is_dropped_only_when_asked(trained, run, tmp_path, format, edit):
    save_megatron(trained().model, run, format=format, edit=edit or (lambda *_: None))
    if not edit:
        (run / "iter_0000020" / "mp_rank_00" / "distrib_optim.pt").write_bytes(bytes(200))
    flags = {"input_dir": run, "output_dir": tmp_path / "resharded", "target_tp": 2}

    assert_refused(cli("megatron-reshard", **flags), "--drop-optimizer")
    ok("megatron-reshard", drop_optimizer=True, **flags)
    ok("megatron-reshard", input_dir=tmp_path / "resharded", output_dir=tmp_path / "again")
    trained().assert_converts(tmp_path / "again")


@pytest.mark.parametrize(
    ("model", "flags", "mention"),
    [
        ("llama", {"target_tp": 3}, "4 attention heads"),
        ("llama", {"target_pp": 4}, "3 layers"),
        ("llama", {"target_ep": 2}, "no experts"),
        ("moe", {"target_ep": 5}, "12 experts"),
        ("moe", {"target_tp": 4}, "linear_fc1"),
        ("moe", {"target_tp": 10**12}, "--target-tp"),
    ],
    ids=str,
)
def test_degrees_that_megatron_could_not_run_are_refused(trained, hf, run, tmp_path, model, flags, mention):
    save_megatron(trained(model).model, run)
    for job, source in (("hf-to-megatron", hf(model)), ("megatron-reshard", run)):
        assert_refused(cli(job, input_dir=source, output_dir=tmp_path / "out", **flags), mention)


def test_resharding_refuses_a_tensor_whose_cut_is_unknown(trained, run, tmp_path):
    save_megatron(trained().model, run, edit=lambda state, _: state["model"].update({"mixer.weight": torch.ones(4, 4)}))
    assert_refused(cli("megatron-reshard", input_dir=run, output_dir=tmp_path / "out"), "mixer.weight")


def test_resharding_without_args_notices_a_lost_last_stage(trained, run, tmp_path):
    save_megatron(trained().model, run, format="legacy", pp=3, args=None)
    (run / "iter_0000020" / "mp_rank_00_002").rename(tmp_path / "lost")
    assert_refused(cli("megatron-reshard", input_dir=run, output_dir=tmp_path / "out"), "final_layernorm")


KEY = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("config", "edit", "mention"),
    [
        ({}, lambda t: t.pop(KEY), KEY),
        ({}, lambda t: t.pop("model.layers.1.input_layernorm.weight"), "layers.1.input_layernorm"),
        ({}, lambda t: t.update({KEY: t[KEY].float()}), "one dtype"),
        ({}, lambda t: t.update({KEY: torch.ones(())}), KEY),
        ({}, lambda t: t.update({"score.weight": torch.ones(1, 24)}), "--drop 'score.*'"),
        ({}, lambda t: t.update({"model.layers.1.self_attn.o_proj.bias": torch.ones(24)}), "o_proj.bias"),
        ({"tie_word_embeddings": True}, None, "lm_head.weight"),
        ({"num_hidden_layers": 2}, None, "--drop 'model.layers.2.*'"),
        ({"num_key_value_heads": 4}, None, "k_proj"),
        ({"vocab_size": 100}, None, "embed_tokens"),
        ({"hidden_act": "gelu"}, None, "hidden_act"),
        ({"quantization_config": {"quant_method": "gptq"}}, None, "gptq"),
    ],
)
def test_a_model_that_its_config_does_not_describe_is_refused(hf, tmp_path, config, edit, mention):
    assert_refused(cli("hf-to-megatron", input_dir=hf("llama", config, edit), output_dir=tmp_path / "out"), mention)


def test_old_rotary_buffers_and_a_second_copy_of_tied_embeddings_are_left_out(hf, tmp_path):
    def older(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(5)

    ok("hf-to-megatron", input_dir=hf("tied"), output_dir=tmp_path / "plain")
    ok("hf-to-megatron", input_dir=hf("tied", edit=older), output_dir=tmp_path / "older")
    assert snapshot(tmp_path / "older", ["ckptjobs.json"]) == snapshot(tmp_path / "plain", ["ckptjobs.json"])


def test_block_fp8_is_dequantised(hf, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    generator = torch.Generator().manual_seed(0)
    small = (torch.randn(24, 44, generator=generator) * 50).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 3, generator=generator)
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
    source = hf("llama", settings, lambda tensors: tensors.update({name: small, name + "_scale_inv": scales}))

    ok("hf-to-megatron", input_dir=source, output_dir=tmp_path / "out")

    want = small.float() * scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[:24, :44]
    assert_same_bits(dist_tensors(tmp_path / "out")["decoder.layers.mlp.linear_fc2.weight"][0], want.bfloat16())


def test_force_replaces_one_checkpoint_but_never_a_run(trained, hf, run):
    save_megatron(trained().model, run, 10)
    save_megatron(trained().model, run, 20, format="legacy")
    assert_refused(cli("hf-to-megatron", input_dir=hf(), output_dir=run, force=True), "several iterations")

    single = save_megatron(trained().model, run.parent / "single", format="legacy", tp=2)
    ok("hf-to-megatron", input_dir=hf(), output_dir=single, force=True)
    assert sorted(path.name for path in single.iterdir()) == ["ckptjobs.json", TRACKER, "release"]
