"""Which of a model's weights are its language model's linear layers, by the classes and the nesting of its modules."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ckptjobs.hf.modeling.plain import LinearLayers

_ROUTER_NAME = re.compile(r"(\w*_)?router\w*|gate|\w*expert_gate")
_ROUTER_CLASS = re.compile(r"\w*(Router|Gating)")


def _own_modules(name: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Without the models inside it, such as a tower."""
    yield name, module
    for key, child in module.named_children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(f"{name}.{key}" if name else key, child)


def _language_models(model: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    """The models that hold a table of the input's tokens. An encoder and a decoder of text each have one."""
    text = model.config.get_text_config()
    shapes = {(getattr(text, "vocab_size", None), getattr(text, "hidden_size", None))}
    with suppress(NotImplementedError):
        tokens = model.get_input_embeddings()
        if isinstance(tokens, torch.nn.Embedding):
            shapes.add((tokens.num_embeddings, tokens.embedding_dim))
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            tables = (own for _, own in _own_modules(name, module) if isinstance(own, torch.nn.Embedding))
            if any((table.num_embeddings, table.embedding_dim) in shapes for table in tables):
                yield name, module


def _weights(name: str, module: torch.nn.Module) -> list[str]:
    """Of a linear layer, or of a layer's stacked experts."""
    if isinstance(module, torch.nn.Linear | Conv1D):
        return [f"{name}.weight"]
    if "Experts" in type(module).__name__ or name.endswith(".experts"):
        return [f"{name}.{key}" for key, stack in module.named_parameters(recurse=False) if stack.ndim == 3]
    return []


def _is_router(key: str, module: torch.nn.Module) -> bool:
    return bool(_ROUTER_NAME.fullmatch(key) or _ROUTER_CLASS.fullmatch(type(module).__name__))


def _in_layers(name: str, module: torch.nn.Module, is_repeated: bool = False) -> Iterator[str]:
    """The weights inside a list of layers, which leaves out heads, poolers and projectors."""
    if is_repeated:
        yield from _weights(name, module)
    for key, child in module.named_children():
        if not isinstance(child, PreTrainedModel) and not _is_router(key, child):
            inner = f"{name}.{key}" if name else key
            yield from _in_layers(inner, child, is_repeated or isinstance(module, torch.nn.ModuleList))


def linear_layers(model: Any, left: set[str]) -> LinearLayers:
    """`left` are weights that must keep their precision in any case."""
    weights = {weight for name, part in _language_models(model) for weight in _in_layers(name, part)} - left
    modules = dict(model.named_modules())
    others = [name for name, module in modules.items() if not weights.issuperset(_weights(name, module))]
    conv1d = {f"{name}.weight" for name, module in modules.items() if isinstance(module, Conv1D)}
    return LinearLayers(weights, others, weights & conv1d)
