"""The names that quantisers give their tensors, in the formats that we read and in others."""

import re
from collections.abc import Mapping

from ckptjobs.models.quantization import fp8
from ckptjobs.tensors.lazy import Lazy

_PACKED = re.compile(
    rf"({fp8.SCALE}|[._](qweight|qzeros|g_idx|scales|blocks)"
    r"|\.(weight|input|activation|[kv])_(scale|global_scale|packed|shape|zero_point)\w*"
    r"|\.(SCB|weight_format|qscale_\w+)|\.weight\.\w+(\.\w+)?)$"
)


def is_packed(name: str) -> bool:
    """Whether quantisers give this name to their scales or packed values."""
    return bool(_PACKED.search(name))


def packed_names(tensors: Mapping[str, Lazy]) -> set[str]:
    """The tensors of a quantised model that exist only because it is quantised."""
    return {*filter(is_packed, tensors), *fp8.scale_names(tensors).values()}


def module_of(name: str) -> str:
    """`a.b` for `a.b.weight`, `a.b.weight_scale` and `a.b.weight.absmax` alike."""
    return name.rpartition(".weight")[0] or name.rpartition(".")[0]
