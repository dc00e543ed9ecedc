"""Megatron's parameter groups. A saved group lists no parameters: its marks, such as `wd_mult`, say whose it is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.trainers.megatron.names import EMBEDDING, EXPERTS, OUTPUT

SavedGroup = Mapping[str, Any]

_QK_NORM = re.compile(r"\.[qk]_layernorm\.")


@dataclass(frozen=True)
class Link:
    """One optimizer of a chain. With expert parallelism a run has one for experts, and one for the rest."""

    groups: Sequence[SavedGroup]
    state: Mapping[Any, Any]
    """By parameter number. Only the legacy format, without the distributed optimizer, keeps tensors here."""
    masters: Any
    grad_scaler: Any

    @classmethod
    def of(cls, saved: object, where: Location) -> "Link":
        """An optimizer for 16-bit weights wraps torch's state dict, and one for float32 weights does not."""
        outer = saved if isinstance(saved, dict) else {}
        inner = outer.get("optimizer", outer)
        inner = inner if isinstance(inner, dict) else {}
        groups, state = inner.get("param_groups", []), inner.get("state", {})
        if not isinstance(groups, list) or not all(isinstance(part, dict) for part in (*groups, state)):
            raise Refusal(where, "its optimizer's state is not laid out as Megatron saves it", RESTORE)
        return cls(groups, state, outer.get("fp32_from_fp16_params"), outer.get("grad_scaler"))

    @property
    def for_experts(self) -> bool:
        return any(map(is_for_experts, self.groups))


def chained(saved: object) -> list[Any]:
    """A chain is saved as a list or as a dict by number, and a lone optimizer as itself."""
    if isinstance(saved, dict) and saved and saved.keys() == set(range(len(saved))):
        return [saved[number] for number in range(len(saved))]
    return saved if isinstance(saved, list) else [saved]


def _mark(group: SavedGroup, name: str) -> Any:
    """NeMo saves the marks with `pre_` in front."""
    return group.get(name, group.get(f"pre_{name}"))


def is_for_experts(group: SavedGroup) -> bool:
    return bool(_mark(group, "is_expert_parallel"))


def decays(group: SavedGroup) -> bool:
    return bool(_mark(group, "wd_mult") != 0)


def has_decoupled_lr(group: SavedGroup, args: Mapping[str, Any]) -> bool:
    if args.get("decoupled_lr") and group.get("default_config") is False:  # how 0.16 marks it
        return True
    return bool(_mark(group, "is_decoupled_lr"))


def is_decayed(name: str, axes: int, args: Mapping[str, Any]) -> bool:
    """Whether Megatron gives a parameter with so many axes, as its module holds it, weight decay."""
    decays_qk_norms = args.get("no_weight_decay_cond_type") in ("apply_wd_to_qk_layernorm", "qwen3_next")
    if _QK_NORM.search(name) and (decays_qk_norms or args.get("apply_wd_to_qk_layernorm")):
        return True
    return axes > 1 and not name.endswith(".bias")


def axes_of_one(name: str, axes: int) -> int:
    """Under a canonical name, experts are stacked on one more axis than each has."""
    return axes - 1 if EXPERTS in name else axes


def possible_groups(name: str, axes: int, groups: Sequence[SavedGroup], args: Mapping[str, Any]) -> list[SavedGroup]:
    """The groups whose marks suit a parameter. That is one, unless the run made groups by rules of its own."""
    questions = [
        (is_for_experts, EXPERTS in name),
        (decays, is_decayed(name, axes, args)),
        (lambda group: has_decoupled_lr(group, args), name in (EMBEDDING, OUTPUT)),
        (lambda group: bool(group.get("is_dsa_indexer")), ".indexer." in name),
    ]
    left = list(groups)
    for question, answer in questions:
        left = [group for group in left if question(group) == answer] or left
    return left
