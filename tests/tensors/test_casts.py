"""The vectorised casts against torch, on every narrow value and on each kind of rounding of float32."""

import numpy as np
import pytest
import torch

from ckptjobs.tensors import casts, dtypes
from ckptjobs.tensors.read_cache import ReadCache

NAMES = ("float32", "bfloat16", "float16", "float8_e4m3fn")
_LOW_HALVES = (0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x6000, 0x7FFF, 0x8000, 0x8001, 0xFFFF)


def every_kind(dtype):
    if dtype.size < 4:
        return np.arange(1 << 8 * dtype.size, dtype=dtype.raw)
    return (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.array(_LOW_HALVES, np.uint32)).ravel()


def in_torch(bits, dtype):
    return torch.from_numpy(bits.view(np.uint8).copy()).view(getattr(torch, dtype.name))


@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("source", NAMES)
def test_values_in_range_get_torchs_bits(source, target):
    source, target = dtypes.BY_NAME[source], dtypes.BY_NAME[target]
    bits = every_kind(source)
    bits = bits[(in_torch(bits, source).float().abs() < torch.finfo(getattr(torch, target.name)).max).numpy()]
    out = np.empty(bits.shape, target.raw)
    assert casts.convert(bits, source, target, out) is (source is not target)
    want = in_torch(bits, source).to(getattr(torch, target.name))
    assert torch.equal(in_torch(out, target).view(torch.uint8), want.view(torch.uint8))


@pytest.mark.parametrize("target", NAMES[:3])
@pytest.mark.parametrize("source", NAMES[:3])
def test_no_nan_or_infinity_turns_into_a_number(source, target):
    source, target = dtypes.BY_NAME[source], dtypes.BY_NAME[target]
    bits = every_kind(source)
    want = in_torch(bits, source).to(getattr(torch, target.name)).float()
    for odd in np.array_split(np.flatnonzero(~want.isfinite().numpy()), 50):
        out = np.empty(odd.shape, target.raw)
        assert not casts.convert(bits[odd], source, target, out)
        torch.testing.assert_close(in_torch(out, target).float(), want[odd], rtol=0, atol=0, equal_nan=True)


def test_float8_saturates_as_a_clamp_before_the_cast_does():
    values = np.linspace(-600, 600, 4801, dtype=np.float32)
    want = torch.from_numpy(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert np.array_equal(casts.convert_in_range(values, dtypes.FLOAT8).view(np.uint8), want.numpy())


def test_int8_is_rounded_to_even_and_clipped():
    values = np.arange(-600, 600, dtype=np.float32) / 4
    assert np.array_equal(casts.to_int8(values), torch.from_numpy(values).round().clamp(-128, 127).numpy())


@pytest.mark.parametrize("name", NAMES[:3])
def test_widening_keeps_every_value_and_a_peak_is_the_largest_magnitude(name):
    dtype = dtypes.BY_NAME[name]
    bits = every_kind(dtype)
    for rows in bits.reshape(-1, 4), np.random.default_rng(0).permutation(bits).reshape(-1, 4):
        want = in_torch(rows, dtype).float()
        for given, values in (rows, want), (casts.peaks(rows, dtype, 1), want.abs().amax(1)):
            got = torch.from_numpy(casts.widened(given, dtype))
            torch.testing.assert_close(got, values, rtol=0, atol=0, equal_nan=True)


def test_a_bands_pages_are_used_again_only_once_no_view_of_them_is_left():
    shelf = ReadCache()
    view = shelf.pages(64).view("u2").reshape(4, 8).T
    address, other = view.ctypes.data, shelf.pages(64)
    assert other.ctypes.data != address
    del view
    assert shelf.pages(128).ctypes.data == address
