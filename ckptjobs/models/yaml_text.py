"""A family's YAML as text, lists and tables that remember their lines, and one such table laid over another."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias, TypeVar

import yaml

from ckptjobs.core import yaml_tree
from ckptjobs.core.errors import Refusal

MOST_BYTES = 1 << 18


class Text(str):
    where = ""
    """The file and the line."""


class Items(list["Value"]):
    where = ""


class Table(dict[str, "Value"]):
    where = ""


Value: TypeAlias = Text | Items | Table
_Located = TypeVar("_Located", Text, Items, Table)

REMOVED = "removed"
"""The value that takes away an entry of the family that is extended."""


def refuse(value: object, cause: str, fix: str) -> Refusal:
    return Refusal(getattr(value, "where", "the family"), cause, fix)


def _at(value: _Located, where: str) -> _Located:
    value.where = where
    return value


def parse(content: bytes, file: str) -> Table:
    table = _value(yaml_tree.parse(content, Path(file), "family"))
    if not isinstance(table, Table):
        fix = "`ckptjobs families llama` prints a family to start from."
        raise Refusal(f"{file}, line 1", "it must hold one table of `key: value` entries", fix)
    return table


def _value(node: yaml_tree.Node) -> Value:
    where = f"{node.file}, line {node.line}"
    if isinstance(node.value, list):
        return _at(Items(map(_value, node.value)), where)
    if isinstance(node.value, dict):
        values = {key: _value(child) for key, child in node.value.items()}
        return _at(Table({_at(Text(key), value.where): value for key, value in values.items()}), where)
    return _at(Text(node.spelling), where)


def dump(table: Mapping[str, object]) -> str:
    """All scalars are text to us, so none needs quotes to keep it from being a number. The first keys name it."""

    class Dumper(yaml.BaseDumper):
        pass

    Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text)))
    Dumper.add_multi_representer(
        list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
    )
    Dumper.add_multi_representer(
        dict, lambda dumper, entries: dumper.represent_mapping("tag:yaml.org,2002:map", entries)
    )
    names_first = sorted(table, key=lambda key: not isinstance(table[key], str))
    return yaml.dump({key: table[key] for key in names_first}, Dumper=Dumper, width=120, sort_keys=False)


def merged(base: Table, over: Table) -> Table:
    """Tables are merged key by key. Any other value replaces the one below it, and so does a rule's `hf`."""
    result = _at(Table(base), over.where)
    for key, value in over.items():
        below = result.get(key)
        if value == REMOVED:
            if below is None:
                raise refuse(
                    key, f"there is no {key!r:.100} to remove", "`ckptjobs families NAME` prints what there is."
                )
            del result[key]
        elif isinstance(below, Table) and isinstance(value, Table) and key != "hf":
            result[key] = merged(below, value)
        else:
            result[key] = value
    return result
