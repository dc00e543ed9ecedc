"""`convert`'s own ways, one spelling for all jobs, and every command agreeing on what a folder is."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import save_file

import ckptjobs
from ckptjobs import jobs
from ckptjobs.batch import manifest
from ckptjobs.cli import COMMANDS, main
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, save_dcp
from tests.pipeline.test_match_origin import config_of, edit_config
from tests.trainers.fsdp.trainers import saved_pair
from tests.trainers.megatron.writer import save_megatron
from tests.trainers.megatron_llm.saving import save_megatron_llm
from tests.trainers.sat.saving import save_sat

JOB_OF = {"fsdp": "convert", "megatron": "convert", "trained": "convert", "sat": "sat-reshard", "llm": "permute-qkv"}
READS = {"fsdp-to-hf": "fsdp", "megatron-to-hf": "megatron", "megatron-reshard": "megatron", "hf-to-dcp": "trained"}
READS |= {"hf-to-megatron": "trained", "sat-reshard": "sat", "permute-qkv": "llm"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    model, _ = saved_pair(root)
    save_dcp(model.state_dict(), root / "fsdp" / "step-20")
    save_megatron(model, root / "megatron")
    save_sat(root / "sat", tp=2)
    save_megatron_llm(root / "llm")
    return root


def test_the_short_form_says_in_one_line_what_it_found_and_what_it_will_write(root, tmp_path):
    result = ok("convert", root / "fsdp", "--origin-hf-dir", root / "origin", tmp_path / "out")
    line = result.err.splitlines()[0]
    assert all(words in line for words in ("FSDP", "iteration 20", "Hugging Face", str(tmp_path / "out")))
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(root / "trained"))


def test_a_config_beside_the_weights_is_the_default_origin(root, tmp_path):
    assert_refused(cli("convert", root / "fsdp", tmp_path / "out"), "--origin-hf-dir")
    save_dcp(hf_weights(root / "trained"), tmp_path / "checkpoint-5" / "pytorch_model_fsdp_0")
    (tmp_path / "checkpoint-5" / "config.json").write_text(json.dumps(config_of(root / "origin")))
    (tmp_path / "checkpoint-5" / "trainer_state.json").write_text("{}")

    ok("convert", tmp_path / "checkpoint-5", tmp_path / "out")

    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(root / "trained"))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "ckptjobs.json",
        "config.json",
        "model.safetensors",
    ]


def test_hugging_face_to_itself_reshards_casts_and_leaves_pickles_behind(root, tmp_path):
    want = hf_weights(root / "trained")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "config.json").write_text(json.dumps(config_of(root / "trained")))
    torch.save(want, tmp_path / "in" / "pytorch_model.bin")

    ok("convert", tmp_path / "in", tmp_path / "out", dtype="float32", max_shard_size="20kB")

    assert_same_tensors(hf_weights(tmp_path / "out"), {name: tensor.float() for name, tensor in want.items()})
    assert (tmp_path / "out" / "model.safetensors.index.json").exists() and not list((tmp_path / "out").glob("*.bin"))
    ok("verify", tmp_path / "out", values=True)


def test_a_cast_reaches_dcp_chunks_that_begin_at_any_byte(root, tmp_path):
    ok("convert", root / "trained", tmp_path / "half", dtype="bfloat16")

    ok("convert", tmp_path / "half", tmp_path / "out", to="dcp", dtype="float32")

    want = {name: tensor.bfloat16().float() for name, tensor in hf_weights(root / "trained").items()}
    got = {name: torch.zeros_like(tensor) for name, tensor in want.items()}
    dcp.load(got, checkpoint_id=tmp_path / "out")
    assert_same_tensors(got, want)


@pytest.mark.parametrize("target", ["hf", "dcp", "megatron"])
@pytest.mark.parametrize(
    ("lost", "changes", "mention"),
    [
        ("q_norm", {}, "q_norm"),
        ("", {"intermediate_size": 52}, "_proj"),
        ("", {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}, "layers.2"),
    ],
)
def test_a_model_that_disagrees_with_its_own_config_goes_to_no_target(tmp_path, target, lost, changes, mention):
    _, weights = saved_pair(tmp_path, "qwen3")
    kept = {name: tensor.clone() for name, tensor in weights.items() if not (lost and lost in name)}
    save_file(kept, tmp_path / "trained" / "model.safetensors")
    edit_config(tmp_path / "trained", **changes)
    assert_refused(cli("convert", tmp_path / "trained", tmp_path / "out", to=target), mention)


def test_megatron_to_megatron_needs_no_origin_and_keeps_the_iteration(root, tmp_path):
    ok("convert", root / "megatron", tmp_path / "out", to="megatron", format="legacy", target_tp=2)
    assert (tmp_path / "out" / "iter_0000020" / "mp_rank_01").is_dir()
    ok("diff", tmp_path / "out", root / "trained")
    assert_refused(cli("convert", root / "megatron", tmp_path / "cast", to="megatron", dtype="float16"), "--dtype")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("fsdp", ["--num-layers", "3"]),
        ("fsdp", ["--target-tp", "2"]),
        ("fsdp", ["--transformer-impl", "local"]),
        ("fsdp", ["--target-prefix", "model."]),
        ("fsdp", ["--max-shard-size", "1GB", "--to", "dcp"]),
        ("megatron", ["--lora", "merge"]),
        ("megatron", ["--prefix", "model."]),
    ],
)
def test_an_option_that_does_not_apply_is_refused_by_name(root, tmp_path, source, words):
    assert_refused(cli("convert", root / source, tmp_path / "out", *words, origin_hf_dir=root / "origin"), words[0])


def test_megatrons_own_flags_may_stay_on_the_command_line_and_are_checked(root, tmp_path):
    line = [
        root / "megatron",
        tmp_path / "out",
        "--transformer-impl",
        "local",
        "--fp8-format",
        "hybrid",
        "--num-layers",
    ]
    assert_refused(cli("convert", *line, 4, origin_hf_dir=root / "origin"), "num_layers")
    ok("convert", *line, 3, origin_hf_dir=root / "origin")
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(root / "trained"))


@pytest.mark.parametrize("source", JOB_OF)
def test_init_inspect_and_every_other_job_name_the_same_job(root, tmp_path, source):
    ok("init", root / source, tmp_path / "m.yaml", origin_hf_dir=root / "origin")
    (run,) = yaml.safe_load((tmp_path / "m.yaml").read_text())["runs"].values()
    assert run["job"] == JOB_OF[source]
    assert json.loads(ok("inspect", root / source, json=True).out)["command"].split()[1] == JOB_OF[source]
    paths = {"input_dir": root / source, "origin_hf_dir": root / "origin", "output_dir": tmp_path / "no"}
    others = [job for job in READS if READS[job] != source and (job, source) != ("fsdp-to-hf", "trained")]
    for job in others + ([] if JOB_OF[source] == "convert" else ["convert"]):
        assert_refused(cli(job, **paths), f"`ckptjobs {JOB_OF[source]}`")

    ok("run", tmp_path / "m.yaml")
    (item,) = json.loads(ok("status", tmp_path / "m.yaml", json=True).out)
    if source != "llm":
        ok("diff", item["output"], root / ("sat" if source == "sat" else "trained"))


@pytest.mark.parametrize("job", READS)
def test_every_job_takes_the_same_four_names(root, tmp_path, job):
    iteration = json.loads(ok("inspect", root / READS[job], json=True).out)["iteration"]
    paths = {"input_dir": root / READS[job], "origin_hf_dir": root / "origin", "iteration": iteration}
    more = {"target_tp": 1} if job == "sat-reshard" else {}
    ok(job, **paths, output_dir=tmp_path / "flags", **more)
    assert ckptjobs.convert(job, **paths, output_dir=tmp_path / "python", **more)["source"]["iteration"] == iteration


@pytest.mark.parametrize("job", jobs.JOBS)
def test_no_job_lacks_one_of_them(job):
    assert {"input_dir", "output_dir", "origin_hf_dir", "iteration", "force"} <= jobs.options_of(job).spellings().keys()


@pytest.mark.parametrize("job", ["megatron-to-hf", "convert"])
def test_either_spelling_gives_the_same_digest(tmp_path, job):
    def digest(key):
        run = {"job": job, "input": "in", "output": "out", "options": {key: "base"}}
        (tmp_path / "m.yaml").write_text(json.dumps({"version": 1, "runs": {"a": run}}))
        return manifest.load(tmp_path / "m.yaml").runs["a"].variants

    assert digest("origin_hf_dir") == digest("hf_checkpoint") == digest("origin-hf-dir")


def test_a_manifest_takes_convert_to_a_list_of_degrees(root, tmp_path):
    defaults = {"job": "convert", "input": str(root / "fsdp"), "target_tp": [1, 2]}
    runs = {
        "megatron": {"output": "tp{target_tp}", "options": {"origin_hf_dir": str(root / "origin"), "to": "megatron"}},
        "hf": {"output": "hf", "options": {"origin_hf_dir": str(root / "origin")}},
    }
    (tmp_path / "m.yaml").write_text(json.dumps({"version": 1, "defaults": defaults, "runs": runs}))

    ok("run", tmp_path / "m.yaml")

    for output, tp in (("tp1", 1), ("tp2", 2), ("hf", None)):
        assert json.loads(ok("inspect", tmp_path / output, json=True).out)["tp"] == tp
        ok("diff", tmp_path / output, root / "trained")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_ends_with_one_example_and_points_to_no_file(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert text.splitlines()[-2] == "example:" and len(text.splitlines()[-1].split()) > 2
    assert "docs/" not in text


def test_help_leads_with_convert_and_with_what_is_required(capsys):
    assert ok("--help").out.startswith("usage: ckptjobs convert")
    with pytest.raises(SystemExit):
        main(["fsdp-to-hf", "--help"])
    required, _, rest = capsys.readouterr().out.partition("required:")[2].partition("everyday options:")
    assert "--input-dir" in required and "--origin-hf-dir" in required
    assert rest.index("--dtype") < rest.index("--workers")


@pytest.mark.parametrize(
    "words",
    [["convert", "a", "b", "stray"], ["fsdp-to-hf", "stray"], ["megatron-to-hf", "stray"], ["status", "m", "stray"]],
)
def test_a_stray_word_is_an_unexpected_argument(words):
    assert_refused(cli(*words), "stray: unexpected argument")


@pytest.mark.parametrize("key", ["input_dir", "output_dir", "origin_hf_dir"])
def test_a_url_of_an_unknown_store_is_refused_as_a_url(root, tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    paths = {"input_dir": root / "fsdp", "origin_hf_dir": root / "origin", "output_dir": "out", key: "gs://bucket/x"}
    assert_refused(cli("convert", **paths), "gs://bucket/x", "URL")
    run = {"job": "convert", "input": str(paths["input_dir"]), "output": paths["output_dir"]}
    run["options"] = {"origin_hf_dir": str(paths["origin_hf_dir"])}
    (tmp_path / "m.yaml").write_text(json.dumps({"version": 1, "runs": {"a": run}}))
    assert_refused(cli("run", "m.yaml"), "gs://bucket/x", "URL")
    assert [path.name for path in tmp_path.iterdir()] == ["m.yaml"]
