"""The formulas in a family's file, such as `num_attention_heads * kv_channels` or `not tie_word_embeddings`.

They look like Python, but Python never runs them. `value_of` works them out, and knows only arithmetic, comparisons,
`and`, `or`, `not`, `a if b else c`, lists, and the functions of `FUNCTIONS`.
"""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ckptjobs.core.errors import Refusal
from ckptjobs.models.functions import FUNCTIONS, Unfit

FAULTS = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
"""What values of the wrong kind raise."""

_MOST_LETTERS = 400
_CONSTANTS = {"true": True, "false": False, "null": None}
_ARITHMETIC: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}
_COMPARISONS: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.List, ast.Dict, ast.Call, ast.Load, ast.IfExp),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, ast.Compare),
    *_ARITHMETIC,
    *_COMPARISONS,
)


class Names(Protocol):
    """What gives a formula's names their values."""

    @property
    def where(self) -> str: ...

    def __getitem__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Formula:
    text: str
    where: str
    """The file and the line."""

    def __post_init__(self) -> None:
        try:
            _parsed(self.text)
        except Unfit as fault:
            fix = "A formula holds names, numbers, 'text', lists, arithmetic, comparisons, and, or, not, if and else."
            raise Refusal(self.where, f"{self.text!r:.100} {fault}", fix) from None

    @property
    def tree(self) -> ast.expr:
        return _parsed(self.text)

    def __call__(self, names: Names) -> Any:
        try:
            return value_of(self.tree, names)
        except Unfit as fault:
            raise self.refuse(names, str(fault)) from None
        except FAULTS:
            raise self.refuse(names, f"`{self.text}` cannot be worked out from its values") from None

    def count(self, names: Names, least: int = 1) -> int:
        value = self(names)
        if type(value) is not int or not least <= value < 1 << 40:
            raise self.refuse(names, f"{self.text} is {value!s:.50}, not a count")
        return value

    def refuse(self, names: Names, cause: str) -> Refusal:
        fix = f"Fix the config, or name the model that was trained. The family reads it in {self.where}."
        return Refusal(names.where, cause, fix)


@functools.cache
def _parsed(text: str) -> ast.expr:
    if len(text) > _MOST_LETTERS:
        raise Unfit(f"is longer than the limit of {_MOST_LETTERS} letters")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise Unfit("is no formula") from None
    for node in ast.walk(tree):
        if not _is_allowed(node):
            raise Unfit("is no formula that a family may hold")
        if isinstance(node, ast.Call) and name_of(node.func) not in FUNCTIONS:
            raise Unfit(f"calls {ast.unparse(node.func)}, but the only functions are {', '.join(FUNCTIONS)}")
    return tree


def _is_allowed(node: ast.AST) -> bool:
    match node:
        case ast.Attribute():
            return name_of(node) is not None
        case ast.Compare():
            return len(node.ops) == 1
        case ast.Dict():
            return None not in node.keys
        case ast.Constant():
            return node.value is None or isinstance(node.value, int | float | str)
    return isinstance(node, _SYNTAX)


def name_of(node: ast.AST) -> str | None:
    """A name, which may have dots, as `rope_parameters.rope_theta` has. None for any other formula."""
    if isinstance(node, ast.Name) and node.id not in _CONSTANTS:
        return node.id
    if isinstance(node, ast.Attribute):
        outer = name_of(node.value)
        return outer and f"{outer}.{node.attr}"
    return None


def is_constant(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id in _CONSTANTS)


def value_of(node: ast.expr, names: Names) -> Any:
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return _CONSTANTS[node.id] if node.id in _CONSTANTS else names[node.id]
        case ast.Attribute():
            return names[str(name_of(node))]
        case ast.List():
            return [value_of(item, names) for item in node.elts]
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            return {value_of(key, names): value_of(value, names) for key, value in pairs if key}
        case ast.Subscript():
            return value_of(node.value, names)[value_of(node.slice, names)]
        case ast.IfExp():
            return value_of(node.body if value_of(node.test, names) else node.orelse, names)
        case ast.BoolOp():
            return _first_that_decides(node, names)
        case ast.UnaryOp(op=ast.Not()):
            return not value_of(node.operand, names)
        case ast.UnaryOp():
            return -_number(node.operand, names)
        case ast.BinOp():
            return _ARITHMETIC[type(node.op)](_number(node.left, names), _number(node.right, names))
        case ast.Compare():
            return _COMPARISONS[type(node.ops[0])](value_of(node.left, names), value_of(node.comparators[0], names))
    assert isinstance(node, ast.Call)
    return _called(node, names)


def _first_that_decides(node: ast.BoolOp, names: Names) -> Any:
    deciding = isinstance(node.op, ast.Or)
    for operand in node.values[:-1]:
        value = value_of(operand, names)
        if bool(value) == deciding:
            return value
    return value_of(node.values[-1], names)


def _number(node: ast.expr, names: Names) -> float:
    value = value_of(node, names)
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise Unfit(f"{ast.unparse(node)} is {value!s:.50}, not a number")
    number: float = value
    return number


def _called(node: ast.Call, names: Names) -> Any:
    function = FUNCTIONS[str(name_of(node.func))]
    arguments = [value_of(argument, names) for argument in node.args]
    try:
        return function.forwards(*(names[name] for name in function.needs), *arguments)
    except Unfit as wanted:
        raise Unfit(f"{ast.unparse(node.args[0])} is {arguments[0]!s:.50}, not {wanted}") from None
