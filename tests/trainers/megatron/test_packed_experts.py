"""Experts whose rows are interleaved in Megatron, or whose values are MXFP4 in the origin."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, snapshot, tiny_model
from tests.trainers.megatron.test_writing import rank_files
from tests.trainers.megatron.writer import save_megatron

_INTERLEAVED = {"moe_mlp_glu_interleave_size": 4, "moe_grouped_gemm": True}


def interleave(state, rank):
    """Each rank has 4 gate rows, 4 up rows, the next 4 gate rows, and so on."""
    for name, tensor in state["model"].items():
        if "experts.linear_fc1" in name:
            gate, up = (half.split(4, -2) for half in tensor.chunk(2, -2))
            state["model"][name] = torch.cat([block for pair in zip(gate, up, strict=True) for block in pair], -2)


@pytest.mark.parametrize("layout", [{"format": "legacy", "tp": 2, "ep": 2}, {"format": "torch_dist"}], ids=str)
def test_interleaved_gate_and_up_rows_are_taken_apart(trained, run, layout):
    save_megatron(trained("square_moe").model, run, args=_INTERLEAVED, edit=interleave, **layout)
    trained("square_moe").assert_converts(run)


@pytest.mark.parametrize(("rows", "saving"), [("interleaved", {"edit": interleave}), ("halves", {})])
def test_where_the_version_does_not_tell_the_order_the_user_is_asked(trained, run, rows, saving):
    moe = trained("square_moe")
    save_megatron(moe.model, run, format="legacy", args=_INTERLEAVED, common={"checkpoint_version": 3.1}, **saving)
    assert_refused(moe.convert(run), "--glu-rows")
    moe.assert_converts(run, glu_rows=rows)


@pytest.mark.parametrize(("rows", "saving"), [("interleaved", {"edit": interleave}), ("halves", {})])
def test_resharding_keeps_the_order_that_the_runs_own_megatron_loads(trained, run, tmp_path, rows, saving):
    moe, saved = trained("square_moe"), {"format": "legacy", "args": _INTERLEAVED, **saving}
    save_megatron(moe.model, run, tp=2, common={"checkpoint_version": 3.1}, **saved)
    flags = {"input_dir": run, "output_dir": tmp_path / "one", "target_tp": 1}

    assert_refused(cli("megatron-reshard", **flags), "--glu-rows")
    ok("megatron-reshard", **flags, glu_rows=rows)

    got, want = (rank_files(one)["mp_rank_00"] for one in (tmp_path / "one", save_megatron(moe.model, run, **saved)))
    name = "decoder.layers.1.mlp.experts.linear_fc1.weight7"
    assert torch.equal(got["model"][name], want["model"][name])
    assert got["checkpoint_version"] == 3.1
    moe.assert_converts(tmp_path / "one", glu_rows=rows)


def test_bridge_states_the_size_but_has_saved_plain_halves(trained, run):
    save_megatron(trained("square_moe").model, run, args=None)
    (run / "iter_0000020" / "run_config.yaml").write_text(json.dumps({"model": _INTERLEAVED}))
    trained("square_moe").assert_converts(run)


@pytest.fixture
def gpt_oss(tmp_path):
    """The same model in `mxfp4` and, as transformers decodes that, in `plain`."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 3, "num_experts_per_tok": 2}
    model = tiny_model("gpt_oss", num_hidden_layers=2, **sizes)
    model.save_pretrained(tmp_path / "plain")
    model.config.save_pretrained(tmp_path / "mxfp4")
    config = json.loads((tmp_path / "plain" / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "mxfp4" / "config.json").write_text(json.dumps(config))

    plain = {name: tensor.clone() for name, tensor in hf_weights(tmp_path / "plain").items()}
    packed = dict(plain)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(110, 135, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    save_file(plain, tmp_path / "plain" / "model.safetensors", {"format": "pt"})
    save_file(packed, tmp_path / "mxfp4" / "model.safetensors", {"format": "pt"})
    return plain


@pytest.mark.parametrize("layout", [{"format": "legacy", "target_tp": 2}, {"target_ep": 3}], ids=str)
def test_mxfp4_becomes_the_checkpoint_of_the_model_that_transformers_decodes(gpt_oss, tmp_path, layout):
    for name in ("plain", "mxfp4"):
        ok("hf-to-megatron", input_dir=tmp_path / name, output_dir=tmp_path / f"{name} run", **layout)
    assert snapshot(tmp_path / "mxfp4 run", ["ckptjobs.json"]) == snapshot(tmp_path / "plain run", ["ckptjobs.json"])


def test_over_an_mxfp4_origin_the_export_is_unquantised(gpt_oss, tmp_path):
    ok("hf-to-megatron", input_dir=tmp_path / "plain", output_dir=tmp_path / "run")
    ok("megatron-to-hf", load=tmp_path / "run", hf_checkpoint=tmp_path / "mxfp4", output_dir=tmp_path / "out")

    assert_same_tensors(hf_weights(tmp_path / "out"), gpt_oss)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


def test_blocks_without_their_scales_are_refused(gpt_oss, tmp_path):
    kept = {name: t.clone() for name, t in hf_weights(tmp_path / "mxfp4").items() if "down_proj_scales" not in name}
    save_file(kept, tmp_path / "mxfp4" / "model.safetensors")
    assert_refused(cli("hf-to-megatron", input_dir=tmp_path / "mxfp4", output_dir=tmp_path / "run"), "down_proj_scales")
