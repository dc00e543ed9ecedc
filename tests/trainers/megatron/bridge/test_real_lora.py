"""Adapters that Megatron-Bridge saved. The judge is its own adapted model's logits."""

import json
import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from tests.helpers import ok, tiny_model
from tests.trainers.megatron.bridge.lora_ranks import TOKENS
from tests.trainers.megatron.bridge.models import INSTALLED

_TP, _EP = {"tensor_model_parallel_size": 2}, {"expert_model_parallel_size": 2}
_MOE = {"num_experts": 4, "moe_intermediate_size": 12, "num_experts_per_tok": 2, "norm_topk_prob": True}
SIZES = {"llama": {}, "qwen3_moe": _MOE}
RUNS = {
    "dense": ("llama", _TP, {}),
    "shared by experts": ("qwen3_moe", _EP, {"normalize_moe_lora": True}),
    "one for each expert": ("qwen3_moe", _EP, {"share_expert_adapters": False}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("bridge_lora")
    for kind, sizes in SIZES.items():
        tiny_model(kind, dtype=torch.float32, vocab_size=256, **sizes).save_pretrained(root / kind)
    tasks = [
        {"home": str(root / name), "hf": str(root / kind), "degrees": degrees, "lora": lora}
        | {"settings": {"moe_token_dispatcher_type": "allgather"}}
        for name, (kind, degrees, lora) in RUNS.items()
    ]
    (root / "tasks.json").write_text(json.dumps(tasks))
    command = [sys.executable, "-m", "tests.trainers.megatron.bridge.lora_ranks", root / "tasks.json"]
    paths = os.environ | {"PYTHONPATH": str(INSTALLED / "0.8.0")}
    subprocess.run(command, env=paths, cwd=request.config.rootpath, check=True, timeout=600)
    return root


@pytest.mark.parametrize("lora", ["merge", "adapter"])
@pytest.mark.parametrize("name", RUNS)
def test_the_output_computes_what_bridges_adapted_model_did(root, tmp_path, name, lora):
    origin, out = root / RUNS[name][0], tmp_path / "out"
    ok("convert", root / name / "run", out, origin_hf_dir=origin, lora=lora)

    model = transformers.AutoModelForCausalLM.from_pretrained(out if lora == "merge" else origin)
    with torch.no_grad():
        logits = (model if lora == "merge" else peft.PeftModel.from_pretrained(model, out))(TOKENS).logits
    torch.testing.assert_close(logits, torch.load(root / name / "logits.pt"), rtol=1e-4, atol=1e-4)
