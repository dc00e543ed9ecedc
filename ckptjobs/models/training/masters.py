"""Float32 masters and the weights that were rounded from them."""

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.storage.location import Location
from ckptjobs.tensors.boxes import Shape, regions
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT32, Array, DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader

_AT_ONCE = 1 << 18  # values, so that the temporaries stay in the processor's cache
_SAMPLE = 64
_HALF_A_STEP = 1 << 15  # between two bfloat16 values, in the bits of a float32


def mismatch(where: Location, detail: str) -> Refusal:
    fix = (
        "The optimizer's state is not in the order that the run's settings give, or was saved wrongly. "
        "Use another save, or take the weights alone, with `convert` or with `megatron-reshard --drop-optimizer`."
    )
    return Refusal(where, f"the masters do not match the weights: {detail}", fix)


def round_to(masters: Array, weights: Array, dtype: DType) -> bool:
    """Whether each weight is the value of its dtype nearest to its master. Both are raw bits."""
    if dtype is not BFLOAT16:
        with np.errstate(over="ignore"):
            return np.array_equal(masters.view(np.float32).astype(dtype.numeric, copy=False).view(dtype.raw), weights)
    # A tie may go either way: torch rounds it to even, and Transformer Engine away from zero.
    distance = np.array(weights, np.uint32, ndmin=1)
    distance <<= 16
    distance -= masters
    signed = distance.view(np.int32)
    return bool(signed.min() >= -_HALF_A_STEP and signed.max() <= _HALF_A_STEP)


class Proven(Lazy):
    """A master that is compared with its weight wherever it is read, so no part of it reaches a file unchecked."""

    __slots__ = ("master", "name", "weight", "where")

    def __init__(self, master: Lazy, weight: Lazy, name: str, where: Location) -> None:
        self.master, self.weight, self.name, self.where = master, weight, name, where
        self.dtype, self.shape = FLOAT32, master.shape

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        self.master.fill(start, out, reader)
        weights = self.weight.crop(start, out.shape).read(reader)
        for corner, shape in regions(out.shape, _AT_ONCE):
            piece = tuple(slice(first, first + size) for first, size in zip(corner, shape, strict=True))
            if not round_to(out[piece], weights[piece], self.weight.dtype):
                raise mismatch(self.where, f"that of {self.name} does not round to its {self.weight.dtype} weight")


class FromRemainders(Lazy):
    """A master of which Transformer Engine saved only the signed distance, in bits, from its bfloat16 weight."""

    __slots__ = ("name", "remainders", "weight", "where")

    def __init__(self, remainders: Lazy, weight: Lazy, name: str, where: Location) -> None:
        self.remainders, self.weight, self.name, self.where = remainders, weight, name, where
        self.dtype, self.shape = FLOAT32, remainders.shape

    def fill(self, start: Shape, out: Array, reader: Reader) -> None:
        saved = self.remainders.crop(start, out.shape).values(reader)
        with np.errstate(invalid="ignore"):
            remainders = saved.astype(np.int16, copy=False)
        if remainders is not saved and not np.array_equal(remainders, saved):
            raise mismatch(self.where, f"that of {self.name} is no 16-bit remainder, as others are")
        out[...] = self.weight.crop(start, out.shape).read(reader)
        out <<= 16
        signed = out.view(np.int32)
        signed += remainders


def _last_values(tensor: Lazy) -> Lazy:
    shape = (
        (*[1] * (tensor.ndim - 1), min(tensor.shape[-1], _SAMPLE)) if tensor.ndim and tensor.nbytes else tensor.shape
    )
    return tensor.crop(tuple(size - part for size, part in zip(tensor.shape, shape, strict=True)), shape)


def sample(master: Lazy, weight: Lazy, name: str, where: Location) -> None:
    """Refuse a master whose last few values do not round to the weight's."""
    if master.shape == weight.shape and master.dtype is FLOAT32:
        with Reader(finishing=False) as reader:
            _last_values(Proven(master, weight, name, where)).read(reader)


def are_whole(tensor: Lazy) -> bool:
    """Whether its last few values are whole numbers, and not just the zeros and ones that parameters start from."""
    with Reader(finishing=False) as reader:
        values = _last_values(tensor).values(reader).astype(np.float32)
    return bool(np.array_equal(values, np.round(values)) and np.abs(values).max(initial=0) > 1)
