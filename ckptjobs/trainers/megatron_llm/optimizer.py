"""Which parameter each tensor of a Megatron-LLM optimizer belongs to. The state has numbers for names."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckptjobs.core.errors import Refusal, some
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import dotted

Keys = tuple[Any, ...]
"""The keys and indices that lead to a value in a tree."""

_MASTERS = "fp32_from_fp16_params"
_HEAD = ("language_model", "lm_head")


class Parameter(NamedTuple):
    name: str
    tensor: Lazy


def _groups(stages: Sequence[Mapping[Keys, Lazy]]) -> list[list[Parameter]]:
    """The matrices, then the vectors. Each is in the order of `named_parameters()`, where a stage's head is first."""
    ordered = [
        Parameter(dotted(keys), stage[keys]) for stage in stages for keys in sorted(stage, key=lambda k: k != _HEAD)
    ]
    groups = [[one for one in ordered if (one.tensor.ndim == 1) == vectors] for vectors in (False, True)]
    return [group for group in groups if group]


def owners_of(
    optimizer: Any, tensors: Mapping[Keys, Lazy], stages: Sequence[Mapping[Keys, Lazy]], where: Location
) -> dict[Keys, Parameter]:
    """The parameter of each of the optimizer's `tensors`, counters and scales aside.

    `stages` are the model's tensors. Every shape is checked, since the order is all that there is to go by.
    """

    def refuse(cause: str) -> Refusal:
        fix = "Pass --drop-optimizer to convert the weights alone."
        return Refusal(where, f"its optimizer state cannot be matched to the weights: {cause}", fix)

    def paired(entries: Any, group: Sequence[Parameter], what: str) -> Iterator[tuple[Any, Parameter]]:
        if not isinstance(entries, list) or len(entries) != len(group):
            found = len(entries) if isinstance(entries, list) else "no"
            raise refuse(f"a group has {found} {what}, where the model has {len(group)} parameters")
        return zip(entries, group, strict=True)

    inner = ("optimizer",) if isinstance(optimizer, dict) and "optimizer" in optimizer else ()
    plain = optimizer["optimizer"] if inner else optimizer
    saved_groups = plain.get("param_groups") if isinstance(plain, dict) else None
    if not isinstance(saved_groups, list) or not all(isinstance(group, dict) for group in saved_groups):
        raise refuse("it has no param_groups")
    filled = [(index, group.get("params")) for index, group in enumerate(saved_groups) if group.get("params") != []]
    groups = _groups(stages)
    if len(filled) != len(groups):
        raise refuse(f"it has {len(filled)} groups of parameters, where matrices and vectors make {len(groups)}")

    homes: dict[Keys, Parameter] = {}
    for (index, numbers), group in zip(filled, groups, strict=True):
        for number, parameter in paired(numbers, group, "entries"):
            if type(number) is not int or (*inner, "state", number) in homes:
                raise refuse("its parameters are not numbered one by one")
            home = (*inner, "state", number)
            homes[home] = parameter
        if _MASTERS in optimizer:
            masters = optimizer[_MASTERS]
            masters = masters[index] if isinstance(masters, list) and index < len(masters) else None
            narrow = [one for one in group if one.tensor.dtype.size == 2]  # a float32 parameter is its own master
            mastered = group if isinstance(masters, list) and len(masters) == len(group) else narrow
            homes |= {(_MASTERS, index, at): one for at, (_, one) in enumerate(paired(masters, mastered, "masters"))}

    found, misfits = {}, []
    for keys, tensor in tensors.items():
        owner = homes.get(keys) or homes.get(keys[:-1])
        if owner and owner.tensor.shape == tensor.shape:
            found[keys] = owner
        elif prod(tensor.shape) != 1 or keys in homes:
            wanted = f"{owner.name} is {list(owner.tensor.shape)}" if owner else "no parameter owns it"
            misfits.append(f"{dotted(keys)} is {list(tensor.shape)}, but {wanted}")
    if misfits:
        raise refuse(some(misfits, 3))
    return found
