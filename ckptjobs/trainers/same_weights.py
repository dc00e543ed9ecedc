"""Whether two saves hold one model, as Lightning's `last.ckpt` and the save of that step do, and an EMA does not."""

from collections.abc import Mapping

from ckptjobs.core.errors import Refusal
from ckptjobs.hf.weights import prefixes
from ckptjobs.tensors import values
from ckptjobs.tensors.boxes import regions
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.trainers import registry
from ckptjobs.trainers.save import Save

_SAMPLE = 4096  # values; a step of training, or an average, changes nearly all of a tensor


def _weights(save: Save) -> Mapping[str, Lazy]:
    return registry.trainer_of(save).read(save).state.weights


def _by_ending(weights: Mapping[str, Lazy]) -> dict[str, str]:
    """Each name without any number of its first parts -> the name. Wrappers put a prefix before a model's names."""
    found: dict[str, str] = {}
    for name in sorted(weights, key=len):
        parts = name.split(".")
        for first in range(len(parts)):
            found.setdefault(".".join(parts[first:]), name)
    return found


def _begin_alike(name: str, one: Lazy, other: Lazy, reader: Reader) -> bool:
    """Master weights are compared as they round."""
    if one.shape != other.shape:
        return False
    narrow, wide = sorted([one, other], key=lambda tensor: tensor.dtype.size)
    if narrow.dtype.floating and wide.dtype.floating:
        wide = values.cast(wide, narrow.dtype, name, check=False)
    first = next(iter(regions(one.shape, _SAMPLE)), None)
    return first is None or not values.gap(narrow.crop(*first), wide.crop(*first), reader).count


def same_weights(one: Save, other: Save) -> bool:
    """Going by the beginning of each tensor. A save that cannot be read is like no other."""
    try:
        ours, theirs = _weights(one), _weights(other)
        names, their_names = [name for name in ours if not prefixes.is_trainer_state(name)], _by_ending(theirs)
        shared = [name for name in names if name in their_names]
        if 2 * len(shared) <= len(names):  # tied or stacked weights may have other names, but not most weights
            return False
        with Reader(finishing=False) as reader:
            return all(_begin_alike(name, ours[name], theirs[their_names[name]], reader) for name in shared)
    except Refusal:
        return False
