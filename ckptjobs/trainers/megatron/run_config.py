"""Megatron-Bridge saves no `args`, but writes its settings to `run_config.yaml`. This gives them Megatron's names."""

from collections.abc import Mapping
from typing import Any

import yaml

from ckptjobs import storage
from ckptjobs.models.model import MOST_LAYERS, Args
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile, parsed_once

FILE = "run_config.yaml"
BUILT_BY = "built_by"
"""The names of the classes and functions that built the model, as one text."""

_RENAMED = {
    "seq_length": "max_position_embeddings",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
    "hybrid_attention_pattern": "window_attn_skip_freq",
}
_OFF_IF_UNSET = (
    *("window_size", "rotary_seq_len_interpolation_factor", "rotary_scaling_factor", "moe_router_num_groups"),
    *("attn_logit_softcapping", "final_logit_softcapping", "moe_router_topk_scaling_factor"),
)
_TANH_GELUS = ("fast_gelu", "gelu_pytorch_tanh", "openai_gelu")


def section_beside(folder: Location, key: str) -> dict[Any, Any]:
    """Empty if the iteration's folder has no such file, or the file no such section."""
    if not storage.exists(folder / FILE):
        return {}
    found = parsed_once(folder / FILE, _parse).get(key)
    return found if isinstance(found, dict) else {}


def _parse(file: SourceFile) -> dict[Any, Any]:
    try:
        config = yaml.safe_load(file.whole(1 << 20))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise file.damaged(f"this is not plain YAML ({type(error).__name__})") from None
    return config if isinstance(config, dict) else {}


def args_beside(folder: Location) -> Args:
    model = section_beside(folder, "model")
    if not model:
        return {}
    inner = model.get("transformer")
    return _as_args({**inner, **model} if isinstance(inner, dict) else model)


def is_plain(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float | str) for item in items)


def name_of(function: object) -> str:
    """Bridge writes a function as its name, or as `{_target_: its module and name}`."""
    target = function.get("_target_") if isinstance(function, dict) else function
    return target.rpartition(".")[2] if isinstance(target, str) else ""


def _as_args(settings: Mapping[Any, Any]) -> Args:
    args = {name: value for name, value in settings.items() if type(name) is str and is_plain(value)}
    for theirs, ours in _RENAMED.items():
        if theirs in args:
            args.setdefault(ours, args[theirs])
    if "share_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = not args["share_embeddings_and_output_weights"]
    if args.get("should_pad_vocab") is False:
        args["make_vocab_size_divisible_by"] = 1
    if "num_query_groups" in args:
        args["group_query_attention"] = True
    if type(args.get("window_size")) is int:  # some providers count the current token too
        args["window_size"] = [args["window_size"] - 1, 0]
    if isinstance(args.get("rotary_base"), list) and args.get("rope_scaling_factor", 1) != 1:
        args["rotary_seq_len_interpolation_factor"] = args["rope_scaling_factor"]
    args[BUILT_BY] = " ".join(map(name_of, (settings, settings.get("transformer_layer_spec"))))
    unset = {_RENAMED.get(name, name) for name, value in settings.items() if value is None}
    return dict.fromkeys(unset.intersection(_OFF_IF_UNSET)) | args | _activation(settings) | _window_layers(args)


def names_builder(args: Mapping[str, Any], builder: str | None) -> bool:
    """Whether the run was built by this class or function of Megatron-Bridge."""
    names = args.get(BUILT_BY)
    return isinstance(names, str) and builder in names.split()


def _activation(settings: Mapping[Any, Any]) -> Args:
    name = name_of(settings.get("activation_func"))
    if not name or "gated_linear_unit" not in settings:
        return {}
    gated = bool(settings["gated_linear_unit"])
    kinds = {
        "swiglu": gated and name == "silu",
        "quick_geglu": gated and name == "quick_gelu",
        "geglu": gated and name in _TANH_GELUS,
        "squared_relu": not gated and name == "squared_relu",
    }
    if not gated and name in ("gelu", *_TANH_GELUS):
        return kinds | {"bias_gelu_fusion": name != "gelu" or bool(settings.get("bias_activation_fusion"))}
    return kinds if any(kinds.values()) else kinds | {"other_activation": name}


def _window_layers(args: Args) -> Args:
    """Gemma's `[5, 1]` is five layers with a window and one without, again and again. It may also list all layers."""
    pattern, layers = args.get("interleaved_attn_pattern"), args.get("num_layers")
    if not isinstance(pattern, list) or type(layers) is not int or layers > MOST_LAYERS:
        return {}
    if len(pattern) == 2 and all(type(count) is int for count in pattern) and sum(pattern) > 0:
        return {"window_attn_skip_freq": [1 if layer % sum(pattern) < pattern[0] else 0 for layer in range(layers)]}
    return {"window_attn_skip_freq": [1 if kind == "sliding_attention" else 0 for kind in pattern]}
