"""What a family says without a config: which names its checkpoints may hold, and the rule for each.

That is enough to guess a checkpoint's family, and to know how its tensors are cut.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptjobs.models.config import Config
from ckptjobs.models.families import model_types, shipped
from ckptjobs.models.family import Family, Rule, Template
from ckptjobs.models.formula_names import Scope, facts
from ckptjobs.models.formulas import Formula

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def pattern_of(name: str) -> str:
    """`decoder.layers.#.mlp.linear_fc1.weight` for that tensor of any layer."""
    return _NUMBER.sub("#", name)


class _NeedsConfig(Exception):
    pass


class _WithoutConfig(Scope):
    def key(self, name: str) -> Any:
        raise _NeedsConfig


def _verdict(scope: Scope, *conditions: Formula | None) -> bool | None:
    """Whether all hold. None if only a config could say."""
    verdict: bool | None = True
    for condition in conditions:
        try:
            if not scope.holds(condition):
                return False
        except _NeedsConfig:
            verdict = None
    return verdict


@dataclass(frozen=True)
class Entry:
    rule: Rule
    prefix: str
    """The pattern before the rule's own names."""
    possible: bool
    """Some model of the family has it."""
    certain: bool
    """Every model of the family has it."""
    separate: bool


class Outline:
    def __init__(self, family: Family, names: Collection[str]) -> None:
        """`names` are a checkpoint's canonical ones, which choose among the family's layouts."""
        self.family = family
        self._patterns = set(map(pattern_of, names))
        self._facts = facts(self._patterns)
        scope = _WithoutConfig(family, Config({}, family.name), self._facts)
        self.towers = tuple(tower.megatron for tower in family.towers if _verdict(scope, tower.when) is not False)
        self.entries: dict[str, Entry] = {}
        for entry in sorted(_entries(family, scope), key=lambda entry: not entry.possible):
            for name in filter(None, (*entry.rule.tensors, entry.rule.fused)):
                self.entries.setdefault(entry.prefix + pattern_of(name), entry)

    def unexplained(self) -> list[str]:
        possible = {name for name, entry in self.entries.items() if entry.possible}
        return [name for name in self._patterns - possible if not name.startswith(self.towers)]

    def distance(self) -> tuple[int, ...]:
        """Least for the family that explains the most names, and expects the fewest others."""
        certain = {name for name, entry in self.entries.items() if entry.certain and not entry.rule.fused}
        has_tower = any(name.startswith(self.towers) for name in self._patterns)
        absent = len(certain - self._patterns)
        if self.towers and not has_tower:
            absent += 1
        family = self.family
        return len(self.unexplained()), absent, family.is_never_by_flags, -len(certain & self._patterns), family.rank

    def part_sizes(self, rule: Rule, args: Mapping[str, Any], where: str) -> list[int]:
        """The rows of each of the rule's Megatron tensors, from Megatron's arguments alone."""
        scope = Scope(replace(self.family, settings={}), Config(args, where), self._facts)
        return [sum(rule.parts[part].count(scope) for part in parts) for parts in rule.tensors.values()]


def _pattern(prefix: Template, scope: Scope) -> str:
    """What only a config could say is taken for a number, as `<layers - 1>` is."""
    pieces = []
    for piece in prefix.pieces:
        try:
            pieces.append(Template((piece,))(scope))
        except _NeedsConfig:
            pieces.append("0")
    return "".join(pieces)


def _entries(family: Family, model: Scope) -> Iterator[Entry]:
    for place in family.places:
        scope = model.within(place.values, layer=0, depth=0)
        for module in family.modules_in(place):
            shared = _verdict(scope, place.when, module.when)
            prefix = pattern_of(_pattern(place.megatron, scope) + _pattern(module.megatron, scope))
            for rule in module.rules:
                verdicts = (shared, _verdict(scope, *rule.conditions))
                separate = rule.separate is not None and _verdict(scope, rule.separate) is True
                yield Entry(rule, prefix, False not in verdicts, all(verdicts) and not place.mtp, separate)


def nearest(names: Collection[str]) -> list[Outline]:
    """All our families, the likeliest for a checkpoint with these names first."""
    patterns = set(map(pattern_of, names))
    return sorted((Outline(shipped(kind), patterns) for kind in model_types()), key=Outline.distance)


def guess(names: Collection[str]) -> str | None:
    """The likeliest `model_type`. None if no family knows even half of the names."""
    best = nearest(names)[0]
    return best.family.model_type if 2 * len(best.unexplained()) < len(set(map(pattern_of, names))) else None
