"""Runs as transformers' Trainer and Lightning leave them. Each seed gives other weights."""

import os
import time

import torch
from transformers import TrainerState

from tests.helpers import tiny_model


def weights(seed):
    return tiny_model(seed=seed).state_dict()


def save_as_trainer(run, step, of=None, best=None, seed=None):
    """`of` is the step at which training is to end."""
    folder = run / f"checkpoint-{step}"
    tiny_model(seed=seed or step).save_pretrained(folder)
    best = best and f"/on/another/machine/checkpoint-{best}"
    state = TrainerState(global_step=step, max_steps=of or step, best_model_checkpoint=best)
    state.save_to_json(folder / "trainer_state.json")
    return folder


def save_model(run, seed, step=None):
    """`trainer.save_model()`, and with a step `trainer.save_state()` too."""
    tiny_model(seed=seed).save_pretrained(run)
    if step:
        TrainerState(global_step=step, max_steps=step).save_to_json(run / "trainer_state.json")


def save_as_lightning(path, step, seed=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {f"model.{name}": tensor for name, tensor in weights(seed or step).items()}
    torch.save({"global_step": step, "state_dict": state, "callbacks": {"last_model_path": path.name}}, path)
    return path


def backdate(path, days):
    for one in (path, *path.rglob("*")):
        os.utime(one, (time.time() - days * 86400,) * 2)
