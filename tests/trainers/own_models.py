"""Saves tiny models with OLMo-core's and torchtune's own code: `python -m tests.trainers.own_models FOLDER`.

Each run `FOLDER/NAME` has the logits of its own model beside it, in `NAME.pt`.
"""

import importlib.abc
import importlib.machinery
import json
import sys
from pathlib import Path
from unittest import mock

import torch

SIZES = {"vocab": 96, "layers": 2, "heads": 4, "groups": 2, "hidden": 32, "inner": 48, "theta": 700, "eps": 1e-3}
TOKENS = torch.arange(3, 96, 7)[None]
# The two import these at once, for data sets, tokenizers, cloud storage and quantising. No model here uses them.
_UNUSED = ("datasets", "torchdata", "torchvision", "PIL", "sentencepiece", "tiktoken", "omegaconf", "torchao")
_UNUSED += ("cached_path", "bettermap", "requests", "pandas")


class _AnyClass:
    recoverable_errors = ()

    def __class_getitem__(cls, item):
        return cls


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        is_unused = name.partition(".")[0] in _UNUSED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_unused else None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (_AnyClass,), {}) if name[0].isupper() else mock.MagicMock()

        module.__getattr__, module.__version__ = anything, "0.10.0"


def _with_logits(model, root, name):
    generator = torch.Generator().manual_seed(0)
    for param in model.parameters():
        param.data = torch.randn(param.shape, generator=generator) * 0.2 + (param.ndim == 1)
    with torch.no_grad():
        torch.save(model.eval()(TOKENS), root / f"{name}.pt")
    return model


def save_olmo_core(root, name, change=lambda config: None, **kind):
    from olmo_core.distributed.checkpoint import save_model_and_optim_state
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.transformer import TransformerConfig

    config = TransformerConfig.llama_like(
        d_model=SIZES["hidden"],
        vocab_size=SIZES["vocab"],
        n_layers=SIZES["layers"],
        n_heads=SIZES["heads"],
        n_kv_heads=SIZES["groups"],
        layer_norm_eps=SIZES["eps"],
        rope_theta=SIZES["theta"],
        feed_forward=FeedForwardConfig(hidden_size=SIZES["inner"], bias=False),
        **kind,
    )
    change(config)
    model, save = _with_logits(config.build(), root, name), root / name / "step20"
    save_model_and_optim_state(save / "model_and_optim", model, torch.optim.AdamW(model.parameters()))
    (save / "config.json").write_text(json.dumps({"model": config.as_config_dict()}))


def _as_olmo_3(config):
    """A window in the first layer, and YaRN in the second."""
    from olmo_core.nn.attention import SlidingWindowAttentionConfig
    from olmo_core.nn.rope import YaRNRoPEScalingConfig

    config.block.sequence_mixer.sliding_window = SlidingWindowAttentionConfig([4, -1], False, False)
    scaled = config.block.copy()
    scaled.sequence_mixer.rope.scaling = YaRNRoPEScalingConfig(factor=4.0, old_context_len=16)
    config.block_overrides = {1: scaled}


def save_torchtune(root, name, build):
    from torchtune.training.checkpointing._checkpointer import DistributedCheckpointer

    model = build(
        vocab_size=SIZES["vocab"],
        num_layers=SIZES["layers"],
        num_heads=SIZES["heads"],
        num_kv_heads=SIZES["groups"],
        embed_dim=SIZES["hidden"],
        intermediate_dim=SIZES["inner"],
        max_seq_len=64,
        norm_eps=SIZES["eps"],
        rope_base=SIZES["theta"],
    )
    state = {"model": _with_logits(model, root, name).state_dict(), "epochs_run": 1, "seed": 0}
    DistributedCheckpointer(str(root), str(root / name)).save_checkpoint(state, epoch=0)


def main(root):
    sys.meta_path.insert(0, _Absent())
    from olmo_core.nn.rope import StepwiseRoPEScalingConfig
    from olmo_core.nn.transformer import TransformerBlockType
    from torchtune.models import llama3, mistral, qwen2

    save_olmo_core(root, "olmo-core-llama")
    save_olmo_core(root, "olmo-core-olmo2", qk_norm=True, block_name=TransformerBlockType.reordered_norm)
    save_olmo_core(root, "olmo-core-qwen3", qk_norm=True, use_head_qk_norm=True)
    save_olmo_core(root, "olmo3", _as_olmo_3, qk_norm=True, block_name=TransformerBlockType.reordered_norm)
    save_olmo_core(root, "stepwise", rope_scaling=StepwiseRoPEScalingConfig(factor=4.0, old_context_len=16))
    save_olmo_core(root, "clipped", lambda config: setattr(config.block.sequence_mixer, "clip_qkv", 0.5))
    save_olmo_core(root, "scaled", lambda config: setattr(config, "embed_scale", 2.0))
    save_torchtune(root, "torchtune-llama", llama3.llama3)
    save_torchtune(root, "torchtune-mistral", mistral.mistral)
    save_torchtune(root, "torchtune-qwen2", qwen2.qwen2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
