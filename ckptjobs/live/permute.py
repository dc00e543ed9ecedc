"""The rotary reordering of `permute-qkv`, for a tensor in memory."""

import torch

from ckptjobs.core.errors import Refusal
from ckptjobs.models import rotary


class _Misfit(Refusal, ValueError):
    """The sizes do not describe the tensor."""


def permute_qkv(
    qkv_w: torch.Tensor,
    dim: int,
    n_heads: int,
    n_heads_kv: int,
    n_hidden_per_head: int | None = None,
    revert: bool = False,
) -> torch.Tensor:
    """A fused QKV weight or bias with its query and key rows in Megatron-LLM's rotary order, on the same device.

    `dim` is the hidden size, and a head has `n_hidden_per_head` rows, by default `dim // n_heads`. The tensor may be
    one tensor-parallel rank's, if that holds whole groups. `revert` goes back to Hugging Face's order.
    Sizes that do not describe the tensor raise a `Refusal`, which is a `ValueError` too.
    """
    if min(n_heads, n_heads_kv) < 1 or n_heads % n_heads_kv:
        raise _Misfit("permute_qkv", f"{n_heads} heads do not make {n_heads_kv} equal groups", "Check n_heads_kv.")
    size = dim // n_heads if n_hidden_per_head is None else n_hidden_per_head
    if size < 1 or size % 2:
        cause = f"a head has {size} rows, and rotary embeddings need an even number"
        raise _Misfit("permute_qkv", cause, "Check dim and n_hidden_per_head.")
    queries = n_heads // n_heads_kv
    group = (queries + 2) * size
    if not qkv_w.ndim or qkv_w.shape[1:] not in ((), (dim,)) or len(qkv_w) % group:
        cause = f"a tensor of {list(qkv_w.shape)} is not whole groups of {group} rows, as a bias or with {dim} columns"
        raise _Misfit("permute_qkv", cause, "Check the sizes, and pass n_hidden_per_head unless it is dim // n_heads.")
    order = rotary.grouped_qkv_order(len(qkv_w) // group, queries, size, to_pairs=not revert)
    return qkv_w.index_select(0, torch.from_numpy(order).to(qkv_w.device))
