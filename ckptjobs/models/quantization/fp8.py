"""Block FP8, as DeepSeek and transformers store it: float8 values, and for each block a scale to multiply them by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ckptjobs.models.quantization.scheme import WHOLE_ROW, Contents, Scheme, Settings, StoredWeight, powers_of_two
from ckptjobs.tensors import casts
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import BY_NAME, FLOAT8, FLOAT32, UINT8, Array, DType
from ckptjobs.tensors.groups import Code, Scaling, grid
from ckptjobs.tensors.lazy import Lazy

SCALE = "_scale_inv"
"""What a weight's name is followed by in the name of its scales."""

_OTHER_SCALES = ("scale", "qscale_weight")
"""What DeepSeek-V4 and Mistral call the scales that lie beside a module's `weight`."""

_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers")
"""transformers reads the first, and vLLM prefers the second."""

_LARGEST = np.float32(448)
_EXPONENTS = (UINT8, BY_NAME["float8_e8m0fnu"])


@dataclass(frozen=True)
class BlockFp8(Scheme):
    """With the arithmetic of transformers' quantiser."""

    group: Shape = (128, 128)
    stored_as: DType = FLOAT32
    rounds_scales_up: bool = False
    """To powers of two. Scales that are stored as exponents always are."""
    other_name: str | None = None
    """One of `_OTHER_SCALES`."""

    code = Code.E4M3
    codes_dtype = FLOAT8
    stacks_experts = True

    def names(self, weight: str) -> tuple[str, ...]:
        return weight, weight.removesuffix("weight") + self.other_name if self.other_name else weight + SCALE

    def scales_dtype(self, weight: DType) -> DType:
        return self.stored_as

    def scales(self, peaks: Array, weight: DType, global_scale: float) -> tuple[Array, Scaling]:
        """A block's largest value maps to float8's, and zeros get scale 1."""
        with np.errstate(over="ignore"):  # a reciprocal and a product, as torch divides a number by a tensor
            multipliers = np.minimum(1 / np.where(peaks > 0, peaks, _LARGEST) * _LARGEST, np.float32(2**126))
        multipliers = np.where(peaks > 0, multipliers, np.float32(1))
        scales = 1 / multipliers
        if self.rounds_scales_up or self.stored_as in _EXPONENTS:
            scales = np.exp2(np.ceil(np.log2(scales)))
            multipliers = 1 / scales
        elif self.stored_as is not FLOAT32:
            scales = casts.rounded(scales, self.stored_as)
            multipliers = 1 / scales
        if self.stored_as in _EXPONENTS:
            return (np.log2(scales) + 127).astype(np.uint8), Scaling(scales, multipliers)
        return casts.narrowed(scales, self.stored_as), Scaling(scales, multipliers)

    def scale_values(self, bits: Array, dtype: DType, global_scale: float) -> Array:
        return powers_of_two(bits) if dtype is UINT8 else bits.view(dtype.numeric).astype(np.float32)

    def settings(self) -> Settings:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self.group),
        }

    def ignoring(self, settings: Settings, modules: Sequence[str]) -> Settings:
        return settings | {key: list(dict.fromkeys([*(settings.get(key) or ()), *modules])) for key in _IGNORE_KEYS}


def scale_names(tensors: Mapping[str, Lazy]) -> dict[str, str]:
    """Each weight that has block scales -> their name. Beside a weight of 16 bits, a `scale` is something else."""
    found = {}
    for name in tensors:
        if name.endswith(SCALE) and name.removesuffix(SCALE) in tensors:
            found[name.removesuffix(SCALE)] = name
        elif name.endswith(_OTHER_SCALES):
            module, _, last = name.rpartition(".")
            weight = tensors.get(f"{module}.weight")
            if last in _OTHER_SCALES and weight is not None and weight.dtype.size == 1:
                found.setdefault(f"{module}.weight", name)
    return found


def contents(tensors: Mapping[str, Lazy], settings: Settings) -> Contents:
    block, scaled = settings.get("weight_block_size"), scale_names(tensors)
    is_block = isinstance(block, list) and [type(size) is int and size > 0 for size in block] == [True, True]
    small = [name for name, t in tensors.items() if t.dtype.name.startswith("float8") and t.dtype not in _EXPONENTS]
    weights, unreadable = {}, dict.fromkeys(scaled.keys() - small, "have scales, but are not FP8")
    for name in small:
        weight, scales = tensors[name], tensors.get(scaled.get(name, ""))
        if scales is None:
            unreadable[name] = "are quantised to FP8, but lack block scales"
        elif weight.dtype is not FLOAT8:
            unreadable[name] = f"are {weight.dtype}, and not {FLOAT8}"
        elif not (block and is_block):
            unreadable[name] = f"are in blocks, but the config's weight_block_size is {block!s:.50}, and not two sizes"
        elif weight.ndim < 2 or scales.shape != grid(weight.shape, block):
            unreadable[name] = f"have scales that do not fit the config's weight_block_size, {block}"
        else:
            other_name = None if scaled[name].endswith(SCALE) else scaled[name].rpartition(".")[2]
            group = tuple(min(side, WHOLE_ROW) for side in block)
            scheme = BlockFp8(group, scales.dtype, settings.get("scale_fmt") == "ue8m0", other_name)
            weights[name] = StoredWeight(scheme, weight.shape)
    return Contents(weights, unreadable)
