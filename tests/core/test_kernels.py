"""The vectorised casts against torch, on every narrow value and on each kind of rounding of float32."""

from math import prod

import numpy as np
import pytest
import torch

from ckptjobs.core import dtypes, kernels
from ckptjobs.core.lazy import Held, assign
from ckptjobs.core.reader import Reader
from ckptjobs.core.shelf import Shelf
from ckptjobs.models import fp8, lora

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
    assert kernels.convert(bits, source, target, out) is (source is not target)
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
        assert not kernels.convert(bits[odd], source, target, out)
        torch.testing.assert_close(in_torch(out, target).float(), want[odd], rtol=0, atol=0, equal_nan=True)


def test_float8_saturates_as_a_clamp_before_the_cast_does():
    values = np.linspace(-600, 600, 4801, dtype=np.float32)
    want = torch.from_numpy(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert np.array_equal(kernels.convert_in_range(values, dtypes.FLOAT8).view(np.uint8), want.numpy())


def test_int8_is_rounded_to_even_and_clipped():
    values = np.arange(-600, 600, dtype=np.float32) / 4
    assert np.array_equal(kernels.to_int8(values), torch.from_numpy(values).round().clamp(-128, 127).numpy())


@pytest.mark.parametrize("name", NAMES[:3])
def test_widening_and_magnitudes_keep_every_value(name):
    dtype = dtypes.BY_NAME[name]
    bits = every_kind(dtype)
    want = in_torch(bits, dtype).float()
    for given, values in (bits, want), (kernels.magnitudes(bits, dtype), want.abs()):
        got = torch.from_numpy(kernels.widened(given, dtype))
        torch.testing.assert_close(got, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [(4, 3), (5, 10**15)])
@pytest.mark.parametrize("scale", [0.01, -146.0, 147.0, 1e36, float("inf"), float("nan")])
@pytest.mark.parametrize("target", NAMES[:3])
def test_fp8_times_its_scale_overflows_as_in_torch(target, scale, block):
    target, bits = dtypes.BY_NAME[target], every_kind(dtypes.FLOAT8).reshape(16, 16)
    scales = np.ones([-(-16 // side) for side in block], np.float32)
    scales[1:, -1] = scale
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": list(block)}}
    of_each = torch.from_numpy(scales)[torch.arange(16) // block[0]][:, torch.arange(16) // block[1]]
    for weight in bits, np.where(bits & 0x7F == 0x7F, 0, bits):  # with its NaNs, and without
        stored = {"w": Held(weight, dtypes.FLOAT8), "w" + fp8.SCALE: Held(scales, dtypes.FLOAT32)}
        with Reader() as reader, np.errstate(all="ignore"):
            got = fp8.dequantized(stored, config, "model", target)["w"].crop((1, 2), (15, 14)).read(reader)
        want = (in_torch(weight, dtypes.FLOAT8).float() * of_each).to(getattr(torch, target.name))
        torch.testing.assert_close(in_torch(got, target), want[1:, 2:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "V16"])
@pytest.mark.parametrize("shape", [(3, 2), (256, 1024), (257, 1025), (1100, 300)])
def test_a_transposing_copy_fills_every_tile(shape, dtype):
    source = np.frombuffer(np.random.default_rng(0).bytes(prod(shape) * int(dtype[1:])), dtype).reshape(shape)
    for order, given in ("C", source.T), ("F", source):
        assign(out := np.zeros(given.shape, dtype, order), given)
        assert out.tobytes() == given.tobytes()


def test_a_bands_pages_are_used_again_only_once_no_view_of_them_is_left():
    shelf = Shelf()
    view = shelf.pages(64).view("u2").reshape(4, 8).T
    address, other = view.ctypes.data, shelf.pages(64)
    assert other.ctypes.data != address
    del view
    assert shelf.pages(128).ctypes.data == address


@pytest.mark.parametrize("target", NAMES[:3])
@pytest.mark.parametrize("source", [*NAMES[:3], "float64"])
def test_a_lora_merge_of_many_tiles_gets_torchs_bits(source, target):
    def held(tensor):
        dtype = dtypes.BY_NAME[str(tensor.dtype).removeprefix("torch.")]
        return Held(tensor.view(torch.uint8).numpy().view(dtype.raw), dtype)

    dice = torch.Generator().manual_seed(0)
    weight = torch.randn(700, 1001, generator=dice).to(getattr(torch, source))
    a, b = (torch.randint(-99, 99, shape, generator=dice) / 64 for shape in [(5, 1001), (700, 5)])  # so sums are exact
    merged = lora.merged(held(weight), lora.Factors(held(a), held(b), False), 0.5, False, dtypes.BY_NAME[target], "w")
    with Reader() as reader:
        got = merged.crop((3, 7), (697, 994)).read(reader)
    want = (weight.double() + 0.5 * b.double() @ a.double()).float().to(getattr(torch, target))
    assert torch.equal(in_torch(got, merged.dtype), want[3:, 7:])
