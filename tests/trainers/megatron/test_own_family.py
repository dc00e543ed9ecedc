"""A family that we do not ship, from the file that the manual shows."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

from ckptjobs.models.families import from_file, model_types, shipped
from tests.batch.project import Project
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, snapshot, tiny_model
from tests.trainers.megatron.origins import logits
from tests.trainers.megatron.test_writing import rank_files
from tests.trainers.megatron.writer import save_megatron

GUIDE = Path(__file__).parents[3] / "docs" / "adding-a-family.md"
PHI3 = textwrap.dedent(re.search(r"```yaml\n( +version: 2.*?) +```", GUIDE.read_text(), re.DOTALL)[1])
_SETTINGS = {"dtype": torch.float32, "rms_norm_eps": 1e-3, "sliding_window": None}
_ARGS = {"ffn_hidden_size": 44, "normalization": "RMSNorm", "norm_epsilon": 1e-3, "add_bias_linear": False}
_ARGS |= {"position_embedding_type": "rope"}


@pytest.fixture
def phi3(tmp_path, run):
    """Megatron's model is the same for Mistral and Phi-3, so the run is a Mistral's."""
    mistral = tiny_model("mistral", **_SETTINGS)
    mistral.save_pretrained(tmp_path / "mistral")
    save_megatron(mistral, run, format="legacy", tp=2, args=_ARGS)
    tiny_model("phi3", seed=1, **_SETTINGS).save_pretrained(tmp_path / "origin")
    (tmp_path / "phi3.yaml").write_text(PHI3)
    return {"input_dir": run, "origin_hf_dir": tmp_path / "origin", "family": tmp_path / "phi3.yaml"}


@pytest.mark.parametrize("job", ["megatron-to-hf", "convert"])
@pytest.mark.parametrize("changes", [{}, {"origin_hf_dir": None}], ids=["with an origin", "without"])
def test_the_manuals_short_file_converts_a_family_that_we_do_not_ship(phi3, tmp_path, job, changes):
    assert "phi3" not in model_types()
    assert len(PHI3.splitlines()) < 30

    ok(job, output_dir=tmp_path / "out", **phi3 | changes)

    assert "model.layers.0.self_attn.qkv_proj.weight" in hf_weights(tmp_path / "out")
    torch.testing.assert_close(logits(tmp_path / "out"), logits(tmp_path / "mistral"), atol=1e-5, rtol=0)


def test_the_same_file_writes_the_ranks_that_the_trainer_had(phi3, run, tmp_path):
    ok("megatron-to-hf", output_dir=tmp_path / "hf", **phi3)
    flags = {"family": phi3["family"], "format": "legacy", "target_tp": 2}
    ok("hf-to-megatron", input_dir=tmp_path / "hf", output_dir=tmp_path / "back", **flags)

    def layers(folder, rank):
        model = rank_files(folder)[rank]["model"]
        return {name: tensor for name, tensor in model.items() if "layers." in name and tensor is not None}

    for rank in ("mp_rank_00", "mp_rank_01"):
        assert_same_tensors(layers(tmp_path / "back", rank), layers(run, rank))


def test_an_unknown_family_and_left_over_tensors_say_how_to_start_one(phi3, trained, tmp_path):
    how = ("ckptjobs families NAME", "--family")
    assert_refused(cli("megatron-to-hf", output_dir=tmp_path / "out", **phi3 | {"family": None}), "phi3", *how)

    more = {"adapter.weight": torch.ones(4)}
    other = save_megatron(trained().model, tmp_path / "other", edit=lambda state, _: state["model"].update(more))
    assert_refused(trained().convert(other), "adapter.weight", *how)


@pytest.mark.parametrize(
    ("old", "new", "mention"),
    [
        ("extends: mistral", "extends: mistrel", "mistrel"),
        ("modules:", "moduls:", "`modules`"),
        ("{hf: qkv_proj.weight}", "{hf: qkv_proj.weight, cut: diagonal}", "rows"),
        ("{hf: qkv_proj.weight}", '{hf: "{q,kv}_proj.weight"}', "3 parts"),
        ("{hf: qkv_proj.weight}", "hf: qkv_proj.weight", "not valid YAML"),
        ("linear_fc1.weight:", "linear_fc3.weight:", "no shape"),
        ("sliding_window: removed", "sliding_windows: removed", "to remove"),
        ("1e-5", "open('x')", "the only functions"),
        ("version: 2", "version: 3", "Upgrade ckptjobs"),
        ("rms_norm_eps: 1e-5", "rms_norm_esp: 1e-5", "Write rms_norm_eps"),
        ("modules:", "values: {windows: null}\nmodules:", "Write window"),
        ("modules:", "settings: {rotary_bases: 5}\nmodules:", "Write rotary_base"),
        ("modules:", "settings: {rotary_base: rope_parameters.rope_thta}\nmodules:", "rope_parameters.rope_theta?"),
        ("modules:", "values: {window: reach or null}\nmodules:", "`reach: null` under `defaults`"),
        ("1e-5", "!!python/name:os.getcwd ''", "no tags"),
    ],
)
def test_a_mistake_is_refused_with_its_line(phi3, tmp_path, old, new, mention):
    phi3["family"].write_text(PHI3.replace(old, new))
    line = PHI3[: PHI3.index(old)].count("\n") + 1
    assert_refused(cli("megatron-to-hf", output_dir=tmp_path / "out", **phi3), f"phi3.yaml, line {line}:", mention)


@pytest.mark.parametrize("origin", [True, False])
def test_a_misspelt_key_is_refused_in_a_file_without_a_version_too(phi3, tmp_path, origin):
    flags = phi3 | {"output_dir": tmp_path / "out"} | ({} if origin else {"origin_hf_dir": None})
    phi3["family"].write_text(PHI3.replace("version: 2", "values: {window: sliding_windw or null}"))
    assert_refused(cli("megatron-to-hf", **flags), "phi3.yaml, line 1", "Did you mean sliding_window?")


@pytest.mark.parametrize(("version", "default"), [("", ""), ("version: 2", "  reach: null\n")])
def test_a_key_that_may_be_absent_needs_a_default_from_version_2_on(phi3, tmp_path, version, default):
    text = PHI3.replace("version: 2", version).replace("defaults:\n", f"defaults:\n{default}")
    phi3["family"].write_text(text + "values: {window: reach or null}\n")
    ok("megatron-to-hf", output_dir=tmp_path / "out", **phi3)
    torch.testing.assert_close(logits(tmp_path / "out"), logits(tmp_path / "mistral"), atol=1e-5, rtol=0)


def test_a_file_that_a_release_printed_before_there_were_versions_still_converts(trained, run):
    file = Path(__file__).parent / "llama_version_1.yaml"
    assert "version" not in file.read_text()
    trained().assert_converts(save_megatron(trained().model, run, tp=2, format="legacy"), family=file)


def test_a_file_saved_on_windows_gives_the_same_output(phi3, tmp_path):
    ok("megatron-to-hf", output_dir=tmp_path / "plain", **phi3)
    phi3["family"].write_text(PHI3, encoding="utf-8-sig", newline="\r\n")
    ok("megatron-to-hf", output_dir=tmp_path / "out", **phi3)
    assert snapshot(tmp_path / "out", ["ckptjobs.json"]) == snapshot(tmp_path / "plain", ["ckptjobs.json"])


def test_each_listed_family_prints_as_a_file_that_the_flag_takes(trained, run, tmp_path):
    save_megatron(trained().model, run)
    listed = ok("families").out.splitlines()
    assert {"llama", "gemma3_text", "nemotron_h"} <= set(listed)

    for kind in listed:
        (tmp_path / f"{kind}.yaml").write_text(ok("families", kind).out)
        printed = from_file(tmp_path / f"{kind}.yaml").data
        assert printed | {"extends": ""} == shipped(kind).data | {"extends": "", "version": "2"}
    trained().assert_converts(run, family=tmp_path / "llama.yaml")


def test_a_change_to_the_file_makes_a_manifests_item_stale(phi3, run, tmp_path):
    project = Project(tmp_path)
    project.write(job="megatron-to-hf", input=str(run), options={"origin_hf_dir": "origin", "family": "phi3.yaml"})
    project.ok("run")
    assert "stale" not in project.ok("status").out

    phi3["family"].write_text(PHI3.replace("1e-5", "1e-6"))
    assert "stale" in project("status").out
