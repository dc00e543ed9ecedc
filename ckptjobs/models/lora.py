"""peft's LoRA weights: told apart from the base model's, merged into them, or named as an adapter's file has them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ckptjobs.core.dtypes import Array
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.lazy import Computed, Lazy, Shape
from ckptjobs.core.reader import Reader

_FACTOR = re.compile(
    r"(?P<module>.+)\.(?P<kind>lora_(?:embedding_)?)(?P<side>[AB])(?:\.(?P<adapter>[^.]+))??(?:\.weight)?"
)
_RETRAINED = re.compile(r"(?P<module>.+)\.modules_to_save\.(?P<adapter>[^.]+)\.(?P<rest>.+)")
_BASE = re.compile(r"\.(base_layer|original_module)(?=\.)")


@dataclass(frozen=True)
class Factors:
    a: Lazy
    b: Lazy
    embedding: bool

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass
class Adapted:
    base: dict[str, Lazy] = field(default_factory=dict)
    factors: dict[str, Factors] = field(default_factory=dict)
    """By the name of the module that they adapt."""
    retrained: dict[str, Lazy] = field(default_factory=dict)
    """Tensors of the modules that were trained whole beside the adapter, under the base model's names."""
    retrained_modules: set[str] = field(default_factory=set)


def found_in(names: Iterable[str]) -> list[str]:
    return [name for name in names if re.search(r"(^|\.)lora_", name)]


def split(tensors: Mapping[str, Lazy], where: Path) -> Adapted:
    result = Adapted()
    sides: dict[tuple[str, str], dict[str, Lazy]] = {}
    adapters, unknown = set(), []
    for name, tensor in tensors.items():
        if factor := _FACTOR.fullmatch(name):
            adapters.add(factor["adapter"])
            sides.setdefault((factor["module"], factor["kind"]), {})[factor["side"]] = tensor
        elif whole := _RETRAINED.fullmatch(name):
            adapters.add(whole["adapter"])
            result.retrained[f"{whole['module']}.{whole['rest']}"] = tensor
            result.retrained_modules.add(whole["module"])
        elif found_in([name]):
            unknown.append(name)
        else:
            result.base[_BASE.sub("", name)] = tensor
    fix = "Merge or save the adapter with peft."
    if len(adapters) > 1:
        raise Refusal(where, f"it holds several LoRA adapters: {some(sorted(map(str, adapters)))}", fix)
    for (module, kind), pair in sides.items():
        if len(pair) == 2 and pair["A"].ndim == pair["B"].ndim == 2 and pair["A"].shape[0] == pair["B"].shape[1] > 0:
            result.factors[module] = Factors(pair["A"], pair["B"], "embedding" in kind)
        else:
            unknown.append(module)
    if unknown:
        raise Refusal(where, f"this is not plain LoRA on matrices (DoRA, say): {some(unknown)}", fix)
    return result


def merged(weight: Lazy, factors: Factors, scale: float, transposed: bool, where: str) -> Lazy:
    """weight + scale * B A, summed in float64 and rounded to the weight's dtype. `transposed` weights are [in, out]."""
    left, right = (factors.a.permute(1, 0), factors.b.permute(1, 0)) if transposed else (factors.b, factors.a)
    if weight.shape != (left.shape[0], right.shape[1]) or not weight.dtype.floating or weight.dtype.size < 2:
        cause = f"LoRA factors of {factors.a} and {factors.b} cannot be added to {weight}"
        raise Refusal(where, cause, "Use --lora adapter.")

    def compute(start: Shape, shape: Shape, reader: Reader) -> Array:
        rows = left.narrow(0, start[0], shape[0]).values(reader).astype(np.float64)
        total: Array = (rows * scale) @ right.narrow(1, start[1], shape[1]).values(reader).astype(np.float64)
        total += weight.crop(start, shape).values(reader).astype(np.float64)
        return total.astype(weight.dtype.numeric)

    return Computed(weight.dtype, weight.shape, compute)


def adapter_tensors(adapted: Adapted) -> dict[str, Lazy]:
    tensors = dict(adapted.retrained)
    for module, factors in adapted.factors.items():
        form = "{}.lora_embedding_{}" if factors.embedding else "{}.lora_{}.weight"
        tensors |= {form.format(module, "A"): factors.a, form.format(module, "B"): factors.b}
    return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
