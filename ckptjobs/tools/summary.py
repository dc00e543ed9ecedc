"""`diff --summary`: how far training has moved each layer and each kind of module."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from ckptjobs.core.errors import natural, some
from ckptjobs.tensors.boxes import regions
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader

_AT_ONCE = 1 << 18  # values, which take 2 MiB as float64
_IN_LAYER = re.compile(r"(.*?\.[0-9]+)\.(.+)")


@dataclass(frozen=True)
class Change:
    name: str
    norm: float
    """Of A."""
    difference: float
    """The norm of B minus A."""

    @property
    def layer(self) -> str | None:
        found = _IN_LAYER.fullmatch(self.name)
        return found[1] if found else None

    @property
    def module(self) -> str:
        """Experts count as one kind, and so do a module's weight and bias."""
        found = _IN_LAYER.fullmatch(self.name)
        inside = re.sub(r"(?<=\.)[0-9]+(?=\.)", "*", found[2]) if found else self.name
        return re.sub(r"\.(weight|bias)(?=$|:)", "", inside)


def measure(name: str, one: Lazy, other: Lazy, reader: Reader) -> Change:
    """In float64, as squares of small differences underflow in float32."""
    of_one = of_difference = 0.0
    for start, shape in regions(one.shape, _AT_ONCE):
        a, b = (tensor.crop(start, shape).values(reader).reshape(-1) for tensor in (one, other))
        with np.errstate(all="ignore"):
            wide = a.astype(np.result_type(a.dtype, np.float64) if a.dtype.kind == "c" else np.float64)
            of_one += float(np.vdot(wide, wide).real)
            np.subtract(b, wide, out=wide, dtype=wide.dtype)
            of_difference += float(np.vdot(wide, wide).real)
    return Change(name, math.sqrt(of_one), math.sqrt(of_difference))


def relative(changes: Iterable[Change]) -> float:
    """Infinite where A is all zeros and B is not, and NaN where either has a NaN."""
    listed = list(changes)
    norm, difference = (math.hypot(*(getattr(one, field) for one in listed)) for field in ("norm", "difference"))
    return difference / norm if norm else math.inf if difference else 0.0


def grouped(changes: Iterable[Change], key: Callable[[Change], str | None]) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        if (name := key(change)) is not None:
            groups[name].append(change)
    return {name: groups[name] for name in sorted(groups, key=natural)}


def _unmoved(changes: Sequence[Change]) -> list[str]:
    """Whole layers, then whole kinds of module, then the other tensors."""
    names, left = [], [change for change in changes if change.difference == 0]
    for key in map(attrgetter, ("layer", "module")):
        still = [name for name, group in grouped(changes, key).items() if all(c.difference == 0 for c in group)]
        names += [name for name in still if any(key(change) == name for change in left)]
        left = [change for change in left if key(change) not in still]
    return names + [change.name for change in left]


def figures(changes: Sequence[Change]) -> dict[str, Any]:
    """As JSON values, in which a figure that is not finite is null."""

    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    def by(key: Callable[[Change], str | None]) -> dict[str, float | None]:
        return {name: number(relative(group)) for name, group in grouped(changes, key).items()}

    rows = [asdict(change) | {"change": relative([change])} for change in changes]
    return {
        "change": number(relative(changes)),
        "layers": by(lambda change: change.layer),
        "modules": by(lambda change: change.module),
        "unmoved": _unmoved(changes),
        "by_tensor": [{key: value if key == "name" else number(value) for key, value in row.items()} for row in rows],
    }


def lines(found: dict[str, Any]) -> list[str]:
    def shown(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.2e}" if value else "0"

    result = [f"relative change, |B - A| / |A|: {shown(found['change'])} over {len(found['by_tensor'])} tensors"]
    for title, key in (("by layer", "layers"), ("by module", "modules")):
        width = max(map(len, found[key]), default=0)
        rows = [f"  {name:{width}}  {shown(value)}" for name, value in found[key].items()]
        result += [f"{title}:", *rows] if rows else []
    return [*result, f"did not move: {some(found['unmoved'], 20)}" if found["unmoved"] else "every tensor moved"]
