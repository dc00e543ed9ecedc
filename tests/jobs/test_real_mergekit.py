"""Equal weights give the bits of mergekit's `linear`."""

import json
import os
import subprocess
import sys

from tests.helpers import assert_same_tensors, hf_weights, ok, tiny_model

MERGEKIT = os.path.join(sys.prefix, "mergekit")


def test_equal_weights_give_mergekits_linear_merge(tmp_path):
    inputs = [tmp_path / str(seed) for seed in range(3)]
    for seed, folder in enumerate(inputs):
        tiny_model(seed=seed).save_pretrained(folder)
    models = [{"model": str(folder), "parameters": {"weight": 1.0}} for folder in inputs]
    config = {"merge_method": "linear", "models": models, "dtype": "float32", "out_dtype": "bfloat16"}
    (tmp_path / "merge.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "mergekit.scripts.run_yaml", tmp_path / "merge.yaml", tmp_path / "theirs"]
    environment = os.environ | {"PYTHONPATH": MERGEKIT, "HF_HUB_OFFLINE": "1"}
    subprocess.run([*command, "--no-write-model-card"], env=environment, check=True)

    ok("average", *inputs, output_dir=tmp_path / "ours")

    assert_same_tensors(hf_weights(tmp_path / "ours"), hf_weights(tmp_path / "theirs"))
