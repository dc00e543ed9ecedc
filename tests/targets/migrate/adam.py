"""torch's AdamW on a transformers model: what a moved run is held against, and how FSDP's trainers save and resume."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.helpers import assert_same_tensors

SETTINGS = {"lr": 4e-3, "betas": (0.8, 0.96), "eps": 3e-8, "weight_decay": 0.07}


def adamw(model, **settings):
    """With Megatron's groups: no weight decay for norms and biases."""
    spared = {param for name, param in model.named_parameters() if param.ndim == 1 or name.endswith("bias")}
    groups = [
        {"params": [param for param in model.parameters() if param not in spared]},
        {"params": [param for param in model.parameters() if param in spared], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, **SETTINGS | settings)


def step_towards_zero(optimizer, dtype=torch.float32):
    """Each weight, as a run in `dtype` holds it, is its own gradient."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = param.detach().to(dtype).float().clone() if param.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def state_of(model, optimizer, **options):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, **options), strict=True))


def resume(model, optimizer, folder):
    state = state_of(model, optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return optimizer


def tensors_of(model, optimizer):
    found = {f"{name}:master": param.detach() for name, param in model.named_parameters()}
    for name, param in model.named_parameters():
        found |= {f"{name}:{kind}": tensor for kind, tensor in optimizer.state.get(param, {}).items()}
    return found


def settings_of(optimizer):
    return [{key: group[key] for key in SETTINGS} for group in optimizer.param_groups]


def assert_resumes_as(folder, model, optimizer, other_model):
    """`other_model` has other weights. Loaded from the folder, it and its optimizer must have the same bits."""
    loaded = resume(other_model, adamw(other_model, lr=1.0, eps=1.0), folder)
    assert_same_tensors(tensors_of(other_model, loaded), tensors_of(model, optimizer))
    assert settings_of(loaded) == settings_of(optimizer)
