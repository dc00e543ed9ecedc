"""The flags that we print, and what we write, through Megatron-LM's own parser, builder and `load_checkpoint`."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from tests.helpers import hf_weights, ok
from tests.trainers.megatron.bridge.models import BRIDGED
from tests.trainers.megatron.bridge.test_real_bridge import assert_same_values
from tests.trainers.megatron.models import MODELS, TOKENS

BY_LOGITS = ["llama", "llama with biases", "mistral", "gpt2", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe"]
BY_LOGITS += ["gpt_oss"]
"""Megatron's local layers compute these on a CPU."""
BY_VALUES = ["qwen2", "mimo", "qwen3_moe", "glm4_moe", "deepseek_v3", "glm4_moe_lite", "deepseek_v2"]
BY_VALUES += ["nemotron", "nemotron_h", "ernie4_5_moe", "hy_v3", "sarvam_moe"]
"""These are built of Transformer Engine's layers, whose stand-ins only hold parameters."""
BY_KEYS = ["qwen3_next", "qwen3_5_moe_text"]
"""slime's plugins replace some layers' attention, and leave the keys of the others to Megatron."""
EVERY = {**BRIDGED, **MODELS}


def printed(origin, out, **flags):
    is_incomplete = origin.parent.name in ("ernie4_5_moe", "exaone_moe")
    text = ok("hf-to-megatron", input_dir=origin, output_dir=out, allow_incomplete_flags=is_incomplete, **flags).out
    return shlex.split(text[text.index("  --") :].replace("\\\n", " ")), text


def _tasks(name, home):
    sparse = any("experts" in key for key in hf_weights(home / "hf"))
    degree = {"target_ep" if sparse else "target_tp": 2}
    if name in BY_LOGITS:
        yield "logits", printed(home / "hf", home / "logits", format="legacy", transformer_impl="local", **degree)[0]
    if name in BY_VALUES:
        degree = {"target_pp": 2} if name in ("qwen2", "deepseek_v3") else degree
        words, _ = printed(home / "hf", home / "save", **degree)
        yield "save", [*words, "--save", str(home / "saved"), "--save-interval", "1"]
    goal = "keys" if name in BY_KEYS else "parse"
    words, text = printed(home / "hf", home / goal)
    yield goal, [*words, *(_A_MODEL.split() if "which alone builds" in text else ())]


_A_MODEL = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 8 --vocab-size 9"
"""For a model that the command line cannot build, only the layout's flags are printed."""


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    root, tasks = tmp_path_factory.mktemp("entry"), []
    chosen = [item.callspec.params["name"] for item in request.session.items if "root" in _fixtures(item, request)]
    for name in dict.fromkeys(chosen):
        home = root / name
        if name in MODELS:
            torch.save(MODELS[name].save(home / "hf"), home / "expected.pt")
        else:
            BRIDGED[name].save(home)
        for goal, words in _tasks(name, home):
            tasks.append({"goal": goal, "words": words, "outcome": str(home / goal), "tokens": TOKENS.tolist()})
    (root / "tasks.json").write_text(json.dumps(tasks))
    command = [sys.executable, "-m", "tests.targets.megatron_entry.ranks", root / "tasks.json"]
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "bridge", "0.8.0"))}
    subprocess.run(command, env=environment, cwd=request.config.rootpath, timeout=900)
    return root


def _fixtures(item, request):
    return item.fixturenames if item.module is request.module else ()


def result(home, goal):
    outcomes = [torch.load(home / f"{goal}_{rank}.pt") for rank in range(2)]
    for outcome in outcomes:
        assert "fault" not in outcome, outcome["fault"]
    return outcomes[-1]["result"]


@pytest.mark.parametrize("name", EVERY)
def test_the_parser_takes_the_printed_flags_and_they_make_a_valid_config(root, name):
    result(root / name, "keys" if name in BY_KEYS else "parse")


@pytest.mark.parametrize("name", BY_LOGITS)
def test_the_model_that_the_flags_build_loads_and_gives_transformers_logits(root, name):
    logits = result(root / name, "logits")[..., :101]
    torch.testing.assert_close(logits, torch.load(root / name / "expected.pt"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", BY_VALUES)
def test_what_megatron_loads_and_saves_again_is_the_model(root, name, tmp_path):
    home = root / name
    result(home, "save")
    flags = {"output_dir": tmp_path / "out", "allow_origin_mismatch": name == "ernie4_5_moe"}
    ok("megatron-to-hf", load=home / "saved", hf_checkpoint=home / "hf", **flags)
    assert_same_values(hf_weights(tmp_path / "out"), hf_weights(home / "hf"))


@pytest.mark.parametrize("name", BY_KEYS)
def test_megatron_looks_for_numbered_keys_where_we_write_them(root, name):
    wanted = {key for key in result(root / name, "keys") if ".mlp." in key and "_extra_state" not in key}
    written = FileSystemReader(root / name / "keys" / "release").read_metadata().state_dict_metadata
    assert wanted and wanted <= written.keys()
