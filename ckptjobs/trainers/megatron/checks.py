"""What shapes cannot show: holding the arguments that a model was trained with against its config's."""

import math
from collections.abc import Mapping
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.models.functions import equal
from ckptjobs.models.model import Args
from ckptjobs.trainers.megatron.arguments import MEANINGS, as_meant

_ROTARY = ("rope", "yarn", "mrope")
_POSITIONS = ("position_embedding_type", "use_rotary_position_embeddings", "multi_latent_attention")
SIZES = ("num_layers", "hidden_size", "num_attention_heads")
"""Every model's arguments have these."""


def usual_softmax_scale(args: Args) -> float:
    """False with latent attention, which has a scale of its own."""
    head = args.get("kv_channels")
    if type(head) is not int or not 0 < head < 1 << 31 or args.get("multi_latent_attention"):
        return False
    return 1 / math.sqrt(head)


def comparable(expected: Args) -> Args:
    """What each argument should be. Left out is what Megatron ignores in such a model."""
    wanted = {name: meaning.neutral for name, meaning in MEANINGS.items()} | expected
    wanted["softmax_scale"] = expected.get("softmax_scale") or usual_softmax_scale(expected)
    marks = expected.get("moe_layer_freq")
    pattern = expected.get("hybrid_override_pattern", "-")
    ignored = {
        "kv_channels": expected.get("multi_latent_attention"),
        "ffn_hidden_size": (isinstance(marks, list) and all(marks)) or "-" not in pattern,
        "moe_router_pre_softmax": expected.get("moe_router_score_function") != "softmax",
    }
    return {name: value for name, value in wanted.items() if value is not None and not ignored.get(name)}


def shown(value: object) -> str:
    items = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str | float) or (isinstance(item, int) and abs(item) < 1e300) for item in items):
        return f"{value!s:.50}"
    return f"a {type(value).__name__}"


def _switched_off(given: Mapping[str, Any], args: Args, expected: Args, may_be_whole: bool) -> Args:
    """The settings that a run did without: those that it saved as None, and those that a whole command line lacks."""
    is_whole = may_be_whole and given.keys() >= set(SIZES) and not given.keys().isdisjoint(_POSITIONS)
    scaling = args.get("rope_type" if expected.get("multi_latent_attention") else "position_embedding_type")
    off = {
        name: meaning.neutral
        for name, meaning in MEANINGS.items()
        if meaning.neutral is not None and (name in given or (is_whole and meaning.adjustable))
    }
    if scaling in ("rope", "mrope"):
        off["rotary_scaling_factor"] = 1
    if "softmax_scale" in off:
        off["softmax_scale"] = usual_softmax_scale(expected)
    return {name: value for name, value in off.items() if name not in args}


def check(given: Mapping[str, Any], expected: Args, where: str, origin: str, may_be_whole: bool = True) -> list[str]:
    """Refuse what gives the weights another meaning, and list what only the config would have to follow.

    Unless `may_be_whole`, an argument that is absent says nothing.
    """
    args, wanted = as_meant(given), comparable(as_meant(expected))
    off = _switched_off(given, args, expected, may_be_whole)
    args |= off
    if wanted.get("attention_output_gate"):
        del wanted["attention_output_gate"]  # an older slime had such gates without the argument, and shapes tell
    if all(side.get("position_embedding_type") in _ROTARY for side in (args, wanted)):
        del wanted["position_embedding_type"]
    faults, differences = [], []
    for name, meaning in MEANINGS.items():
        if name not in args or name not in wanted or equal(args[name], wanted[name]):
            continue
        here = "off" if name in off else shown(args[name])
        values = f"{name} is {here} here and {shown(wanted[name])} there"
        if meaning.adjustable or name in off:
            differences.append(values)
        else:
            faults.append(f"{meaning.decides} ({values})")
    if faults:
        fix = "A copy would be another model. Name an origin with the settings that were trained."
        raise Refusal(where, f"it disagrees with {origin} on {'; on '.join(faults)}", fix)
    return differences
