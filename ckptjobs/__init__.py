"""Exact, safe, streaming conversions of sharded training checkpoints.

The names in `__all__` are the whole Python API. Each is imported when first used, so importing this costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ckptjobs.core import VERSION as __version__
from ckptjobs.core.errors import Difference, Refusal

if TYPE_CHECKING:
    from ckptjobs.api import convert, diff, inspect, update_checkpoint, verify
    from ckptjobs.live.broadcast import rank0_load_and_broadcast_weights
    from ckptjobs.live.permute import permute_qkv
    from ckptjobs.tools.checkpoint import open_checkpoint

__all__ = [
    "Difference",
    "Refusal",
    "__version__",
    "convert",
    "diff",
    "inspect",
    "open_checkpoint",
    "permute_qkv",
    "rank0_load_and_broadcast_weights",
    "update_checkpoint",
    "verify",
]

_HOMES = {
    **dict.fromkeys(["convert", "diff", "inspect", "update_checkpoint", "verify"], "api"),
    "open_checkpoint": "tools.checkpoint",
    "permute_qkv": "live.permute",
    "rank0_load_and_broadcast_weights": "live.broadcast",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
