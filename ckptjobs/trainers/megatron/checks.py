"""What shapes cannot show: holding the arguments that a model was trained with against its config's."""

from collections.abc import Mapping
from math import isclose
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.models.model import Args
from ckptjobs.trainers.megatron.arguments import MEANINGS, as_meant

_ROTARY = ("rope", "yarn", "mrope")


def _comparable(expected: Args, given: Args) -> Args:
    """Leave out what Megatron ignores in such a model, or what the tensors themselves decide."""
    wanted = {name: expected.get(name, meaning.neutral) for name, meaning in MEANINGS.items()}
    ignored = {
        "kv_channels": expected.get("multi_latent_attention"),
        "ffn_hidden_size": all(expected.get("moe_layer_freq", [0])),
        "attention_output_gate": expected.get("attention_output_gate"),
        "moe_router_pre_softmax": expected.get("moe_router_score_function") == "sigmoid",
        "swiglu": given.get("quick_geglu"),
        "position_embedding_type": all(args.get("position_embedding_type") in _ROTARY for args in (expected, given)),
    }
    return {name: value for name, value in wanted.items() if value is not None and not ignored.get(name)}


def equal(one: object, other: object) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(equal, one, other))
    if not (isinstance(one, int | float) and isinstance(other, int | float)):
        return isinstance(one, str) and one == other
    if isinstance(one, float) or isinstance(other, float):
        return abs(one) < 1e300 and isclose(one, other, rel_tol=1e-6)
    return one == other


def shown(value: object) -> str:
    plain = isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 1e300)
    return f"{value!s:.50}" if plain else f"a {type(value).__name__}"


def check(given: Mapping[str, Any], expected: Args, where: str, origin: str) -> list[str]:
    """Refuse what gives the weights another meaning, and list what only the config would have to follow."""
    args = as_meant(given)
    faults, differences = [], []
    for name, wanted in _comparable(expected, args).items():
        if name not in args or equal(args[name], wanted):
            continue
        meaning, values = MEANINGS[name], f"{name} is {shown(args[name])} here and {wanted} there"
        if meaning.adjustable:
            differences.append(values)
        else:
            faults.append(f"{meaning.decides} ({values})")
    if faults:
        fix = "A copy would be another model. Name an origin with the settings that were trained."
        raise Refusal(where, f"it disagrees with {origin} on {'; on '.join(faults)}", fix)
    return differences
