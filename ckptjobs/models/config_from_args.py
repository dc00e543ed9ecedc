"""Running a family's settings backwards: from Megatron's arguments to a Hugging Face config.

For `window_size: [sliding_window - 1, 0]` and the argument `[127, 0]`, the key `sliding_window` becomes 128. Where a
formula has several unknowns, the first is solved for. This may miss, so whoever asks must run the settings forwards
on the result and compare.
"""

import ast
import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.models.config import Config
from ckptjobs.models.family import Family
from ckptjobs.models.formula_names import CONFIG, Scope
from ckptjobs.models.formulas import FAULTS, is_constant, name_of, value_of
from ckptjobs.models.functions import FUNCTIONS, Unfit, equal

_UNDO: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.sub,
    ast.Sub: operator.add,
    ast.Mult: operator.truediv,
    ast.Div: operator.mul,
    ast.Pow: lambda value, power: value ** (1 / power),
}


def config_from(
    family: Family, args: Mapping[str, Any], facts: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """The keys that were `saved`, those that the arguments decide, and the family's defaults for the others."""
    solver = _Solver(family, args, facts, saved)
    for setting, formula in family.settings.items():
        solver.setting = setting
        with contextlib.suppress(Refusal, Unfit, RecursionError, *FAULTS):
            solver.solve(formula.tree, args.get(setting))
    scope = Scope(family, Config(_nested(solver.keys), family.name), facts)
    defaults = {}
    for key in family.defaults.keys() - solver.keys.keys():
        with contextlib.suppress(Refusal):
            value = scope.key(key)
            if value is not None or is_constant(family.defaults[key].tree):
                defaults[key] = value
    for key, formula in family.server_keys.items():
        with contextlib.suppress(Refusal):
            defaults[key] = formula(scope)
    return _nested(defaults | solver.keys)


def _nested(keys: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` becomes `{"a": {"b": 1}}`."""
    config: dict[str, Any] = {}
    for key in sorted(keys):
        *sections, last = key.split(".")
        section = config
        for name in sections:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[last] = keys[key]
    return config


class _Solver:
    def __init__(
        self, family: Family, args: Mapping[str, Any], facts: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> None:
        self.family, self.args, self.facts = family, args, facts
        self.keys = {key: saved[key] for key in family.saved_keys if key in saved}
        self.setting = ""
        self._settled = set(self.keys)

    def _scope(self) -> Scope:
        given = {name: self.args[name] for name in self.family.settings if name in self.args and name != self.setting}
        return Scope(self.family, Config(_nested(self.keys), self.family.name), {**given, **self.facts})

    def _value(self, node: ast.expr) -> Any:
        return value_of(node, self._scope())

    def _key(self, node: ast.expr) -> str | None:
        """The config's key that a name stands for, if it stands for one."""
        name = name_of(node)
        if name is None or name in self.family.values or name in self.facts:
            return None
        return None if name in self.family.settings and name != self.setting else name.removeprefix(CONFIG)

    def _behind(self, node: ast.expr) -> ast.expr:
        """The formula that a value's name stands for, or the node itself."""
        formula = self.family.values.get(name_of(node) or "")
        return self._behind(formula.tree) if formula else node

    def _set(self, key: str, value: Any) -> None:
        if key not in self._settled:
            self.keys[key] = value
        self._settled.add(key)

    def solve(self, node: ast.expr, value: Any) -> None:
        """Set keys so that the formula gives the value. None stands for an argument that is absent."""
        node = self._behind(node)
        key = self._key(node)
        match node:
            case ast.IfExp():
                self._choose(node, value)
            case ast.BoolOp(op=ast.Or()):
                last = node.values[-1]
                self.solve(node.values[0], self._value(last) if not value and is_constant(last) else value)
            case ast.BinOp(op=ast.Mult()) if value is None:
                self.solve(node.left, 0)
            case _ if value is None:
                pass
            case _ if key:
                self._set(key, value)
            case ast.BinOp() if type(node.op) in _UNDO:
                result = _UNDO[type(node.op)](value, self._value(node.right))
                self.solve(node.left, round(result) if equal(result, round(result)) else result)
            case ast.List():
                for item, one in zip(node.elts, value, strict=True):
                    self.solve(item, one)
            case ast.Call():
                backwards = FUNCTIONS[str(name_of(node.func))].backwards
                if backwards:
                    self.solve(node.args[0], backwards(value, *map(self._known, node.args[1:])))
            case _:
                self._decide(node, bool(value))

    def _known(self, node: ast.expr) -> Any:
        """None for what needs a key that is not solved yet."""
        with contextlib.suppress(Refusal, Unfit, *FAULTS):
            return self._value(node)
        return None

    def _choose(self, node: ast.IfExp, value: Any) -> None:
        for branch, taken in ((node.orelse, False), (node.body, True)):
            if is_constant(branch) and (self._value(branch) or None) == (value or None):
                self._decide(node.test, taken)
                if taken or not self._known(node.test):  # else an earlier setting has chosen the other branch
                    return
        if value is None:
            return
        if is_constant(node.orelse) or is_constant(node.body):
            self.solve(node.body if is_constant(node.orelse) else node.orelse, value)
            self._decide(node.test, is_constant(node.orelse))
        else:
            self.solve(node.body if self._value(node.test) else node.orelse, value)

    def _decide(self, node: ast.expr, holds: bool) -> None:
        """Set keys so that a condition holds, or does not."""
        node = self._behind(node)
        key = self._key(node)
        match node:
            case _ if key and holds:
                self._set(key, True)
            case _ if key:
                default = self._scope().key(key)
                if default:
                    self._set(key, False if default is True else None)
                self._settled.add(key)
            case ast.UnaryOp(op=ast.Not()) if self._key(node.operand):
                self.solve(node.operand, not holds)
            case ast.UnaryOp(op=ast.Not()):
                self._decide(node.operand, not holds)
            case ast.BoolOp():
                self._decide(node.values[0], holds)
            case ast.IfExp() if not holds:
                self._decide(node.test, False)
            case ast.Compare(ops=[ast.Eq()]) if holds:
                self.solve(node.left, self._value(node.comparators[0]))
            case ast.Compare(ops=[ast.NotEq() | ast.Gt()]) if not holds:
                self.solve(node.left, self._value(node.comparators[0]))
