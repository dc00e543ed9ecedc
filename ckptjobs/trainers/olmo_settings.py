"""The settings in OLMo-core's `config.json` that change what a model computes and leave no trace in its weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckptjobs.core import storage
from ckptjobs.core.sources import read_json
from ckptjobs.trainers.agreement import section

_CONFIG = "config.json"
_NORMS_COME_AFTER = ("olmo2", "olmo3")


def differences(surroundings: Sequence[Path], origin: Mapping[str, Any]) -> list[str]:
    path = next(filter(storage.is_file, (folder / _CONFIG for folder in surroundings)), None)
    block = section(read_json(path), "model", "block") if path else {}
    rope = section(block, "sequence_mixer", "rope") or section(block, "attention", "rope")
    origins_block = "reordered_norm" if origin["model_type"] in _NORMS_COME_AFTER else "default"
    origins_theta = section(origin, "rope_parameters").get("rope_theta") or origin.get("rope_theta")
    rotation = "default" if rope.get("name") == "fused" else rope.get("name")
    compared = {
        "the kind of block": (block.get("name"), origins_block),
        "the kind of rotary embedding": (rotation, "default"),
        "rope_theta": (rope.get("theta"), origins_theta),
        "rms_norm_eps": (section(block, "layer_norm").get("eps"), origin.get("rms_norm_eps")),
    }
    return [
        f"{what} is {ours!s:.80} in the run and {theirs!s:.80} there"
        for what, (ours, theirs) in compared.items()
        if ours is not None and theirs is not None and ours != theirs
    ]
