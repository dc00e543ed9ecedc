"""A plan says where each byte of an output folder comes from."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ckptjobs.engine.receipt import Source
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy

_MOST_FILES_A_UNIT = 16


@dataclass(frozen=True, slots=True)
class Trailer:
    """Bytes that depend on the CRC-32 of each tensor before them in the file, as a zip archive's do."""

    size: int
    render: Callable[[Sequence[int]], bytes]


Part = bytes | Lazy | Trailer

Figures = Mapping[str, Sequence[float]]
"""What writing has found out about values, by tensor. It is noted with a finished unit, for the job that publishes."""


def size_of(part: Part) -> int:
    if isinstance(part, bytes):
        return len(part)
    return part.size if isinstance(part, Trailer) else part.nbytes


@dataclass(frozen=True)
class File:
    name: str
    """The path inside the output folder."""
    parts: Sequence[Part]
    tensor_names: Callable[[], Mapping[Lazy, str]] = dict
    """Gives the parts that must be finite, with their names. It is called only if some part is not."""
    figures: Callable[[], Figures] = dict
    """It is called once the file is written."""

    @cached_property
    def size(self) -> int:
        return sum(map(size_of, self.parts))


Unit = Sequence[File]
"""Files that are written side by side, block by block, because they share their sources."""


def unit_size(unit: Unit) -> int:
    return sum(file.size for file in unit)


def figures_of(unit: Unit) -> Figures:
    return {name: numbers for file in unit for name, numbers in file.figures().items()}


def json_file(name: str, value: object) -> File:
    return File(name, [(json.dumps(value, indent=2) + "\n").encode()])


def alone(files: Iterable[File]) -> list[Unit]:
    return [(file,) for file in files]


def together(files: Sequence[File]) -> list[Unit]:
    """Units for ranks that are columns of the same source tensors, which are then read once for a whole unit."""
    return [files[first : first + _MOST_FILES_A_UNIT] for first in range(0, len(files), _MOST_FILES_A_UNIT)]


class Measurement(NamedTuple):
    details: Mapping[str, object]
    """For the receipt."""
    text: str
    """Printed once the output is in place."""


@dataclass(frozen=True)
class Plan:
    source: Source
    units: Sequence[Unit]
    replaces: Sequence[str] = ()
    """Regular expressions for the files of an old output of this format that has no receipt. Forcing deletes these
    and files named like the plan's, and no others. A group `iteration` must have one value in the whole folder, and a
    group `weights` must match in at least one name."""
    other_inputs: Sequence[Location] = ()
    """Input folders besides the source's, such as an origin."""
    details: Mapping[str, object] = field(default_factory=dict)
    """What the receipt should say besides the options, as JSON values."""
    advice: str = ""
    """Printed once the output is in place."""
    home: Location | None = None
    """The save's own folder, if the source is a subfolder of it."""
    overview: Callable[[], str] | None = None
    """What a dry run prints before the files."""
    measure: Callable[[Figures], Measurement] | None = None
    """Sums up all files' figures."""

    @property
    def account(self) -> dict[str, object]:
        """The receipt's `details`."""
        return {**self.details, "advice": self.advice} if self.advice else dict(self.details)

    @property
    def files(self) -> list[File]:
        return [file for unit in self.units for file in unit]
