"""The dtypes of a Hugging Face model's tensors, and casts."""

from ckptjobs.core.errors import Refusal
from ckptjobs.hf.config import held_dtypes, stated_dtype
from ckptjobs.hf.origin import Origin
from ckptjobs.models.quantization import fp8
from ckptjobs.models.training.state import Tensors
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT32, DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import cast

_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


def is_plain_float(tensor: Lazy) -> bool:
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
    if stored is not None and is_plain_float(stored):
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
        if is_plain_float(tensor) and not (stays or name in origin.packed or name.endswith(fp8.SCALE)):
            dtype = _dtype_in_origin(name, origin) if choice == "origin" else dtypes.BY_NAME[choice]
            result[name] = cast(tensor, dtype, name)
    return result
