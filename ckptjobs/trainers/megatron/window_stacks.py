"""Where layers with and without a window differ in shape, as in Gemma 4, torch_dist stacks their attention apart.

Layer 5 of `[window] * 5 + [none]` is then index 0 of `decoder.layers.self_attention_global.linear_qkv.weight`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.storage.location import Location
from ckptjobs.trainers.megatron import arguments

ATTENTION = "self_attention."
_KINDS = ("self_attention_global.", "self_attention_sliding.")
_KIND = re.compile("|".join(map(re.escape, _KINDS)))


def window_layers(args: Mapping[str, Any], where: Location) -> list[int]:
    """1 for each layer that has a window, and else 0."""
    marks = arguments.as_meant(args).get("window_attn_skip_freq")
    if not isinstance(marks, list):
        cause = "its layers with a window are stacked apart, and no args say which they are"
        raise Refusal(where, cause, "Convert it to Hugging Face with its origin.")
    return [1 if mark else 0 for mark in marks]


def plain(name: str) -> str:
    return _KIND.sub(ATTENTION, name, 1)


def layers_under(key: str, marks: Sequence[int]) -> list[int]:
    """The layers that a key stacks."""
    return [layer for layer, mark in enumerate(marks) if _KINDS[mark] in key]


def keyed(name: str, mark: int) -> str:
    return name.replace(ATTENTION, _KINDS[mark], 1)
