"""A quantised model's plain values: those of an input, and those that are taken from an origin."""

from collections.abc import Collection

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.weights.precision import is_plain_float, plain_dtype
from ckptjobs.models.quantization import decoder, fp8, registry
from ckptjobs.models.quantization.names import is_packed, module_of
from ckptjobs.models.quantization.registry import UNQUANTISED
from ckptjobs.models.training.state import Tensors
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy

_ACTIVATION_SCALES = (".activation_scale", ".input_scale", ".input_global_scale", ".qscale_act", ".k_scale", ".v_scale")


def dequantized(tensors: Tensors, model: Origin, choice: str | None) -> Tensors:
    """Tensors of this model, without its quantisation. `choice` is what `--dtype` asks for."""
    contents = registry.readable_contents(tensors, model.config, model.name)
    if not contents.weights:
        return tensors
    return model.with_experts_stacked(decoder.dequantized(tensors, contents, plain_dtype(tensors, choice)))


def is_quantized_otherwise(model: Origin, origin: Origin) -> bool:
    """Whether the origin's config would be false of the model's quantised weights."""
    theirs = origin.quantized_weights.weights
    ours = model.quantized_weights.weights.items()
    return bool(origin.headers) and any(name not in theirs or theirs[name].scheme != own.scheme for name, own in ours)


def require_no_leftovers(tensors: Tensors, origin: Origin, where: object) -> None:
    """Of a model that was dequantised."""
    if left := sorted(origin.packed.intersection(tensors), key=natural):
        fix = UNQUANTISED
        if all(name.endswith(_ACTIVATION_SCALES) for name in left):
            flags = " ".join(f"--drop '*{end}'" for end in _ACTIVATION_SCALES if any(n.endswith(end) for n in left))
            fix = f"They scale only activations. To leave them out, add {flags}"
        raise Refusal(str(where), f"an unquantised model has no place for these tensors: {some(left)}", fix)


def _is_quantized(name: str, tensor: Lazy) -> bool:
    is_weight = name.endswith(("weight", "weight_packed")) and not name.endswith("scale_weight")
    return is_weight and tensor.ndim > 1 and not is_plain_float(tensor)


def require_scales(tensors: Tensors, dropped: Collection[str], origin: Origin, where: object) -> None:
    """Quantised values mean nothing without their scales, and the output is about to say that it has none."""
    if not origin.model.quantized and not any(is_packed(name) or name.endswith(".scale") for name in dropped):
        return
    scaled = fp8.scale_names(tensors)
    if bare := [name for name, tensor in tensors.items() if _is_quantized(name, tensor) and name not in scaled]:
        cause = f"these weights are quantised, and their scales are missing: {some(sorted(bare, key=natural))}"
        raise Refusal(str(where), cause, UNQUANTISED)


def from_origin(names: Collection[str], origin: Origin, dtype: DType | None) -> Tensors:
    """The origin's own tensors. Quantised ones become `dtype`, and with None they stay as they are."""
    stored = origin.model.require_tensors("--fill-from-origin needs them") if dtype is None else origin.values(dtype)
    unreadable = [
        name
        for name in names
        if (_is_quantized(name, stored[name]) if name in stored else module_of(name) in origin.packed_modules)
    ]
    if unreadable and (dtype is not None or origin.packed.isdisjoint(names)):
        cause = f"it holds these tensors quantised in a way that we cannot undo: {some(unreadable)}"
        raise Refusal(origin.name, cause, "Name the unquantised model as the origin.")
    if absent := [name for name in names if name not in stored]:
        raise Refusal(origin.name, f"it cannot fill {some(absent)}, which it lacks too", "Leave them out with --drop.")
    return {name: stored[name] for name in names}


def require_own_scales(filled: Collection[str], trained: Tensors, origin: Origin, where: object) -> None:
    """The origin's scales belong to the origin's values."""
    modules = {module_of(name) for name, tensor in trained.items() if _is_quantized(name, tensor)}
    if foreign := [name for name in filled if name in origin.packed and module_of(name) in modules]:
        cause = f"it holds quantised weights, but not their scales, and the origin's fit other values: {some(foreign)}"
        raise Refusal(str(where), cause, UNQUANTISED)
