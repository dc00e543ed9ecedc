"""Muon makes each matrix's update orthogonal as a whole. So its state moves only where no matrix is joined or cut."""

from collections.abc import Iterable

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.models.training.adam import WEIGHTS_ALONE, Optimizer
from ckptjobs.storage.location import Location


def require_same_matrices(optimizer: Optimizer, names: Iterable[str], where: Location | str) -> None:
    """`names` are the target's parameters, to which the optimizer has been rearranged."""
    changed = []
    for name in sorted(names, key=natural) if optimizer.has_muon else ():
        parts = optimizer.parameters_in(name)
        if not any(part.group.muon for part in parts):
            continue
        if len(parts) > 1:
            changed.append(f"{some((part.name for part in parts), 3)} would be joined into {name}")
        elif parts[0].shape != optimizer.membership[name].shape:
            changed.append(f"{parts[0].name} would be cut or reshaped into {name}")
    if changed:
        cause = (
            "its optimizer is Muon, which makes the update of each whole matrix orthogonal, so its steps would change: "
            f"{'; '.join(changed[:2])}{f'; and {len(changed) - 2} more' if changed[2:] else ''}"
        )
        raise Refusal(where, cause, f"Resume in its own trainer, which loads it at any size. Or: {WEIGHTS_ALONE}")


def require_none(optimizer: Optimizer, target: str, where: Location | str) -> None:
    if optimizer.has_muon:
        cause = f"its optimizer is Muon, and {target} has a Muon of its own, whose state we do not write"
        raise Refusal(where, cause, f"Pass --to dcp. Or: {WEIGHTS_ALONE}")
