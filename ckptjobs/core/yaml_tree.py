"""YAML as a tree of text that remembers its lines.

YAML's own typing reads `0002000` as octal and `4:00:00` as seconds, so every scalar stays text until a model types it.
"""

import difflib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import in_our_case, refuse_url

MOST_BYTES = 1 << 20
MOST_NESTING = 16
MOST_VALUES = 200_000  # an alias counts as all that it stands for

Model = TypeVar("Model", bound=BaseModel)
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_FIX = "Fix that line."


@dataclass(frozen=True, slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    file: Path
    line: int
    key: str = "the file"
    """What messages call this value."""
    weight: int = 1
    depth: int = 0
    spelling: str = ""
    """Of a scalar. Its `value` is None if this is empty or a null."""

    def refuse(self, cause: str, fix: str = _FIX) -> Refusal:
        return Refusal(f"{self.file}, line {self.line}", cause, fix)

    def plain(self) -> object:
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return self.value

    def text(self) -> str:
        """One line of text, such as a path."""
        if not isinstance(self.value, str) or not self.value:
            raise self.refuse(f"{self.key} must be a piece of text", "Put it in quotes if it begins with {, [ or ~.")
        if has_control(self.value):
            raise self.refuse(f"{self.key} holds a control character: {self.value!r}", "Remove it.")
        return self.value

    def path(self, check: Callable[[str], object] = refuse_url) -> str:
        text = self.text()
        try:
            check(text)
        except Refusal as refusal:
            raise self.refuse(f"{refusal.where:.200}: {refusal.cause}", refusal.fix) from None
        return text

    def mapping(self, keys: Collection[str] | None = None) -> "dict[str, Node]":
        """The entries, which may only have these keys. A key with nothing under it has none."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.refuse(f"{self.key} must hold `key: value` entries", "Check the indentation and the colons.")
        for key, child in self.value.items():
            if keys is not None and key not in keys:
                nearest = difflib.get_close_matches(key[:100], keys, 1, 0)[0]
                raise child.refuse(f"{key!r} is not a key of {self.key}", f"The nearest valid key is `{nearest}`.")
        return self.value

    def typed(self, model: type[Model]) -> Model:
        kinds = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
        entries = self.mapping(kinds)
        try:
            return model.model_validate({key: in_our_case(child.plain(), kinds[key]) for key, child in entries.items()})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else self.key
            if first["type"] == "missing":
                raise self.refuse(f"{self.key} lacks the key `{name}`") from None
            message = first["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
            raise entries.get(name, self).refuse(f"{name} is {first['input']!r:.200}, but {message}") from None


def has_control(text: str) -> bool:
    return any(letter < " " or "\x7f" <= letter <= "\x9f" for letter in text)


class _Builder:
    def __init__(self, file: Path, kind: str, events: Iterator[yaml.Event]) -> None:
        self._file, self._name, self._events = file, f"the {kind}", events
        self._anchors: dict[str, Node] = {}

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._node(event, 0)

    def _node(self, event: yaml.NodeEvent, level: int) -> Node:
        node = Node(None, self._file, event.start_mark.line + 1 if event.start_mark else 1, self._name)
        if tag := getattr(event, "tag", None):
            raise node.refuse(f"{self._name} may have no tags, such as {tag!r}", "Put the value in quotes.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.refuse(f"*{event.anchor} names no earlier &anchor", "Put the value in quotes.")
            node = self._anchors[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in event.value):
                raise node.refuse(f"{event.value!r:.200} holds an escape that is no character", "Remove it.")
            try:
                os.fsencode(event.value)
            except UnicodeEncodeError:
                cause = f"{event.value!a:.200} cannot be part of a path in this locale"
                raise node.refuse(cause, "Use a UTF-8 locale, or set PYTHONUTF8=1.") from None
            is_null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            node = Node(None if is_null else event.value, node.file, node.line, node.key, spelling=event.value)
        elif level < MOST_NESTING:
            node = self._collection(node, isinstance(event, yaml.MappingStartEvent), level)
        else:
            node = replace(node, depth=1)
        if level + node.depth > MOST_NESTING:
            raise node.refuse(f"values are nested deeper than the limit of {MOST_NESTING}")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, node: Node, is_mapping: bool, level: int) -> Node:
        children, weight = [], 1
        while isinstance(event := next(self._events), yaml.NodeEvent):
            children.append(self._node(event, level + 1))
            if (weight := weight + children[-1].weight) > MOST_VALUES:
                cause = f"with its aliases written out, this has more than the limit of {MOST_VALUES} values"
                raise node.refuse(cause, f"Split {self._name}.")
        node = replace(node, value=children, weight=weight, depth=1 + max((c.depth for c in children), default=0))
        if not is_mapping:
            return node
        entries: dict[str, Node] = {}
        for key, child in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise key.refuse("a key must be a word", "Put a value in quotes if it begins with {.")
            if key.value in entries:
                raise key.refuse(f"the key {key.value!r} is on line {entries[key.value].line} too", "Keep one of them.")
            entries[key.value] = replace(child, line=key.line, key=f"`{key.value}`")
        return replace(node, value=entries)


def parse(data: bytes, file: Path, kind: str) -> Node:
    """`kind` is what messages call the file."""
    if len(data) > MOST_BYTES:
        raise Refusal(file, f"this is larger than a {kind}'s limit of {MOST_BYTES} bytes", f"Split the {kind}.")
    try:
        documents = list(_Builder(file, kind, yaml.parse(data, _Loader)).documents())
    except yaml.reader.ReaderError as error:
        place = Node(None, file, data.count(b"\n", 0, error.position) + 1)
        raise place.refuse(f"this is not plain UTF-8 text ({error.reason})", "Save the file as UTF-8.") from None
    except UnicodeError as error:
        raise Refusal(file, f"this holds an escape that is no character ({error})", "Remove it.") from None
    except yaml.MarkedYAMLError as error:
        place = Node(None, file, error.problem_mark.line + 1 if error.problem_mark else 1)
        first = error.context_mark.line if error.context_mark and "block" not in str(error.context) else place.line - 1
        lines = data.decode(errors="replace").split("\n")
        shown = "".join(lines[first : first + 1]).rstrip("\r")  # with `repr`, a no-break space or a tab is visible
        fix = "Use plain spaces, not tabs or no-break spaces, and quotes around a value with {, [, %, # or `: `."
        raise place.refuse(
            f"this is not valid YAML: {error.problem}; line {first + 1} is {shown!r:.200}", fix
        ) from None
    documents = [document for document in documents if document.value is not None]
    if not documents:
        raise Refusal(file, f"this {kind} is empty", "Write one, as the manual shows.")
    if documents[1:]:
        raise documents[1].refuse("a second YAML document begins here", "Remove the `---` line.")
    return documents[0]
