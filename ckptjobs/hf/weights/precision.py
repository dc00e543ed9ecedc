"""Dtypes and quantisation of a Hugging Face model's tensors: casts, block FP8, and values taken from the origin."""

from collections.abc import Collection

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.hf.config import held_dtypes, stated_dtype
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import Origin, is_packed, module_of
from ckptjobs.models.quantization import fp8, mxfp4
from ckptjobs.models.training.state import Tensors
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT8, FLOAT32, DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import cast

_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")
_ACTIVATION_SCALES = (".activation_scale", ".input_scale", ".qscale_act", ".k_scale", ".v_scale")
_UNQUANTISED = "Use the model's unquantised weights."


def _is_plain_float(tensor: Lazy) -> bool:
    return tensor.dtype.floating and tensor.dtype.size > 1


def main_dtype(origin: Origin) -> DType | None:
    return stated_dtype(origin.config) or next(iter(held_dtypes(origin.headers)), None)


def named_dtype(choice: str, origin: Origin) -> DType | None:
    return main_dtype(origin) if choice == "origin" else dtypes.BY_NAME[choice]


def plain_dtype(tensors: Tensors, choice: str | None) -> DType:
    """What quantised weights become among these: the dtype that was asked for, or else that of the others."""
    if choice == "origin":  # each is then cast to its own
        return FLOAT32
    return dtypes.BY_NAME[choice] if choice else next(iter(held_dtypes(tensors)), BFLOAT16)


def _kept_in_float32(origin: Origin, dtype: DType) -> set[str]:
    """What a 16-bit origin holds in float32, such as a router's bias. Of any other origin, transformers knows that."""
    if any(held.size < 4 for held in held_dtypes(origin.headers)[:1]):
        return {name for name, tensor in origin.headers.items() if tensor.dtype is FLOAT32}
    if origin.is_plain:
        return set()
    if origin.architecture is None:
        origin.unchecked.add("whether any weights must stay float32")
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
    wanted = named_dtype(choice, origin)
    narrows = wanted is not None and wanted.size < 4 and any(tensor.dtype is FLOAT32 for tensor in tensors.values())
    kept = _kept_in_float32(origin, wanted) if wanted and narrows else set()
    result = dict(tensors)
    for name, tensor in tensors.items():
        stays = tensor.dtype is FLOAT32 and (name in kept or name.endswith(_ROUTER_BIASES))
        if _is_plain_float(tensor) and not (stays or name in origin.packed or name.endswith(fp8.SCALE)):
            dtype = _dtype_in_origin(name, origin) if choice == "origin" else dtypes.BY_NAME[choice]
            result[name] = cast(tensor, dtype, name)
    return result


def dequantized(tensors: Tensors, model: ModelFolder, choice: str | None) -> Tensors:
    """Tensors of this model, without its quantisation. `choice` is as for `with_dtype`."""
    settings = fp8.settings_of(model.config)
    if not settings:
        return tensors
    if isinstance(settings, dict) and settings.get("quant_method") == "mxfp4":
        return mxfp4.dequantized(tensors, model.name, BFLOAT16)  # which holds each value exactly
    if fp8.block_of(model.config, model.name) is None:
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        raise Refusal(
            model.name, f"it is quantised by {method!s:.50}, and only block FP8 and MXFP4 can be undone", _UNQUANTISED
        )
    return fp8.dequantized(tensors, model.config, model.name, plain_dtype(tensors, choice))


def require_no_leftovers(tensors: Tensors, origin: Origin, where: object) -> None:
    """Of a model that was dequantised."""
    if left := sorted(origin.packed.intersection(tensors), key=natural):
        fix = _UNQUANTISED
        if all(name.endswith(_ACTIVATION_SCALES) for name in left):
            flags = " ".join(f"--drop '*{end}'" for end in _ACTIVATION_SCALES if any(n.endswith(end) for n in left))
            fix = f"They scale only activations. To leave them out, add {flags}"
        raise Refusal(str(where), f"an unquantised model has no place for these tensors: {some(left)}", fix)


def quantized_like(tensors: Tensors, origin: Origin) -> Tensors:
    stored, block = origin.headers, fp8.block_of(origin.config, origin.name)
    scaled = fp8.scale_names(stored)
    if block is None or not scaled:
        fix = "Leave out --quantize-like-origin, or name an FP8 origin with its weights."
        raise Refusal(origin.name, "it has no block-FP8 weights to take the layout from", fix)
    powers_of_two = fp8.settings_of(origin.config).get("scale_fmt") == "ue8m0"
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name in scaled and tensor.dtype.size > 1 and tensor.ndim > 1:
            scales = stored[scaled[name]]
            if stored[name].dtype is FLOAT8 and scales.shape == fp8.grid(stored[name].shape, block):
                result[name], result[scaled[name]] = fp8.quantized(tensor, block, scales.dtype, powers_of_two, name)
    modules = set(map(module_of, result))
    if lacking := sorted((name for name in origin.packed - result.keys() if module_of(name) in modules), key=natural):
        cause = f"only float8_e4m3fn weights and their block scales can be computed, and it also has {some(lacking)}"
        raise Refusal(
            origin.name, cause, "Leave out --quantize-like-origin, and quantise the output with its own tool."
        )
    return result


def _is_quantized(name: str, tensor: Lazy) -> bool:
    is_weight = name.endswith("weight") and not name.endswith("scale_weight")
    return is_weight and tensor.ndim > 1 and not _is_plain_float(tensor)


def require_scales(tensors: Tensors, dropped: Collection[str], origin: Origin, where: object) -> None:
    """Quantised values mean nothing without their scales, and the output is about to say that it has none."""
    if not origin.model.quantized and not any(is_packed(name) or name.endswith(".scale") for name in dropped):
        return
    scaled = fp8.scale_names(tensors)
    if bare := [name for name, tensor in tensors.items() if _is_quantized(name, tensor) and name not in scaled]:
        cause = f"these weights are quantised, and their scales are missing: {some(sorted(bare, key=natural))}"
        raise Refusal(str(where), cause, _UNQUANTISED)


def from_origin(names: Collection[str], origin: Origin, dtype: DType | None) -> Tensors:
    """The origin's own tensors. Block FP8 becomes `dtype`. With None, all quantised tensors stay as they are."""
    stored = origin.model.require_tensors("--fill-from-origin needs them")
    scaled = origin.block_scales
    quantized = [
        name
        for name in names
        if name not in scaled
        and (_is_quantized(name, stored[name]) if name in stored else module_of(name) in origin.packed_modules)
    ]
    is_carried = dtype is None and not origin.packed.isdisjoint(names)
    if quantized and not is_carried:
        cause = f"it holds these tensors quantised, and only block FP8 can fill a model: {some(quantized)}"
        raise Refusal(origin.name, cause, "Name the unquantised model as the origin.")
    if absent := [name for name in names if name not in stored]:
        raise Refusal(origin.name, f"it cannot fill {some(absent)}, which it lacks too", "Leave them out with --drop.")
    found = {key: stored[key] for name in names for key in (name, scaled.get(name, name))}
    return found if dtype is None else fp8.dequantized(found, origin.config, origin.name, dtype)


def require_own_scales(filled: Collection[str], trained: Tensors, origin: Origin, where: object) -> None:
    """The origin's scales belong to the origin's values."""
    modules = {module_of(name) for name, tensor in trained.items() if _is_quantized(name, tensor)}
    if foreign := [name for name in filled if name in origin.packed and module_of(name) in modules]:
        cause = f"it holds quantised weights, but not their scales, and the origin's fit other values: {some(foreign)}"
        raise Refusal(str(where), cause, _UNQUANTISED)
