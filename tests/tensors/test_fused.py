"""Each way of running the arithmetic gives torch's bits: both widths of compiled loop, and numpy."""

from math import prod

import numpy as np
import pytest
import torch

from ckptjobs.models import lora
from ckptjobs.models.quantization import decoder, fp8, glm, registry
from ckptjobs.models.quantization.encoder import encoders
from ckptjobs.tensors import dtypes, fused, groups
from ckptjobs.tensors.groups import Code
from ckptjobs.tensors.lazy import Held, assign
from ckptjobs.tensors.reader import Reader
from tests.tensors.test_casts import NAMES, every_kind, in_torch


@pytest.fixture(autouse=True, params=["widest", "avx2", "numpy"])
def way(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(fused, "compiled", False)
    elif not fused.compiled:
        pytest.skip("the loops are not compiled")
    elif request.param == "avx2":
        fused._loops.allow_avx512(False)
        request.addfinalizer(lambda: fused._loops.allow_avx512(True))


def held(tensor):
    dtype = dtypes.BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    return Held(tensor.view(torch.uint8).numpy().view(dtype.raw), dtype)


def decoded(stored, config, dtype):
    return decoder.dequantized(stored, registry.contents(stored, config), dtype)["w"]


def assert_holds(tensor, want, start=None):
    """From `start` on, in a buffer that begins at an odd byte, and in one whose columns lie together."""
    start = start or (0,) * want.ndim
    want = held(want[tuple(slice(first, None) for first in start)].contiguous())
    assert tensor.dtype is want.dtype
    for order in "CF":
        out = np.ndarray(want.shape, want.dtype.raw, np.zeros(want.nbytes + 1, np.uint8), 1, order=order)
        with Reader() as reader, np.errstate(all="ignore"):
            tensor.fill(start, out, reader)
        assert np.array_equal(out, want.array)


@pytest.mark.parametrize("factor", [1, -0.7, 3e-5, 1e-36])
@pytest.mark.parametrize("source", NAMES[:3])
def test_every_finite_value_is_scaled_and_rounded_to_float8_as_in_torch(source, factor):
    source = dtypes.BY_NAME[source]
    bits = every_kind(source)
    bits = bits[in_torch(bits, source).isfinite().numpy()][None]
    want = (in_torch(bits, source).float() * torch.tensor(factor)).clamp(-448, 448).to(torch.float8_e4m3fn)
    factors = np.full((1, 1), factor, np.float32)
    got, _ = groups.encode(bits, source, Code.E4M3, bits.shape, groups.Scaling(1 / factors, factors))
    assert np.array_equal(got, held(want).array)


@pytest.mark.parametrize("target", NAMES[:3])
def test_every_product_is_rounded_as_in_torch(target):
    target, scales = dtypes.BY_NAME[target], every_kind(dtypes.FLOAT32).view(np.float32)
    scales = scales[np.abs(scales) <= torch.finfo(getattr(torch, target.name)).max][None]
    out = np.empty(scales.shape, target.raw)
    ones = np.full(scales.shape, 0x38, np.uint8)
    groups.decode(ones, Code.E4M3, out, target, scales, (1, 1), (0, 0))
    assert np.array_equal(out, held(torch.from_numpy(scales).to(getattr(torch, target.name))).array)


FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
WORTH = {Code.INT8: torch.arange(-128.0, 128), Code.INT4: torch.arange(-8.0, 8)}
WORTH |= dict.fromkeys([Code.E2M1, Code.E2M1_TIES_AWAY], torch.cat([FP4, -FP4]))


@pytest.mark.parametrize("code", WORTH)
@pytest.mark.parametrize("group", [(1, 16), (1, 32), (3, 50), (1, 1 << 40)])
def test_each_value_takes_the_nearest_code_and_ties_go_as_the_format_says(code, group):
    dice = torch.Generator().manual_seed(0)
    reach = 8 * (int(WORTH[code].max()) + 2)
    quotients = torch.randint(-reach, reach, (7, 608), generator=dice) / 8
    scales = torch.randint(-9, 9, groups.grid(quotients.shape, group), generator=dice).float().exp2()
    of_each = scales[torch.arange(7) // group[0]][:, torch.arange(608) // group[1]]
    weight = held(quotients * of_each)
    if code in (Code.INT8, Code.INT4):
        want = (quotients.round() - WORTH[code][0]).clamp(0, len(WORTH[code]) - 1).long()
    else:
        preferred = torch.arange(8) if code is Code.E2M1_TIES_AWAY else torch.arange(8) % 2 == 0
        want = ((quotients.abs()[..., None] - FP4).abs() - preferred / 1000).argmin(-1) + 8 * (quotients < 0)
    back = WORTH[code][want] * of_each

    got, squares = groups.encode(weight.array, weight.dtype, code, group, groups.Scaling(scales.numpy()))

    assert np.array_equal(got, want if code.bits == 8 else want[:, ::2] + 16 * want[:, 1::2])
    exact = (quotients * of_each).double()
    assert squares == pytest.approx([(exact - back).square().sum().item(), exact.square().sum().item()], 1e-4)
    out = np.empty(back.shape, np.uint32)
    groups.decode(got, code, out, dtypes.FLOAT32, scales.numpy(), group, (0, 0))
    assert np.array_equal(out, held(back).array)
    peaks = torch.max_pool2d(exact.abs()[None], (group[0], min(group[1], 608)), ceil_mode=True)[0]
    assert np.array_equal(groups.peaks(weight.array, weight.dtype, group), peaks)


@pytest.mark.parametrize("odd", [float("nan"), float("inf"), -float("inf"), 65519.0, 65520.0, -3.4e38])
@pytest.mark.parametrize("target", NAMES[:3])
@pytest.mark.parametrize("source", NAMES[:3])
def test_one_value_out_of_range_fares_as_in_torch(source, target, odd):
    weight, target = torch.ones(5, 300), dtypes.BY_NAME[target]
    weight[4, 299] = odd
    weight = weight.to(getattr(torch, source))
    bits, source, out = held(weight).array, held(weight).dtype, np.zeros((5, 300), target.raw)
    with np.errstate(all="ignore"):
        fused.add_product(bits, source, out, target, np.zeros((5, 1)), np.zeros((1, 300)))
    got = in_torch(out, target)
    torch.testing.assert_close(got, weight.to(got.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [(4, 3), (5, 10**15), (10**15, 7)])
@pytest.mark.parametrize("scale", [0.01, -146.0, 147.0, 1e36, float("inf"), float("nan")])
@pytest.mark.parametrize("target", ["float32", "bfloat16"])
def test_fp8_times_its_scale_overflows_as_in_torch(target, scale, block):
    target, bits = dtypes.BY_NAME[target], every_kind(dtypes.FLOAT8).reshape(16, 16)
    scales = np.ones([-(-16 // side) for side in block], np.float32)
    scales[1:, -1] = scale
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": list(block)}}
    of_each = torch.from_numpy(scales)[torch.arange(16) // block[0]][:, torch.arange(16) // block[1]]
    for weight in bits, np.where(bits & 0x7F == 0x7F, 0, bits):  # with its NaNs, and without
        stored = {"w": Held(weight, dtypes.FLOAT8), "w" + fp8.SCALE: Held(scales, dtypes.FLOAT32)}
        with Reader() as reader, np.errstate(all="ignore"):
            got = decoded(stored, config, target).crop((1, 2), (15, 14)).read(reader)
        want = (in_torch(weight, dtypes.FLOAT8).float() * of_each).to(getattr(torch, target.name))
        torch.testing.assert_close(in_torch(got, target), want[1:, 2:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("source", NAMES[:3])
@pytest.mark.parametrize(
    ("shape", "block"), [((1100, 2100), (128, 128)), ((3, 70, 45), (32, 16)), ((9, 600), (1, 128)), ((5, 7), (8, 8))]
)
def test_fp8_both_ways_over_ragged_blocks(shape, block, source):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(getattr(torch, source))

    def of_each(of_blocks):
        return of_blocks[..., torch.arange(shape[-2]) // block[0], :][..., torch.arange(shape[-1]) // block[1]]

    factors = 448 / torch.max_pool2d(weight.float().abs()[None], block, ceil_mode=True)[0]
    small = (weight.float() * of_each(factors)).clamp(-448, 448).to(torch.float8_e4m3fn)
    start = (*[1] * (len(shape) - 2), 3, 5)
    values, scales = encoders({"w": held(weight)}, fp8.BlockFp8(block))["w"].tensors.values()
    assert_holds(values, small, start)
    assert_holds(scales, 1 / factors)

    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": list(block)}}
    stored = {"w": held(small), "w" + fp8.SCALE: held(1 / factors)}
    back = decoded(stored, config, held(weight).dtype)
    assert_holds(back, (small.float() * of_each(1 / factors)).to(weight.dtype), start)


@pytest.mark.parametrize(("shape", "rank"), [((700, 1001), 5), ((6, 11), 1), ((38, 263), 130)])
@pytest.mark.parametrize("target", NAMES[:3])
@pytest.mark.parametrize("source", [*NAMES[:3], "float64"])
def test_a_lora_merge_gets_torchs_bits(source, target, shape, rank):
    dice = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=dice).to(getattr(torch, source))
    sides = (rank, shape[1]), (shape[0], rank)
    a, b = (torch.randint(-9999, 9999, side, generator=dice) / 4096 for side in sides)  # exact sums, in float64 alone
    merged = lora.merged(held(weight), lora.Factors(held(a), held(b), False), 0.5, False, dtypes.BY_NAME[target], "w")
    assert_holds(merged, (weight.double() + 0.5 * b.double() @ a.double()).float().to(getattr(torch, target)), (3, 7))


@pytest.mark.parametrize("bits", [8, 4])
def test_integer_steps_are_torchs_for_rows_of_any_size(bits):
    dice = torch.Generator().manual_seed(0)
    weight = (torch.randn(2200, 1002, generator=dice) * torch.logspace(-8, 4, 2200)[:, None]).half()
    top = 2 ** (bits - 1) - 1
    scale = weight.abs().amax(1) / top
    want = (weight / scale[:, None]).round().clamp(-top - 1, top).masked_fill(scale[:, None] == 0, 0).to(torch.int8)
    steps, scales = glm.quantized(held(weight), bits, "w")
    assert_holds(steps, want if bits == 8 else want[:, ::2] << 4 | want[:, 1::2] & 15, (3, 7))
    assert_holds(scales, scale)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "V16"])
@pytest.mark.parametrize("shape", [(3, 2), (31, 40), (32, 33), (256, 1024), (257, 1025), (1100, 300)])
def test_a_transposing_copy_fills_every_tile(shape, dtype):
    source = np.frombuffer(np.random.default_rng(0).bytes(prod(shape) * int(dtype[1:])), dtype).reshape(shape)
    for order, given in ("C", source.T), ("F", source):
        assign(out := np.zeros(given.shape, dtype, order), given)
        assert out.tobytes() == given.tobytes()


@pytest.mark.parametrize(
    "name", [name for name, dtype in dtypes.BY_NAME.items() if dtype.floating and hasattr(torch, name)]
)
def test_non_finite_values_are_counted_as_torch_counts_them(name):
    dtype = dtypes.BY_NAME[name]
    top = np.arange(1 << min(16, 8 * dtype.size), dtype=dtype.raw) << dtype.raw.type(max(0, 8 * dtype.size - 16))
    is_finite = torch.frombuffer(bytearray(top), dtype=getattr(torch, name)).double().isfinite().numpy()

    def count(bits):
        return fused.count_non_finite(memoryview(b"\0" + bits.tobytes())[1:], dtype)

    assert count(top) == np.count_nonzero(~is_finite) > 0
    assert count(np.tile(top[is_finite], 3)) == 0
    for last in top[~is_finite][[0, -1]]:
        assert count(np.append(np.tile(top[is_finite], 3), last)) == 1
