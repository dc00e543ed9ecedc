"""FP8 weights with a scale for each row or each block. A server quantises the activations as they come."""

from dataclasses import dataclass
from typing import Any

from ckptjobs.models.quantization.compressed_tensors.base import ScaledInOwnDtype
from ckptjobs.models.quantization.scheme import WHOLE_ROW
from ckptjobs.tensors.dtypes import FLOAT8
from ckptjobs.tensors.groups import Code


@dataclass(frozen=True)
class Float8(ScaledInOwnDtype):
    format = "float-quantized"
    type = "float"
    suffixes = ("", "_scale")
    code = Code.E4M3
    codes_dtype = FLOAT8

    @property
    def half_range(self) -> float:
        return 448

    def activation_arguments(self) -> dict[str, Any]:
        arguments = {"num_bits": 8, "type": self.type, "symmetric": True, "dynamic": True}
        if self.group[1] == WHOLE_ROW:
            return arguments | {"strategy": "token"}
        return arguments | {"strategy": "group", "group_size": self.group[1]}
