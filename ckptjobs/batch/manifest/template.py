"""Text with `{placeholders}`: filling it in, and finding the folders that it stands for."""

import os
import re
import string
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from typing_extensions import Self

from ckptjobs import storage
from ckptjobs.core.yaml_tree import Node
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.location import Location, Url, located, under

_NUMBERS = ("iteration", "target_tp")


@dataclass(frozen=True)
class Template:
    pieces: tuple[tuple[str, str | None, str], ...]
    """Literal text, then the name of the placeholder after it, and that one's format."""

    @classmethod
    def parse(cls, node: Node, text: str, names: Collection[str]) -> Self:
        fix = f"The placeholders here are {', '.join(f'{{{n}}}' for n in names)}. Write a brace itself as {{{{ or }}}}."
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError:
            raise node.refuse(f"{text!r} has a brace without its partner", fix) from None
        for _, name, spec, conversion in parsed:
            if name is not None and (name not in names or conversion):
                raise node.refuse(f"{text!r} has an unknown placeholder, {{{name}}}", fix)
            if spec and not (name in _NUMBERS and re.fullmatch(r"(0[0-9]{1,2})?d?", spec)):
                raise node.refuse(f"{{{name}:{spec}}} has an unknown format", "Pad a number like {iteration:07d}.")
        pieces = [(literal, name, spec or "") for literal, name, spec, _ in parsed]
        if pieces:
            pieces[0] = (os.path.expanduser(pieces[0][0]), *pieces[0][1:])
        return cls(tuple(pieces))

    @property
    def placeholders(self) -> set[str]:
        return {name for _, name, _ in self.pieces if name}

    @property
    def scheme(self) -> str:
        """Empty for a path in the file system."""
        start = located(self.pieces[0][0]) if self.pieces else None
        return start.scheme if isinstance(start, Url) else ""

    def uses(self, name: str) -> bool:
        return name in self.placeholders

    def starred(self, texts: Iterable[str]) -> Self:
        """With these in the place of each `*`."""
        left = iter(texts)
        pieces = [(re.sub(r"\*", lambda _: next(left), literal), name, spec) for literal, name, spec in self.pieces]
        return replace(self, pieces=tuple(pieces))

    def fill(self, values: Mapping[str, object]) -> str:
        text = ""
        for literal, name, spec in self.pieces:
            value = values[name] if name else ""
            text += literal + (format(value, spec) if isinstance(value, int) else str(value))
        return text

    def _split(self, base: Path, values: Mapping[str, object]) -> tuple[Location, str]:
        """The folder that holds an entry for each iteration, and the entry's name with a NUL for the number."""
        before, _, after = self.fill({**values, "iteration": "\0"}).partition("\0")
        folder, start = os.path.split(before)
        return under(base, folder), f"{start}\0{after.partition('/')[0]}"

    def parent(self, base: Path, values: Mapping[str, object]) -> Location:
        return self._split(base, values)[0]

    def iterations(self, base: Path, values: Mapping[str, object]) -> list[Iteration]:
        """Those that have an entry on disk, named exactly as `fill` would name it."""
        folder, name = self._split(base, values)
        pattern = re.compile("([0-9]{1,18}|release)".join(map(re.escape, name.split("\0"))))
        spec = next(spec for _, name, spec in self.pieces if name == "iteration")
        found = [match[1] for match in map(pattern.fullmatch, storage.names(folder)) if match]
        numbers: list[Iteration] = [int(text) for text in found if text.isdigit() and format(int(text), spec) == text]
        return ["release", *numbers] if "release" in found else numbers
