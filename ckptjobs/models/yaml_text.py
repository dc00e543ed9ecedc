"""A family's YAML as text, lists and tables that remember their lines, and one such table laid over another."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias, TypeVar

import yaml

from ckptjobs.core.errors import Refusal

MOST_BYTES = 1 << 18
_MOST_NESTING = 12
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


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
    try:
        events = yaml.parse(content, _Loader)
        documents = [_value(event, events, file, 0) for event in events if isinstance(event, yaml.NodeEvent)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Check the indentation, and put quotes around a value that holds {, [, a comma or a colon."
        raise Refusal(f"{file}, line {line}", f"this is not YAML: {error.problem}", fix) from None
    except yaml.YAMLError:
        raise Refusal(file, "this is not text in UTF-8", "Name a family's YAML file.") from None
    if len(documents) != 1 or not isinstance(documents[0], Table):
        fix = "`ckptjobs families llama` prints a family to start from."
        raise Refusal(f"{file}, line 1", "it must hold one table of `key: value` entries", fix)
    return documents[0]


def _value(event: yaml.Event, events: Iterator[yaml.Event], file: str, level: int) -> Value:
    where = f"{file}, line {event.start_mark.line + 1 if event.start_mark else 1}"
    if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
        raise Refusal(where, "a family has no tags and no aliases", "Write the value out, or name it under `values`.")
    if isinstance(event, yaml.ScalarEvent):
        return _at(Text(event.value), where)
    if level == _MOST_NESTING:
        raise Refusal(where, f"values are nested deeper than the limit of {_MOST_NESTING}", "Check the brackets.")
    items = _at(Items(), where)
    for inner in events:
        if isinstance(inner, yaml.CollectionEndEvent):
            break
        items.append(_value(inner, events, file, level + 1))
    if isinstance(event, yaml.SequenceStartEvent):
        return items
    table = _at(Table(), where)
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, Text):
            raise refuse(key, "a key must be a piece of text", "Put it in quotes if it begins with { or [.")
        if key in table:
            raise refuse(key, f"{key!r:.100} is here twice", "Keep one of them.")
        table[key] = value
    return table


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
