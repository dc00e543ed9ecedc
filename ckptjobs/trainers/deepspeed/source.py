"""What the two forms of a save with masters have in common: ZeRO's rank files, and a universal checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import cast

MASTER = "fp32"

_SAMPLE = 64


class OptimizerSource(ABC):
    """The optimizer holds one flat buffer for each entry of the model file's `param_shapes`."""

    @abstractmethod
    def tensors(self, slot: str) -> dict[str, Lazy]:
        """Each trained parameter's `MASTER`, `exp_avg` or `exp_avg_sq`, in its shape."""

    @abstractmethod
    def torch_state_dict(self) -> Mapping[Any, Any]:
        """That of the torch optimizer on rank 0, whose parameters are the flat buffers."""

    @abstractmethod
    def steps(self) -> list[object]:
        """Each count of steps that the optimizer has saved."""

    @abstractmethod
    def size(self) -> int:
        """The bytes of its files."""


def is_master_of(master: Lazy, weight: Lazy, part: range) -> bool:
    """Whether most of a few values from this part round to the weight's, as they do within one save."""
    if master.shape != weight.shape or not weight.dtype.floating:
        return False
    count = min(len(part), _SAMPLE)
    first = part.start + (len(part) - count) // 2

    def sample(tensor: Lazy) -> Lazy:
        return tensor.reshape(tensor.nbytes // tensor.dtype.size).narrow(0, first, count)

    with Reader(finishing=False) as reader:
        rounded = cast(sample(master), weight.dtype, "", check=False).read(reader)
        return 2 * int(np.count_nonzero(rounded == sample(weight).read(reader))) >= count
