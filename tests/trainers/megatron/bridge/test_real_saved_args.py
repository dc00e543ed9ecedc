"""A real run saves some 800 arguments, most at defaults that have nothing to do with its model. None may be refused."""

import argparse
import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

from tests.helpers import assert_same_tensors, hf_weights, ok
from tests.trainers.megatron.bridge.models import BRIDGED, INSTALLED
from tests.trainers.megatron.models import MODELS
from tests.trainers.megatron.origins import assert_same_model_without_origin

BY_FLAGS = ["llama", "mistral", "gpt2", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "gpt_oss"]
BY_FLAGS += ["deepseek_v3", "glm4_moe_lite", "deepseek_v2", "nemotron", "nemotron_h", "hy_v3", "exaone_moe"]
"""Families that Megatron-LM builds from its command line, with no plugin."""


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    """Each model in `hf`, and in `run` with the arguments that Megatron makes of the flags that we print."""
    root = tmp_path_factory.mktemp("args")
    lines = {}
    for name in BY_FLAGS:
        if name in MODELS:
            MODELS[name].save(root / name / "hf")
        else:
            BRIDGED[name].save(root / name)
        folders = {"input_dir": root / name / "hf", "output_dir": root / name / "run"}
        printed = ok("hf-to-megatron", **folders, allow_incomplete_flags=name == "exaone_moe").out
        lines[name] = shlex.split(printed[printed.index("  --") :].replace("\\\n", " "))
    (root / "lines.json").write_text(json.dumps(lines))
    command = [sys.executable, "-m", "tests.trainers.megatron.bridge.parser", root / "lines.json", root / "args.json"]
    environment = os.environ | {"PYTHONPATH": str(INSTALLED / "0.8.0")}
    subprocess.run(command, env=environment, cwd=request.config.rootpath, check=True)
    for name, parsed in json.loads((root / "args.json").read_text()).items():
        common = {"args": argparse.Namespace(**parsed["args"]), "checkpoint_version": 3.1}
        torch.save(common, root / name / "run" / "release" / "common.pt")
    return root


@pytest.mark.parametrize("name", BY_FLAGS)
def test_megatron_takes_the_printed_flags_and_its_args_convert_with_and_without_the_origin(root, name, tmp_path):
    home = root / name
    assert not json.loads((root / "args.json").read_text())[name]["rejected"]

    ok("megatron-to-hf", load=home / "run", hf_checkpoint=home / "hf", output_dir=tmp_path / "with")
    assert_same_tensors(hf_weights(tmp_path / "with"), hf_weights(home / "hf"))
    assert_same_model_without_origin(home / "run", home / "hf", tmp_path / "without")
