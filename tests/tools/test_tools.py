"""`inspect`, `diff`, `verify` and `open_checkpoint`, on every format."""

import io
import json
import math
import random
import shlex
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import save_file

import ckptjobs
from tests.helpers import assert_refused, assert_same_bits, cli, hf_weights, ok, on_ranks, save_dcp
from tests.trainers.fsdp import trainers
from tests.trainers.megatron_llm.saving import save_megatron_llm
from tests.trainers.sat.saving import save_sat

LLAMAS = ["trained", "dcp", "safetensors", "verl", "torch_dist", "legacy", "bin"]
FORMATS = dict(
    zip(
        [*LLAMAS, "sat", "llm"],
        ["hf", "dcp", "dcp-safetensors", "verl", "torch_dist", "legacy", "hf", "sat", "megatron-llm"],
        strict=True,
    )
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("a b")
    model, _ = trainers.saved_pair(root, vocab_size=256)
    on_ranks(4, trainers.save_every_way, root / "trained", root, (2, 2))
    for form in ("torch_dist", "legacy"):
        ok("hf-to-megatron", input_dir=root / "trained", output_dir=root / form, format=form, target_tp=2, target_pp=3)
    model.config.save_pretrained(root / "bin")
    torch.save(model.state_dict(), root / "bin" / "pytorch_model.bin")
    save_sat(root / "sat", tp=4)
    save_megatron_llm(root / "llm", tp=2, pp=2)
    return root


def as_json(command, *args, status=0, **flags):
    result = cli(command, *args, json=True, **flags)
    assert result.status == status, result
    return json.loads(result.out)


@pytest.mark.parametrize("name", FORMATS)
def test_inspect_names_the_format_and_a_command_that_works(root, tmp_path, name):
    facts = as_json("inspect", root / name)
    assert facts["format"] == FORMATS[name]
    if name in LLAMAS:
        count = sum(tensor.numel() for tensor in hf_weights(root / "trained").values())
        assert (facts["parameters"], facts["dtypes"], facts["model_bytes"]) == (count, {"bfloat16": count}, 2 * count)
        assert facts["optimizer_bytes"] >= 4 * count if name == "dcp" else facts["optimizer_bytes"] == 0
    assert (facts["tp"], facts["pp"]) == {"legacy": (2, 3), "torch_dist": (2, 3), "sat": (4, 1), "llm": (2, 2)}.get(
        name, (None, None)
    )

    blanks = {"ORIGIN": root / "origin", "OUT": tmp_path / "out", "N": 2}
    last_line = ok("inspect", root / name).out.splitlines()[-1]
    ok(*(blanks.get(word, word) for word in shlex.split(last_line)[2:]))
    ok("verify", tmp_path / "out", values=True)


def test_inspect_lists_iterations_and_tensors(tmp_path):
    for iteration in (9, 10, 11):
        save_dcp({"w": torch.ones(2, 3)}, tmp_path / f"iter_{iteration:07d}")
    (tmp_path / "iter_0000011" / ".metadata").unlink()
    facts = as_json("inspect", tmp_path, tensors=True)
    assert [tuple(row.values()) for row in facts["iterations"]] == [(9, True), (10, True), (11, False)]
    assert (facts["iteration"], facts["tensors"]) == (10, [{"name": "w", "dtype": "float32", "shape": [2, 3]}])
    assert_refused(cli("inspect", tmp_path / "iter_0000011"), ".metadata")


@pytest.mark.parametrize("name", LLAMAS)
def test_diff_sees_one_model_in_every_format(root, name):
    assert as_json("diff", root / name, root / "trained") == {"equal": True, "tensors": 30, "differences": []}
    assert len(as_json("diff", root / "origin", root / name, status=1)["differences"]) == 30


def test_diff_needs_an_origin_only_between_namings(root, tmp_path):
    ok("diff", root / "legacy", root / "torch_dist")
    assert_refused(cli("diff", root / "legacy", root / "verl"), "--origin-hf-dir")
    ok("diff", root / "legacy", root / "verl", origin_hf_dir=root / "origin")
    ok("sat-reshard", input_folder=root / "sat", output_folder=tmp_path / "tp1", target_tp=1)
    ok("diff", root / "sat", tmp_path / "tp1")


def test_diff_lists_the_worst_first(root, tmp_path):
    shutil.copytree(root / "trained", tmp_path / "b")
    weights = hf_weights(root / "trained")
    before = weights["model.norm.weight"][5].item(), weights["lm_head.weight"][7, 1].item()
    weights["model.norm.weight"][5], weights["lm_head.weight"][7, 1] = 4, -64
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "b" / "model.safetensors")

    rows = as_json("diff", root / "legacy", tmp_path / "b", status=1)["differences"]

    assert [(row["name"], row["kind"], row["largest"]) for row in rows] == [
        ("model.layers.1.mlp.up_proj.weight", "only_in_a", None),
        ("lm_head.weight", "values", before[1] + 64),
        ("model.norm.weight", "values", 4 - before[0]),
    ]


def tensor_bytes(path):
    """Ranges of a shard that hold tensors' values, found without our readers."""
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        return [range(8 + int.from_bytes(data[:8], "little"), len(data))]
    found, start = [], 0
    while (end := data.find(b"PK\x05\x06", start) + 22) > 21:
        archive = zipfile.ZipFile(io.BytesIO(data[start:end]))
        for info in archive.infolist():
            if "/data/" in info.filename and info.file_size >= 20:
                at = start + info.header_offset + 30
                at += sum(int.from_bytes(data[at - n : at - n + 2], "little") for n in (4, 2))
                found.append(range(at, at + info.file_size))
        start = end
    return found


def flip(path, place, bit):
    data = bytearray(path.read_bytes())
    data[place] ^= 1 << bit
    path.write_bytes(data)


@pytest.mark.parametrize("name", FORMATS)
def test_diff_finds_one_flipped_bit_in_any_shard(root, tmp_path, name):
    rng = random.Random(name)
    shutil.copytree(root / name, tmp_path / "copy")
    suffixes = (".distcp", ".safetensors", ".pt", ".bin")
    shards = [
        path for path in sorted((tmp_path / "copy").rglob("*")) if path.suffix in suffixes and path.name != "common.pt"
    ]
    tried = 0
    for path in shards:
        ranges = [r for r in tensor_bytes(path) if len(r) != 2496]  # numpy's random state is no tensor of the model
        for span in rng.sample(ranges, min(6, len(ranges))):
            place, bit = rng.choice(span), rng.randrange(8)
            flip(path, place, bit)
            assert cli("diff", root / name, tmp_path / "copy").status == 1, (path, span)
            flip(path, place, bit)
            tried += 1
    assert tried and ok("diff", root / name, tmp_path / "copy")


@pytest.mark.parametrize("name", ["sat", "legacy"])
def test_diff_finds_a_replica_that_was_saved_with_one_other_bit(root, tmp_path, name):
    shutil.copytree(root / name, tmp_path / "copy")
    path = next(path for path in sorted((tmp_path / "copy").rglob("*.pt")) if "mp_rank_01" in str(path))
    tree = torch.load(path, weights_only=False)
    weights = tree.get("module") or tree["model"]
    key = next(key for key in weights if "norm" in key and key.endswith("weight"))
    weights[key].view(torch.uint8)[0] ^= 1
    torch.save(tree, path)

    result = cli("diff", root / name, tmp_path / "copy")
    assert result.status == 1 and "norm" in result.out


@pytest.fixture
def output(root, tmp_path):
    ok(
        "fsdp-to-hf",
        input_dir=root / "dcp",
        origin_hf_dir=root / "origin",
        output_dir=tmp_path / "out",
        max_shard_size="30kB",
    )
    return tmp_path / "out"


def test_verify_finds_one_flipped_bit_in_any_file(output):
    rng = random.Random(0)
    for path in sorted(output.iterdir()):
        for _ in range(40 if path.name == "ckptjobs.json" else 2):
            place, bit = rng.randrange(path.stat().st_size), rng.randrange(8)
            flip(path, place, bit)
            result = cli("verify", output)
            assert result.status == 1 and path.name in result.err, result
            flip(path, place, bit)
    ok("verify", output, values=True, load=True)
    (output / "config.json").unlink()
    assert "config.json is missing" in cli("verify", output).err


@pytest.mark.parametrize(
    ("value", "flag", "mention"),
    [
        (None, "values", "equals"),
        (math.nan, "values", "model.norm.weight has 1 NaN"),
        (math.inf, "load", "forward pass"),
    ],
)
def test_verify_finds_bad_values_and_an_untrained_model(root, tmp_path, value, flag, mention):
    weights = hf_weights(root / "origin")
    if value:
        weights["model.norm.weight"][2] = value
    ok(
        "fsdp-to-hf",
        input_dir=save_dcp(weights, tmp_path / "in"),
        origin_hf_dir=root / "origin",
        output_dir=tmp_path / "out",
        allow_non_finite=True,
    )

    ok("verify", tmp_path / "out")
    result = cli("verify", tmp_path / "out", **{flag: True})
    assert result.status == 1 and mention in result.err


@pytest.mark.parametrize("name", LLAMAS)
def test_open_checkpoint_slices_as_torch_does(root, name):
    want, tensors = hf_weights(root / "trained"), ckptjobs.open_checkpoint(root / name, origin_hf_dir=root / "origin")
    assert {key: (t.shape, t.dtype) for key, t in tensors.items()} == {k: (t.shape, t.dtype) for k, t in want.items()}
    key = "model.layers.2.self_attn.k_proj.weight"
    for index in [..., 3, -1, (2, 5), slice(4, 17), (..., slice(1, None, 3)), (slice(5, 5), 1), (slice(None), -2)]:
        assert_same_bits(tensors[key][index], want[key][index])
    for index in [20, (1, 2, 3)]:
        with pytest.raises(IndexError):
            tensors[key][index]


@pytest.mark.parametrize(("saved", "dtype"), [(torch.float32, "bfloat16"), (torch.bfloat16, "float32")])
def test_diff_after_a_cast_finds_nothing_in_a_right_one_and_one_bit_in_a_wrong_one(root, tmp_path, saved, dtype):
    weights = {name: (tensor.float() * 1.001).to(saved) for name, tensor in hf_weights(root / "trained").items()}
    source, out = save_dcp(weights, tmp_path / "in"), tmp_path / "out"
    ok("convert", source, out, origin_hf_dir=root / "origin", dtype=dtype)
    assert len(ckptjobs.diff(source, out)["differences"]) == 30
    ok("diff", source, out, cast=True)
    ok("diff", out, source, cast=True)

    made = {name: tensor.to(getattr(torch, dtype)) for name, tensor in weights.items()}
    made["model.norm.weight"].view(torch.uint8)[0] ^= 1
    save_file(made, out / "model.safetensors")
    for sides in ((source, out), (out, source)):
        assert [row["name"] for row in ckptjobs.diff(*sides, cast=True)["differences"]] == ["model.norm.weight"]


def test_python_gets_values_and_nothing_is_printed(root, tmp_path, capfd):
    out = tmp_path / "out"
    job = {"input_dir": root / "trained", "output_dir": out, "target_tp": 2}
    foreseen = ckptjobs.convert("hf-to-megatron", **job, dry_run=True)
    assert not out.exists()
    made = ckptjobs.convert("hf-to-megatron", **job)
    facts = ckptjobs.inspect(out, tensors=True)
    assert ckptjobs.diff(out, root / "trained") == {"equal": True, "tensors": 30, "differences": []}
    assert ckptjobs.verify(out)["ok"]
    assert capfd.readouterr() == ("", "")

    assert foreseen["files"] == {name: {"size": (out / name).stat().st_size} for name in made["files"]}
    assert foreseen["size"] == sum(entry["size"] for entry in made["files"].values())
    assert "--num-layers 3" in json.loads((out / "ckptjobs.json").read_text())["details"]["advice"]
    assert facts == as_json("inspect", out, tensors=True)
    (out / "latest_checkpointed_iteration.txt").unlink()
    assert ckptjobs.verify(out)["faults"] == ["latest_checkpointed_iteration.txt is missing"]
