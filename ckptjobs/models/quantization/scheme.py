"""What a quantisation scheme must say, and what a model's quantised weights are found as."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import UINT8, Array, DType
from ckptjobs.tensors.groups import Code, Scaling
from ckptjobs.tensors.lazy import Lazy

WHOLE_ROW = 1 << 40
"""As a group's width."""

Settings = dict[str, Any]
"""A `quantization_config`."""


class Parts(NamedTuple):
    """What a weight is made of, whatever its tensors' names and layout."""

    codes: Lazy
    """A row for each row of the weight."""
    scales: Lazy
    """One for each group."""
    global_scale: Lazy | None = None


@dataclass(frozen=True)
class Scheme(ABC):
    """How one weight is stored. `encoder.py` and `decoder.py` do the reading, for every scheme."""

    group: Shape
    """The rows and columns that share a scale."""

    code: ClassVar[Code]
    codes_dtype: ClassVar[DType] = UINT8
    has_global_scale: ClassVar[bool] = False
    """A fused set shares one, which `global_scale` gives."""
    stacks_experts: ClassVar[bool] = False
    """The format has a place for a layer's experts in one tensor."""

    @abstractmethod
    def names(self, weight: str) -> tuple[str, ...]:
        """Of the tensors that stand for a weight."""

    @abstractmethod
    def scales_dtype(self, weight: DType) -> DType: ...

    @abstractmethod
    def scales(self, peaks: Array, weight: DType, global_scale: float) -> tuple[Array, Scaling]:
        """From each group's largest magnitude: the bits of the stored scales, and how its values are scaled."""

    @abstractmethod
    def scale_values(self, bits: Array, dtype: DType, global_scale: float) -> Array:
        """What the stored scales multiply the codes by, as float32."""

    def global_scale(self, peak: Array, weight: DType) -> float:
        return 1

    def as_matrices(self, weight: Lazy) -> Lazy:
        """The weight with its inputs along the last axis. Applied twice, this gives the weight again."""
        return weight

    def tensors(self, parts: Parts) -> Sequence[Lazy]:
        """In the order of `names`."""
        return [part for part in parts if part is not None]

    def parts(self, tensors: Sequence[Lazy]) -> Parts:
        """The reverse of `tensors`."""
        return Parts(*tensors)

    def settings(self) -> Settings:
        """For a model in which every linear layer has this scheme."""
        raise NotImplementedError

    def ignoring(self, settings: Settings, modules: Sequence[str]) -> Settings | None:
        """The same settings, but with these modules unquantised. None if they cannot say that."""
        return None


class StoredWeight(NamedTuple):
    scheme: Scheme
    shape: Shape
    """Unquantised."""


@dataclass(frozen=True)
class Contents:
    """A model's quantised weights, by their unquantised names."""

    weights: Mapping[str, StoredWeight] = field(default_factory=dict)
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """What is quantised in a way that we cannot undo -> a phrase that says why, such as "lack their scales"."""

    def tensor_names(self) -> set[str]:
        return {part for name, weight in self.weights.items() for part in weight.scheme.names(name)}


def shape_of(parts: Parts, scheme: Scheme) -> Shape:
    """Of the matrices that these stand for."""
    *rows, words = parts.codes.shape
    return (*rows, words * parts.codes.dtype.size * 8 // scheme.code.bits)


def powers_of_two(exponents: Array) -> Array:
    """What the bytes of an MX scale stand for, as float32. 255 is infinite."""
    bits: Array = np.maximum(exponents.astype(np.uint32) << 23, np.uint32(1 << 22))  # 2 ** -127 is subnormal
    return bits.view(np.float32)
