"""Weights that a server joins into one, and that must therefore be quantised alike."""

import re
from collections.abc import Iterable

from ckptjobs.core.errors import natural

_SETS = (
    # The members that make a set, and those that join it where they exist. An earlier row takes a module first.
    ("q_proj k_proj v_proj b_proj f_a_proj", "g_proj"),
    ("q_proj k_proj v_proj b_proj forget_gate.f_a_proj", "g_proj"),
    ("q_proj k_proj", "v_proj"),
    ("q_a_proj kv_a_proj_with_mqa", "g_proj"),
    ("gate_proj up_proj", ""),
    ("w1 w3", ""),
    ("wq_a wkv_a_with_mqa", ""),
    ("q_a_proj kv_proj", ""),
    ("wq_a wkv", ""),
    ("kv_proj gate_proj", ""),
    ("wkv wgate", ""),
    ("wk weights_proj", ""),
    # vLLM joins these too, although llmcompressor gives each member a global scale of its own.
    ("in_proj_qkv in_proj_z", ""),
    ("in_proj_b in_proj_a", ""),
    ("wq wk wv", ""),
    ("query key value", ""),
)
_ROWS = [(needed.split(), optional.split()) for needed, optional in _SETS]
_EXPERT = re.compile(r"(.*\bexperts)\.([0-9]+\.[^.]+\.weight|\w+_proj)")


def fused_sets(weights: Iterable[str]) -> list[list[str]]:
    """Every weight is in one set, most of them alone. A set is in the order in which it is joined."""
    left = dict.fromkeys(weights)
    sets = []
    by_leaf: dict[str, list[str]] = {}
    for name in left:
        parent, dot, leaf = name.removesuffix(".weight").rpartition(".")
        by_leaf.setdefault(leaf, []).append(parent + dot)
    for needed, optional in _ROWS:
        for parent in by_leaf.get(needed[0], ()):
            if all(f"{parent}{leaf}.weight" in left for leaf in needed):
                names = (f"{parent}{leaf}.weight" for leaf in (*needed, *optional))
                sets.append([name for name in names if name in left])
                for name in sets[-1]:
                    del left[name]
    return sets + [[name] for name in left]


def experts_of(weight: str) -> str | None:
    """The module that holds all of a layer's routed experts, if this weight is among them."""
    found = _EXPERT.fullmatch(weight)
    return found[1] if found else None


def all_or_none(weights: Iterable[str]) -> list[list[str]]:
    """The fused sets, but with all of a layer's routed experts in one, as they run in one kernel."""
    layers: dict[str | None, list[str]] = {}
    for name in sorted(weights, key=natural):
        layers.setdefault(experts_of(name), []).append(name)
    return [*fused_sets(layers.pop(None, ())), *layers.values()]
