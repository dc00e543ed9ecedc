"""How tensor parallelism cuts each of Megatron's tensors, in both directions."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptjobs.core.lazy import Lazy, join
from ckptjobs.trainers.megatron.names import EXPERTS

_ROWS = re.compile(
    r"(embedding\.word_embeddings|output_layer|.*\.(linear_(qkv|q_proj|q_up_proj|kv_up_proj|fc1)|eh_proj))"
    r"\.(weight|bias)|.*\.core_attention\.softmax_offset"
)
_COLUMNS = re.compile(r".*\.linear_(proj|fc2)\.weight")
_WHOLE = re.compile(
    r".*(norm|\.router|\.position_embeddings|\.self_attention\.(wq_b|wk|weights_proj))\.(weight|bias|expert_bias)"
    r"|.*\.(linear_(proj|fc2)\.bias|shared_experts\.gate_weight)"
)
_FOREIGN_MODULES = re.compile(r"(model\.visual|vision_model(?!\.decoder)|.*\.self_attention\.(linear|self)_attn)\..*")
LATENT_DOWN = re.compile(r".*\.linear_(q|kv)_down_proj\.weight")
"""Cut by rows in local layers, and whole in Transformer Engine's."""


class Cut(NamedTuple):
    axis: int | None
    """None if each rank holds the whole tensor."""
    halves: int = 1
    """2 if a rank holds its part of the first half, then its part of the second."""

    def split(self, tensor: Lazy, ranks: int) -> list[Lazy]:
        if self.axis is None or ranks == 1:
            return [tensor] * ranks
        parts = tensor.chunk(self.halves * ranks, self.axis)
        return [join(parts[rank::ranks], self.axis) for rank in range(ranks)]

    def join(self, ranks: Sequence[Lazy]) -> Lazy:
        if self.axis is None or len(ranks) == 1:
            return ranks[0]
        halves = zip(*(rank.chunk(self.halves, self.axis) for rank in ranks), strict=True)
        return join([part for half in halves for part in half], self.axis)

    def divides(self, tensor: Lazy, ranks: int) -> bool:
        return self.axis is None or (self.axis < tensor.ndim and tensor.shape[self.axis] % (self.halves * ranks) == 0)


WHOLE = Cut(None)


def cut_of(name: str, tensors: Mapping[str, Lazy], engine: bool) -> Cut | None:
    """None for a tensor that we do not know. `tensors` may be one rank's or whole."""
    first = int(EXPERTS in name)
    if _FOREIGN_MODULES.fullmatch(name) or _WHOLE.fullmatch(name):
        return WHOLE
    if name.startswith("vision_model."):
        return None
    if LATENT_DOWN.fullmatch(name):
        return WHOLE if engine else Cut(0)
    if _COLUMNS.fullmatch(name):
        return Cut(first + 1)
    if not _ROWS.fullmatch(name):
        return None
    module, found, _ = name.rpartition(".linear_fc1.")
    if not found:
        return Cut(0)
    down = tensors.get(f"{module}.linear_fc2.weight")
    if down is None or not down.ndim:
        return None
    return Cut(first, 2 if tensors[name].shape[first : first + 1] == (2 * down.shape[-1],) else 1)
