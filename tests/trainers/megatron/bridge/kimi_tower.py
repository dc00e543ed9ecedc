"""Bridge takes Kimi-K2.5's tower from the published model's own code. These stand in: its tensors, and nothing else."""

import torch
from torch import nn

from tests.helpers import hf_weights


def _holding(folder, prefix):
    root = nn.Module()
    for name, tensor in hf_weights(folder).items():
        if name.startswith(prefix):
            *path, last = name.removeprefix(prefix).split(".")
            module = root
            for step in path:
                if not hasattr(module, step):
                    module.add_module(step, nn.Module())
                module = getattr(module, step)
            module.register_parameter(last, nn.Parameter(torch.zeros_like(tensor)))
    return root


class MoonViT3dEncoder:
    pass


def class_from(reference, folder, **_):
    """In place of transformers' `get_class_from_dynamic_module`."""
    classes = {
        "MoonViT3dPretrainedModel": lambda config: _holding(folder, "vision_tower."),
        "PatchMergerMLP": lambda config: _holding(folder, "mm_projector."),
        "MoonViT3dEncoder": MoonViT3dEncoder,
    }
    return classes.get(reference.rpartition(".")[2], lambda config: config)
