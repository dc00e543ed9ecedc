"""What quantising has cost: the size of the error beside that of the weights, in the Frobenius norm."""

from collections.abc import Mapping
from math import fsum, sqrt
from typing import Any

from ckptjobs.core.errors import natural
from ckptjobs.tensors.groups import Squares

_WORST = 5


def _relative(errors: float, values: float) -> float:
    return float(f"{sqrt(errors / values):.4g}") if values else 0.0


def summary(squares: Mapping[str, Squares]) -> dict[str, Any]:
    """For the receipt."""
    each = {name: _relative(*sums) for name, sums in squares.items()}
    worst = sorted(each, key=lambda name: (-each[name], natural(name)))[:_WORST]
    errors, values = (fsum(column) for column in zip(*squares.values(), strict=True))
    return {"relative_error": _relative(errors, values), "worst": {name: each[name] for name in worst}}


def text(figures: Mapping[str, Any]) -> str:
    """Of a `summary`."""
    lines = [f"{error:>10.2%}  {name}" for name, error in figures["worst"].items()]
    heading = f"The relative error of the quantised weights is {figures['relative_error']:.2%}. The worst are:"
    return "\n".join([heading, *lines])
