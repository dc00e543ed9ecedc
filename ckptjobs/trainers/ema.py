"""torchtitan's moving averages of the weights. A run may keep several, each under `ema.state.NAME.ema_params.KEY`."""

import re
from collections.abc import Iterable
from dataclasses import replace

from ckptjobs.core.errors import Refusal, some
from ckptjobs.hf.weights import prefixes
from ckptjobs.models.training.state import State, Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import same_bits

_AVERAGE = re.compile(r"ema\.state\.(.+)\.ema_params\.([^.]+)")
_TIED = (("tok_embeddings.weight", "lm_head.weight"), ("lm_head.weight", "tok_embeddings.weight"))


def is_average(name: str) -> bool:
    return bool(_AVERAGE.fullmatch(name))


def keys_in(names: Iterable[str]) -> list[str]:
    """Such as `decay_0p999`."""
    return sorted({average[2] for average in map(_AVERAGE.fullmatch, names) if average})


def chosen(state: State, key: str | None, where: Location) -> State:
    """The model alone, or with `key` that average of it. What the run did not average, as a buffer, is the model's."""
    saved, keys = state.weights, keys_in(state.weights)
    if key is not None and key not in keys:
        fix = (
            f"Its EMAs are {some(keys)}." if keys else "Leave out --ema. A second whole model is chosen with --prefix."
        )
        raise Refusal(where, f"it has no EMA named {key:.80}", fix)
    if not keys:
        return state
    model = {name: saved[name] for name in saved if not is_average(name) and not prefixes.is_trainer_state(name)}
    if key is not None:
        averages = _averages(saved, model, key, where)
        return State(model | averages, [replica for replica in state.replicas if replica.name not in averages])
    optimizer = state.optimizer
    if optimizer:
        optimizer = replace(optimizer, left_behind=[*optimizer.left_behind, "the EMA of the weights"])
    return State(model, state.replicas, optimizer)


def _averages(saved: Tensors, model: Tensors, key: str, where: Location) -> dict[str, Lazy]:
    """Under the model's names. A tied weight is averaged under one of its names."""
    prefix = (
        "" if "tok_embeddings.weight" in model or not any(name.startswith("model.") for name in model) else "model."
    )
    matches = (average for average in map(_AVERAGE.fullmatch, saved) if average and average[2] == key)
    found = {average[1] if average[1] in model else prefix + average[1]: saved[average[0]] for average in matches}
    if strangers := [name for name in found if name not in model or model[name].shape != found[name].shape]:
        raise Refusal(where, f"its EMA of {some(strangers, 3)} fits no tensor of the model", "Leave out --ema.")
    for kept, copy in ((prefix + one, prefix + other) for one, other in _TIED):
        if kept in found and copy not in found and copy in model and same_bits(model[kept], model[copy]):
            found[copy] = found[kept]
    return found
