"""Experts that transformers 5 stacks in memory and saves one by one, for the common families.

Asking transformers the same takes 4 s and 350 MiB.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ckptjobs.models.training.state import Tensors


class Stacks(NamedTuple):
    """The names on disk. In memory each layer has `mlp.experts.gate_up_proj` and `mlp.experts.down_proj`."""

    block: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    def names_in_memory(self, on_disk: Iterable[str]) -> set[str]:
        names = set()
        for name in on_disk:
            layer, found, rest = name.replace(f".{self.block}.", ".mlp.").partition(".mlp.experts.")
            stack = "down_proj" if f".{self.down}." in rest else "gate_up_proj"
            names.add(f"{layer}{found}{stack}" if found else layer)
        return names

    def to_disk(self, tensors: Tensors) -> Tensors:
        result = {}
        for name, tensor in tensors.items():
            name = name.replace(".mlp.", f".{self.block}.")
            stack = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
            parts = (self.down,) if name.endswith("down_proj") else (self.gate, self.up)
            if not stack or tensor.ndim != 3 or tensor.shape[1] % len(parts):
                result[name] = tensor
                continue
            for part, experts in zip(parts, tensor.chunk(len(parts), axis=1), strict=True):
                result |= {f"{stack[1]}.{number}.{part}.weight": one for number, one in enumerate(experts.unstack())}
        return result


_AS_QWEN = (
    *("beam", "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa"),
    *("olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "sarvam_mla"),
)
BY_MODEL_TYPE = {
    **dict.fromkeys(_AS_QWEN, Stacks()),
    **dict.fromkeys(("minimax_m2", "mixtral"), Stacks("block_sparse_moe", "w1", "w3", "w2")),
}
