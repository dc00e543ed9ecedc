import itertools

import pytest
import torch

from ckptjobs.tensors import dtypes
from ckptjobs.tensors.lazy import Held
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import cast
from tests.helpers import assert_same_bits, bits


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(["float16", "bfloat16", "float32"], 2)))
def test_a_cast_gives_the_bits_of_torch_for_every_kind_of_value(source, target):
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if source == "float32":  # each high half, with low halves at, below and above a tie
        patterns = (patterns[:, None] << 16 | torch.tensor([0, 0x0FFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001])).int()
    values = (patterns if source == "float32" else patterns.short()).view(getattr(torch, source)).flatten()
    want = values.to(getattr(torch, target))
    usable = ~values.isnan() & (values.isinf() == want.isinf())
    held = Held(bits(values[usable]).numpy().view(dtypes.BY_NAME[source].raw), dtypes.BY_NAME[source])

    with Reader() as reader:
        got = cast(held, dtypes.BY_NAME[target], "t").read(reader)

    assert_same_bits(torch.from_numpy(got).view(want.dtype), want[usable])
