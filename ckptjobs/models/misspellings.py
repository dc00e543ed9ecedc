"""Misspelt names in a user's family. A formula takes an unknown name for null, which would drop a setting unseen."""

import ast
import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass

from ckptjobs.core.errors import Refusal
from ckptjobs.models.config import Config
from ckptjobs.models.family import Family
from ckptjobs.models.formula_names import CONFIG
from ckptjobs.models.formulas import Formula, name_of

_FACTS = ("layer", "depth")
_LIKENESS = 0.85


def _formulas(part: object) -> Iterator[Formula]:
    """All that a family, or a part of one, holds."""
    inner: Iterable[object] = ()
    if isinstance(part, Formula):
        yield part
    elif is_dataclass(part):
        inner = [getattr(part, field.name) for field in fields(part) if field.name != "data"]
    elif isinstance(part, Mapping):
        inner = [*part, *part.values()]
    elif isinstance(part, list | tuple):
        inner = part
    for item in inner:
        yield from _formulas(item)


def _names(node: ast.AST) -> Iterator[str]:
    name = name_of(node)
    if name:
        yield name.removeprefix(CONFIG)
        return
    for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
        yield from _names(child)


def _read_by(formulas: Iterable[Formula]) -> set[str]:
    trees = {formula.text: formula.tree for formula in formulas}
    return {name for tree in trees.values() for name in _names(tree)}


@dataclass(frozen=True)
class Vocabulary:
    """What the families that we ship say. None of it is a misspelling."""

    formulas: Collection[str]
    settings: Collection[str]
    names: Collection[str]

    @classmethod
    def of(cls, families: Sequence[Family]) -> "Vocabulary":
        formulas = [formula for family in families for formula in _formulas(family)]
        settings = {name for family in families for name in family.settings}
        entries = {name for family in families for name in (*family.values, *family.defaults)}
        return cls({formula.text for formula in formulas}, settings, _read_by(formulas) | entries)


def _nearest(name: str, known: Iterable[str]) -> str | None:
    near = difflib.get_close_matches(name, sorted(set(known) - {name}), 1, _LIKENESS)
    return near[0] if near else None


def require_known_entries(family: Family, ours: Vocabulary) -> None:
    """Refuse a setting, a value or a default that nothing reads, and whose name is nearly one that counts."""
    read = _read_by(_formulas(family))
    tables = [
        ("setting", family.settings, ours.settings, family.settings.keys() & ours.settings),
        ("value", family.values, {*read, *ours.names}, read),
        ("default", family.defaults, {*read, *ours.names}, read),
    ]
    for kind, entries, known, meant in tables:
        for name in sorted(entries.keys() - known):
            if near := _nearest(name, meant):
                cause = f"the {kind} {name:.100} has no effect on {near}, which it nearly spells"
                raise Refusal(entries[name].where, cause, f"Write {near}.")


def require_known_keys(family: Family, config: Config | None, ours: Vocabulary) -> None:
    """Version 2 wants a default for each key that may be absent. Version 1 does where the key looks like a mistake."""
    formulas = list(_formulas(family))
    own = [formula for formula in formulas if formula.text not in ours.formulas]
    known = _read_by(formula for formula in formulas if formula.text in ours.formulas)
    known |= {*_FACTS, *family.values, *family.settings, *family.defaults}
    known |= {name for place in family.places for name in place.values}
    deciding = [formula for name, formula in family.settings.items() if name in ours.settings]
    for formula in own:
        for name in _names(formula.tree):
            if name in known or (name in ours.names if config is None else name in config):
                continue
            near = _nearest(name, [*known, *(ours.names if config is None else config.names())])
            is_whole_setting = formula in deciding and name_of(formula.tree) is not None
            if near or (config is not None and (family.version > 1 or is_whole_setting)):
                place = "a key that we know" if config is None else f"a key of {config.where}"
                fix = f"If the key is right and may be absent, add `{name:.100}: null` under `defaults`."
                cause = f"{name:.100} is neither a value, a setting nor {place}"
                raise Refusal(formula.where, cause, f"Did you mean {near}? {fix}" if near else fix)
