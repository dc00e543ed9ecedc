"""Holding an export without an origin against the model that was trained."""

import json

import torch
import transformers

from ckptjobs.models.families import shipped
from tests.helpers import ok
from tests.trainers.megatron.models import TOKENS


def is_text(model_type):
    """Whether its config can be made without an origin. That of a model with towers or with its own code cannot."""
    return shipped(model_type).architecture is not None


def logits(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **eager
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        return model(TOKENS, use_cache=False).logits


def _epsilons_and_bases(section):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _epsilons_and_bases(value)
        elif str(key).endswith(("norm_eps", "layer_norm_epsilon", "rope_theta")):
            yield value


def assert_same_model_without_origin(run, origin, out, **flags):
    result = ok("megatron-to-hf", load=run, output_dir=out, **flags)
    torch.testing.assert_close(logits(out), logits(origin), atol=1e-4, rtol=0)
    derived = json.loads((out / "config.json").read_text())
    trained = transformers.AutoConfig.from_pretrained(origin)
    stated = set(_epsilons_and_bases(derived))
    assert stated and stated <= set(_epsilons_and_bases(trained.to_dict()))
    assert stated.isdisjoint(_epsilons_and_bases(type(trained)().to_dict()))
    return result
