"""Which scheme each weight of a compressed-tensors model has: the one of its config's that its tensors fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptjobs.models.quantization.compressed_tensors.base import EPSILON, CompressedTensors
from ckptjobs.models.quantization.compressed_tensors.float8 import Float8
from ckptjobs.models.quantization.compressed_tensors.integers import Int4, Int8, PackedIntegers
from ckptjobs.models.quantization.compressed_tensors.mxfp4 import Mxfp4
from ckptjobs.models.quantization.compressed_tensors.nvfp4 import Nvfp4
from ckptjobs.models.quantization.scheme import WHOLE_ROW, Contents, Settings, StoredWeight, shape_of
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT32, INT32
from ckptjobs.tensors.groups import grid
from ckptjobs.tensors.lazy import Lazy

_KINDS: dict[str, type[CompressedTensors]] = {"float8": Float8, "int8": Int8, "int4": Int4}
_UNKNOWN_PARTS = ("_zero_point", "_g_idx")


def _group(arguments: Mapping[str, Any]) -> Shape | None:
    strategy = arguments.get("strategy")
    if strategy == "channel":
        return 1, WHOLE_ROW
    sides = arguments.get("block_structure") if strategy == "block" else [1, arguments.get("group_size")]
    if isinstance(sides, list) and [type(side) is int and 0 < side < WHOLE_ROW for side in sides] == [True, True]:
        return tuple(sides)
    return None


def _scheme(arguments: object) -> CompressedTensors | None:
    if not isinstance(arguments, dict) or not arguments.get("symmetric", True):
        return None
    kind, group = f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}", _group(arguments)
    if kind == "float4":
        return next((scheme for scheme in (Nvfp4(), Mxfp4()) if scheme.group == group), None)
    return _KINDS[kind](group) if kind in _KINDS and group else None


def _stored(name: str, scheme: CompressedTensors, tensors: Mapping[str, Lazy]) -> StoredWeight | None:
    if not all(part in tensors for part in scheme.names(name)):
        return None
    held = [tensors[part] for part in scheme.names(name)]
    parts = scheme.parts(held)
    if parts.codes.dtype is not scheme.codes_dtype or parts.codes.ndim != 2:
        return None
    shape = shape_of(parts, scheme)
    if parts.scales.shape != grid(shape, scheme.group) or parts.scales.dtype not in map(scheme.scales_dtype, EPSILON):
        return None
    if parts.global_scale and (parts.global_scale.dtype, parts.global_scale.nbytes) != (FLOAT32, FLOAT32.size):
        return None
    if isinstance(scheme, PackedIntegers) and held[-1].dtype is INT32:
        return StoredWeight(replace(scheme, shape_dtype=INT32), shape)
    return StoredWeight(scheme, shape)


def _quantized_names(tensors: Mapping[str, Lazy]) -> list[str]:
    ends = (".weight_packed", ".weight_scale")
    names = [name.rpartition("_")[0] for name in tensors if name.endswith(ends)]
    names += [name for name, t in tensors.items() if name.endswith(".weight") and t.dtype.size == 1 and t.ndim > 1]
    return list(dict.fromkeys(names))


def contents(tensors: Mapping[str, Lazy], settings: Settings) -> Contents:
    names = _quantized_names(tensors)
    if settings.get("transform_config"):
        return Contents({}, dict.fromkeys(names, "are quantised under the rotations of a transform_config"))
    groups = settings.get("config_groups")
    stated = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    schemes = set(filter(None, map(_scheme, stated)))
    weights, unreadable = {}, {}
    for name in names:
        fitting = [found for scheme in schemes if (found := _stored(name, scheme, tensors))]
        if any(name + part in tensors for part in _UNKNOWN_PARTS):
            unreadable[name] = "are quantised with zero points or with reordered groups"
        elif len(fitting) != 1:
            unreadable[name] = (
                "lack a tensor, or are not quantised to symmetric FP8, INT8, INT4 or FP4 as the config says"
            )
        else:
            weights[name] = fitting[0]
    return Contents(weights, unreadable)
