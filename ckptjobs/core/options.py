"""Options are typed fields. Each field is a flag, a manifest key, a Python keyword and a row of the docs."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ckptjobs.core.errors import Refusal


@dataclass(frozen=True)
class Flags:
    """Further spellings of a field's flag, such as `-f`. A manifest takes the long ones as keys too."""

    names: tuple[str, ...]


class Positional:
    """Marks a field that the command line gives without a flag."""


def flag(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")  # pydantic keeps some names, such as `json`, for itself


def _folder(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    if not (text := os.fspath(value)) or "\0" in text:
        raise ValueError("a path must not be empty or hold a NUL")
    return os.path.expanduser(text)


def _iteration(value: object) -> object:
    if value == "release" or re.fullmatch(r"[0-9]{1,18}", str(value)):
        return value if value == "release" else int(str(value))
    raise ValueError("an iteration is a whole number or the word release")


def _size(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", str(value).lower())
    if not match:
        raise ValueError("a size is written like 5GB, 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (" kmgt".index(match[2] or " ")))


def _listed(value: object) -> object:
    return (value,) if isinstance(value, str) else value


Folder = Annotated[Path, BeforeValidator(_folder)]
Origin = Annotated[str, BeforeValidator(_folder)]
"""A folder or a Hub id. It stays text, so that `./org/name` is never taken for an id."""
IterationOption = Annotated[int | Literal["release"], BeforeValidator(_iteration)]
Size = Annotated[int, BeforeValidator(_size), Field(gt=0)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]
"""A flag that may be repeated."""
Force = Annotated[bool, Flags(("-f",))]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    @classmethod
    def in_order(cls) -> list[str]:
        """The fields as a reader wants them: the required ones first, and those of every job last."""
        fields = cls.model_fields
        return sorted(fields, key=lambda name: (not fields[name].is_required(), name in JobOptions.model_fields))

    @classmethod
    def flags_of(cls, name: str) -> list[str]:
        """Empty for a positional field."""
        marks = cls.model_fields[name].metadata
        others = (text for mark in marks if isinstance(mark, Flags) for text in mark.names)
        return [] if Positional in marks else [flag(name), *others]

    @classmethod
    def meaning(cls, name: str) -> str:
        field = cls.model_fields[name]
        default = "" if field.is_required() or not field.default else f" Default: {field.default}."
        return " ".join(f"{field.description}{default}".split())

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """Each key that names a field -> the field."""
        others = ((text, name) for name in cls.model_fields for text in cls.flags_of(name)[1:] if text.startswith("--"))
        return {name: name for name in cls.model_fields} | {text[2:].replace("-", "_"): name for text, name in others}

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """Typed options from text or Python values, or a refusal that names the first wrong one by its flag."""
        spellings = cls.spellings()
        if unknown := next((key for key in values if key not in spellings), None):
            nearest = difflib.get_close_matches(unknown, spellings, 1, 0)
            raise Refusal(flag(unknown), "there is no such option", f"The nearest is {flag(nearest[0])}.")
        try:
            return cls.model_validate({spellings[key]: value for key, value in values.items()})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else ""
            message = first["msg"].removeprefix("Value error, ")
            message = message[0].lower() + message[1:]
            if not name:
                raise Refusal("options", message, "See --help.") from None
            cause = "this option is required" if first["type"] == "missing" else f"{message}, not {first['input']!r}"
            raise Refusal(flag(name), cause, f"It means: {cls.meaning(name)}") from None

    @classmethod
    def from_other_flags(cls, words: list[str]) -> dict[str, object] | None:
        """Field values for command-line words that are not our flags, or None if this command takes none."""
        return None


class JobOptions(Options):
    """What every job takes. A subclass names which of its own fields play these three parts."""

    input_field: ClassVar[str] = "input_dir"
    output_field: ClassVar[str] = "output_dir"
    force_field: ClassVar[str] = "force"

    dry_run: bool = False
    """Check everything, list what would be written and its size, and write nothing."""
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """Threads that read. The default is the number of cores, from 4 to 8."""

    def recorded(self) -> dict[str, Any]:
        """The options that decide the output's bytes, as JSON values."""
        return self.model_dump(mode="json", exclude={"dry_run", "workers", self.output_field, self.force_field})
