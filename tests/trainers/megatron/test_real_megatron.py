"""Each family against real megatron-core on four CPU ranks.

Megatron loads what we write and gives transformers' logits, which proves that it holds the model. It then saves that
model itself, and what we make of its files must be transformers' bits.
"""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.helpers import assert_same_tensors, hf_weights, ok, on_ranks
from tests.trainers.megatron import trainer
from tests.trainers.megatron.bridge.models import BRIDGED
from tests.trainers.megatron.models import MODELS, TOKENS
from tests.trainers.megatron.origins import assert_same_model_without_origin, is_text

FORMATS = ["torch_dist", "legacy"]
pytestmark = pytest.mark.xdist_group("megatron")


def degrees(tp=1, pp=1, ep=1):
    return {"target_tp": tp, "target_pp": pp, "target_ep": ep, "transformer_impl": "local"}


def written(job, **flags):
    return trainer.printed_flags(ok(job, **flags).out)


@dataclass
class Outcome:
    root: object
    expected: dict
    logits: dict


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    expected, tasks = {}, {}
    for name, tiny in MODELS.items():
        home = root / name
        expected[name] = tiny.save(home / "hf")
        sparse = any("experts" in key for key in hf_weights(home / "hf"))
        first, second = (degrees(tp=2, ep=2), degrees(pp=2, ep=2)) if sparse else (degrees(tp=2, pp=2),) * 2
        for kind in FORMATS:
            flags = written("hf-to-megatron", input_dir=home / "hf", output_dir=home / kind, format=kind, **first)
            tasks[name, "hf-to-megatron", kind] = trainer.Task(flags, TOKENS, tiny)
        tasks[name, "hf-to-megatron", "legacy"].save_to = home / "saved"

        start = degrees(pp=3, ep=3) if sparse else degrees(tp=4 if "qwen3_5" not in name else 1, pp=3)
        for source, kind in zip(FORMATS[::-1], FORMATS, strict=True):
            there = home / f"{source} at other degrees"
            flags = written("hf-to-megatron", input_dir=home / "hf", output_dir=there, format=source, **start)
            flags.pop("decoder_last_pipeline_num_layers", None)
            flags |= written("megatron-reshard", input_dir=there, output_dir=home / f"to {kind}", format=kind, **second)
            tasks[name, "megatron-reshard", kind] = trainer.Task(flags, TOKENS, tiny)
    by_degrees = sorted(tasks.items(), key=lambda item: [v for k, v in item[1].flags.items() if "parallel_size" in k])
    return Outcome(root, expected, on_ranks(4, trainer.work, dict(by_degrees))[-1])


@pytest.mark.parametrize("name", MODELS)
def test_megatron_loads_what_we_write_and_gives_transformers_logits(outcome, name):
    for job in ("hf-to-megatron", "megatron-reshard"):
        for kind in FORMATS:
            logits = outcome.logits[name, job, kind][..., :101]
            torch.testing.assert_close(
                logits, outcome.expected[name], atol=1e-4, rtol=0, msg=f"{job} {kind}: {{}}".format
            )


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", MODELS)
def test_what_megatron_saves_becomes_transformers_bits(outcome, name, kind, tmp_path):
    home = outcome.root / name
    result = ok("megatron-to-hf", load=home / "saved" / kind, hf_checkpoint=home / "hf", output_dir=tmp_path / "out")
    assert_same_tensors(hf_weights(tmp_path / "out"), hf_weights(home / "hf"))
    assert "disagrees" not in result.err


_IN_SLIMES_LAYOUT = {model.kind for model in BRIDGED.values() if model.layout}
"""slime's arguments leave sizes to the origin. The tests against Bridge have these families."""
_TEXT_MODELS = [name for name, tiny in MODELS.items() if is_text(tiny.kind) and tiny.kind not in _IN_SLIMES_LAYOUT]


@pytest.mark.parametrize("name", _TEXT_MODELS)
def test_without_an_origin_the_export_has_the_same_logits(outcome, name, tmp_path):
    home = outcome.root / name
    origin = shutil.copytree(home / "hf", tmp_path / "origin")
    config = json.loads((origin / "config.json").read_text())
    (origin / "config.json").write_text(json.dumps(config | {"model_type": MODELS[name].kind}))
    drop = "mtp.*" if MODELS[name].called else None  # transformers' class has no name for that layer

    assert_same_model_without_origin(home / "saved" / "torch_dist", origin, tmp_path / "found", drop=drop)
    flags = {"model_type": MODELS[name].kind, "drop": drop}
    assert_same_model_without_origin(home / "saved" / "legacy", origin, tmp_path / "named", **flags)


def test_a_real_model_at_tp_3_gives_its_logits_in_megatron_and_comes_back_unchanged(tmp_path):
    origin = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    tokens = transformers.AutoTokenizer.from_pretrained(origin)(
        "The capital of France is", return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(origin, dtype=torch.float32)(tokens).logits

    flags = written("hf-to-megatron", input_dir=origin, output_dir=tmp_path / "dist", target_tp=3)
    legacy = written(
        "megatron-reshard",
        input_dir=tmp_path / "dist",
        output_dir=tmp_path / "legacy",
        format="legacy",
        **degrees(tp=3),
    )
    tasks = {"torch_dist": trainer.Task(flags, tokens), "legacy": trainer.Task(flags | legacy, tokens)}

    for logits in on_ranks(3, trainer.work, tasks)[0].values():
        torch.testing.assert_close(logits[..., : expected.shape[-1]], expected, atol=1e-3, rtol=0)
    ok("megatron-to-hf", load=tmp_path / "legacy", hf_checkpoint=origin, output_dir=tmp_path / "back")
    assert_same_tensors(hf_weights(tmp_path / "back"), hf_weights(origin))
