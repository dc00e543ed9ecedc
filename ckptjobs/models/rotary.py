"""The two orders of a head's rows that rotary embeddings use.

Hugging Face rotates row `i` with row `i + size / 2` ("halves"). Megatron-LLM rotates neighbours ("pairs").
"""

import numpy as np

from ckptjobs.tensors.dtypes import Array


def grouped_qkv_order(groups: int, queries: int, size: int, *, to_pairs: bool) -> Array:
    """The old row for each new row, where a group is `queries` query heads, a key head and a value head."""
    rows = np.arange(groups * (queries + 2) * size).reshape(groups, queries + 2, size)
    within = np.arange(size).reshape((2, -1) if to_pairs else (-1, 2)).T.ravel()
    rows[:, :-1] = rows[:, :-1, within]
    return rows.ravel()
