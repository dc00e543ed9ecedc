"""What quantising has cost: the size of the error beside that of the weights, in the Frobenius norm."""

from math import fsum, sqrt

from ckptjobs.core.errors import natural
from ckptjobs.engine.plan import Figures, Measurement

_WORST = 5


def _relative(errors: float, values: float) -> float:
    return float(f"{sqrt(errors / values):.4g}") if values else 0.0


def measurement(squares: Figures) -> Measurement:
    """`squares` are each weight's sums of squared errors and of squared values."""
    each = {name: _relative(*sums) for name, sums in squares.items()}
    worst = {name: each[name] for name in sorted(each, key=lambda name: (-each[name], natural(name)))[:_WORST]}
    overall = _relative(*map(fsum, zip(*squares.values(), strict=True)))
    heading = f"The relative error of the quantised weights is {overall:.2%}. The worst are:"
    text = "\n".join([heading, *(f"{error:>10.2%}  {name}" for name, error in worst.items())])
    return Measurement({"quantization": {"relative_error": overall, "worst": worst}}, text)
