"""What all compressed-tensors schemes share: the names of their tensors, and their config."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ckptjobs.models.quantization.scheme import WHOLE_ROW, Scheme, Settings
from ckptjobs.tensors import casts
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from ckptjobs.tensors.groups import Scaling

METHOD = "compressed-tensors"
EPSILON = {BFLOAT16: 2.0**-7, FLOAT16: 2.0**-10, FLOAT32: 2.0**-23}


@dataclass(frozen=True)
class CompressedTensors(Scheme):
    format: ClassVar[str]
    type: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """What follows the weight's name in those of its tensors."""

    def names(self, weight: str) -> tuple[str, ...]:
        return tuple(weight + suffix for suffix in self.suffixes)

    def weight_arguments(self) -> dict[str, Any]:
        arguments = {"num_bits": self.code.bits, "type": self.type, "symmetric": True, "dynamic": False}
        if self.group == (1, WHOLE_ROW):
            return arguments | {"strategy": "channel"}
        if self.group[0] > 1:
            return arguments | {"strategy": "block", "block_structure": list(self.group)}
        return arguments | {"strategy": "group", "group_size": self.group[1]}

    def activation_arguments(self) -> dict[str, Any] | None:
        return None

    def settings(self) -> Settings:
        group = {
            "targets": ["Linear"],
            "format": self.format,
            "weights": self.weight_arguments(),
            "input_activations": self.activation_arguments(),
            "output_activations": None,
        }
        return {
            "quant_method": METHOD,
            "quantization_status": "compressed",
            "format": self.format,
            "config_groups": {"group_0": group},
            "kv_cache_scheme": None,
        }

    def ignoring(self, settings: Settings, modules: Sequence[str]) -> Settings:
        return settings | {"ignore": list(dict.fromkeys([*(settings.get("ignore") or ()), *modules]))}


@dataclass(frozen=True)
class ScaledInOwnDtype(CompressedTensors):
    """The scales have the weight's dtype, and each step is rounded to that."""

    @property
    @abstractmethod
    def half_range(self) -> float:
        """Half the distance from the lowest code to the highest."""

    def scales_dtype(self, weight: DType) -> DType:
        return weight

    def scales(self, peaks: Array, weight: DType, global_scale: float) -> tuple[Array, Scaling]:
        scales = casts.rounded(peaks / np.float32(self.half_range), weight)
        scales[scales == 0] = EPSILON[weight]
        return casts.narrowed(scales, weight), Scaling(scales, rounding=weight)

    def scale_values(self, bits: Array, dtype: DType, global_scale: float) -> Array:
        return casts.widened(bits, dtype)
