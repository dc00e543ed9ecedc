"""Dtypes and quantisation of a Hugging Face model's tensors: casts, block FP8, and values taken from the origin."""

from collections.abc import Collection

from ckptjobs.core import dtypes
from ckptjobs.core.dtypes import FLOAT32, DType
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.values import cast
from ckptjobs.models import fp8, mxfp4
from ckptjobs.trainers.huggingface.config import held_dtypes, stated_dtype
from ckptjobs.trainers.huggingface.folder import Model
from ckptjobs.trainers.huggingface.origin import Origin, module_of
from ckptjobs.trainers.state import Tensors

_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")
_UNQUANTISED = "Use the model's unquantised weights."


def _is_plain_float(tensor: Lazy) -> bool:
    return tensor.dtype.floating and tensor.dtype.size > 1


def main_dtype(origin: Origin) -> DType | None:
    return stated_dtype(origin.config) or next(iter(held_dtypes(origin.headers)), None)


def _kept_in_float32(origin: Origin, dtype: DType) -> set[str]:
    """What a 16-bit origin holds in float32, such as a router's bias. Of any other origin, transformers knows that."""
    if any(held.size < 4 for held in held_dtypes(origin.headers)[:1]):
        return {name for name, tensor in origin.headers.items() if tensor.dtype is FLOAT32}
    if origin.is_plain:
        return set()
    if origin.architecture is None:
        origin.warn_unchecked("whether any weights must stay float32")
        return set()
    return origin.architecture.kept_in_float32(dtype)


def _dtype_in_origin(name: str, origin: Origin) -> DType:
    stored = origin.headers.get(name)
    if stored is not None and _is_plain_float(stored):
        return stored.dtype
    stated = stated_dtype(origin.config)
    if stated is None:
        raise Refusal(origin.name, f"it gives no dtype for {name}", "Name the dtype, as in --dtype bfloat16.")
    return stated


def with_dtype(tensors: Tensors, origin: Origin, choice: str | None) -> Tensors:
    """`choice` is a dtype's name, or `origin` for each tensor's dtype there. Integers and scales are never cast."""
    if choice is None:
        return tensors
    wanted = main_dtype(origin) if choice == "origin" else dtypes.BY_NAME[choice]
    narrows = wanted is not None and wanted.size < 4 and any(tensor.dtype is FLOAT32 for tensor in tensors.values())
    kept = _kept_in_float32(origin, wanted) if wanted and narrows else set()
    result = dict(tensors)
    for name, tensor in tensors.items():
        stays = tensor.dtype is FLOAT32 and (name in kept or name.endswith(_ROUTER_BIASES))
        if _is_plain_float(tensor) and not (stays or name in origin.packed or name.endswith(fp8.SCALE)):
            dtype = _dtype_in_origin(name, origin) if choice == "origin" else dtypes.BY_NAME[choice]
            result[name] = cast(tensor, dtype, name)
    return result


def dequantized(tensors: Tensors, model: Model, dtype: DType = dtypes.BFLOAT16) -> Tensors:
    """Tensors of this model, without its quantisation."""
    settings = model.config.get("quantization_config")
    if isinstance(settings, dict) and settings.get("quant_method") == "mxfp4":
        return mxfp4.dequantized(tensors, model.name, dtype)
    if settings and fp8.block_of(model.config, model.name) is None:
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        raise Refusal(
            model.name, f"it is quantised by {method!s:.50}, and only block FP8 and MXFP4 can be undone", _UNQUANTISED
        )
    return fp8.dequantized(tensors, model.config, model.name, dtype)


def quantized_like(tensors: Tensors, origin: Origin) -> Tensors:
    block = fp8.block_of(origin.config, origin.name)
    scales = {name.removesuffix(fp8.SCALE): t for name, t in origin.headers.items() if name.endswith(fp8.SCALE)}
    if block is None or not scales:
        fix = "Leave out --quantize-like-origin, or name an FP8 origin with its weights."
        raise Refusal(origin.name, "it has no block-FP8 weights to take the layout from", fix)
    powers_of_two = origin.config["quantization_config"].get("scale_fmt") == "ue8m0"
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name in scales and tensor.dtype.size > 1 and tensor.ndim > 1:
            result[name], result[name + fp8.SCALE] = fp8.quantized(tensor, block, scales[name].dtype, powers_of_two)
    return result


def _is_quantized(name: str, tensor: Lazy) -> bool:
    return name.endswith("weight") and tensor.ndim > 1 and not _is_plain_float(tensor)


def require_scales(tensors: Tensors, origin: Origin, where: object) -> None:
    """Quantised values mean nothing without their scales, and the output is about to say that it has none."""
    if not origin.model.quantized:
        return
    if bare := [name for name, t in tensors.items() if _is_quantized(name, t) and name + fp8.SCALE not in tensors]:
        cause = f"these weights are quantised, and their scales are missing: {some(sorted(bare, key=natural))}"
        raise Refusal(str(where), cause, _UNQUANTISED)


def from_origin(names: Collection[str], origin: Origin, dtype: DType | None) -> Tensors:
    """The origin's own tensors. Block FP8 becomes `dtype`. With None, all quantised tensors stay as they are."""
    stored = origin.model.require_tensors("--fill-from-origin needs them")
    quantized = [
        name
        for name in names
        if name + fp8.SCALE not in stored
        and (_is_quantized(name, stored[name]) if name in stored else module_of(name) in origin.packed_modules)
    ]
    is_carried = dtype is None and not origin.packed.isdisjoint(names)
    if quantized and not is_carried:
        cause = f"it holds these tensors quantised, and only block FP8 can fill a model: {some(quantized)}"
        raise Refusal(origin.name, cause, "Name the unquantised model as the origin.")
    if absent := [name for name in names if name not in stored]:
        raise Refusal(origin.name, f"it cannot fill {some(absent)}, which it lacks too", "Leave them out with --drop.")
    found = {key: stored[key] for name in names for key in (name, name + fp8.SCALE) if key in stored}
    return found if dtype is None else fp8.dequantized(found, origin.config, origin.name, dtype)


def require_own_scales(filled: Collection[str], trained: Tensors, origin: Origin, where: object) -> None:
    """The origin's scales belong to the origin's values."""
    modules = {module_of(name) for name, tensor in trained.items() if _is_quantized(name, tensor)}
    if foreign := [name for name in filled if name in origin.packed and module_of(name) in modules]:
        cause = f"it holds quantised weights, but not their scales, and the origin's fit other values: {some(foreign)}"
        raise Refusal(str(where), cause, _UNQUANTISED)
