"""Under transformers 5, `python -m tests.lowest.by_version_5 FOLDER` saves models and their logits for version 4."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from tests.helpers import save_dcp
from tests.trainers.megatron.bridge.models import BRIDGED
from tests.trainers.megatron.models import MODELS
from tests.trainers.megatron.origins import logits

KNOWN_TO_4 = ["llama", "mistral", "gpt2", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"]
KNOWN_TO_4 += ["gemma", "gemma2", "gemma3_text", "nemotron", "olmoe"]
KNOWN_TO_4 += ["glm4", "glm4_moe", "gpt_oss", "deepseek_v2", "ernie4_5_moe", "exaone4", "falcon_h1"]
"""The last row came after 4.51."""
LATER = "hy_v3"


def main(root):
    transformers.logging.disable_progress_bar()
    for name in [*KNOWN_TO_4, LATER]:
        tiny = MODELS.get(name) or BRIDGED[name]
        if name == "qwen2_moe":  # version 4 has no other head size for it
            tiny = replace(tiny, sizes=tiny.sizes | {"head_dim": 6})
        model = tiny.build().float()
        model.save_pretrained(root / name / "hf")
        save_dcp(model.state_dict(), root / name / "dcp")
        torch.save(logits(root / name / "hf"), root / name / "logits.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
