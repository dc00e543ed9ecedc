import argparse

import numpy as np
import torch

from ckptjobs.tensors.reader import Reader
from tests.helpers import assert_same_bits


def as_torch(tensors):
    with Reader() as reader:
        return {
            name: torch.from_numpy(t.read(reader)).view(getattr(torch, t.dtype.name)) for name, t in tensors.items()
        }


def assert_same_trees(got, want, where=""):
    assert type(got) is type(want), where
    if isinstance(want, torch.Tensor):
        assert_same_bits(got, want, where)
        assert got.requires_grad == want.requires_grad, where
    elif isinstance(want, argparse.Namespace):
        assert_same_trees(vars(got), vars(want), where)
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            assert_same_trees(got[key], want[key], f"{where}/{key}")
    elif isinstance(want, list | tuple):
        assert_same_trees(dict(enumerate(got)), dict(enumerate(want)), where)
    else:
        assert np.array_equal(got, want), where
