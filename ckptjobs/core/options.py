"""Options are typed fields. Each field is a flag, a manifest key, a Python keyword and a row of the docs."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator, ValidationError
from typing_extensions import Self

from ckptjobs.core.errors import Refusal
from ckptjobs.core.url import Url, located


@dataclass(frozen=True)
class Flags:
    """Further spellings of a field's flag, such as `-f`. A manifest takes the long ones as keys too."""

    names: tuple[str, ...]


class Positional:
    """Marks a field that the command line gives without a flag."""


def flag(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")  # pydantic keeps some names, such as `json`, for itself


def refuse_url(text: str) -> None:
    """`Path` folds the two slashes of a URL into one."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise Refusal(str(location(text)), "this is a URL, and a path in the file system is needed", "Name a path.")


def location(value: object) -> Path | Url:
    if isinstance(value, Url):
        return value
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path must be a text")
    text = os.fspath(value)
    if not text or "\0" in text:
        raise ValueError("a path must not be empty or hold a NUL")
    found = located(os.path.expanduser(text))
    if isinstance(found, Url) and re.search("[:@]", found.host):
        fix = "Leave them out. Keys and an endpoint come from the environment, or from a profile."
        raise Refusal(f"{found.scheme}://...", "this URL has a user, a password or a port", fix)
    if isinstance(found, Path) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise Refusal(text, "this URL has lost a slash", "Write it with ://, and in Python as a str and not a Path.")
    return found


def _local_path(value: object) -> Path:
    found = location(value)
    if isinstance(found, Url):
        raise ValueError("this must be a path in the file system")
    return found


def _model_name(value: object) -> object:
    if not isinstance(value, str | os.PathLike | Url):
        return value
    found = location(value)
    return str(found) if isinstance(found, Url) else os.path.expanduser(str(value))


def _iteration(value: object) -> object:
    if value == "release" or re.fullmatch(r"[0-9]{1,18}", str(value)):
        return value if value == "release" else int(str(value))
    raise ValueError("an iteration is a whole number or the word release")


def _iteration_or_word(value: object) -> object:
    if value in get_args(BestOrFinal):
        return value
    try:
        return _iteration(value)
    except ValueError:
        raise ValueError("an iteration is a whole number, or one of the words release, best and final") from None


def _fixed_words(annotation: object) -> list[object]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for inner in get_args(annotation) for word in _fixed_words(inner)]


def in_our_case(value: object, annotation: object) -> object:
    """A fixed word of this type, in whichever letter case it was typed, as we spell it. Other values stay."""
    is_word = isinstance(value, str) and value.lower() in _fixed_words(annotation)
    return str(value).lower() if is_word else value


def _size(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", str(value).lower())
    if not match:
        raise ValueError("a size is written like 5GB, 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (" kmgt".index(match[2] or " ")))


def _listed(value: object) -> object:
    return (value,) if isinstance(value, str) else value


Folder = Annotated[Path | Url, PlainValidator(location), PlainSerializer(str, when_used="json")]
"""In any store."""
LocalPath = Annotated[Path, BeforeValidator(_local_path)]
"""On a file system."""
ModelName = Annotated[str, BeforeValidator(_model_name)]
"""A folder or a Hub id. It stays text, so that `./org/name` is never taken for an id."""
BestOrFinal = Literal["best", "final"]
ItemIteration = Annotated[int | Literal["release"], BeforeValidator(_iteration)]
IterationOption = Annotated[int | Literal["release"] | BestOrFinal, BeforeValidator(_iteration_or_word)]
Size = Annotated[int, BeforeValidator(_size), Field(gt=0)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]
"""A flag that may be repeated."""
Force = Annotated[bool, Flags(("-f",))]

_EVERYDAY = (
    *("input_dir", "output_dir", "origin_hf_dir", "to", "iteration", "dtype"),
    *("target_tp", "target_pp", "target_ep", "force", "dry_run"),
)


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True, protected_namespaces=()
    )

    example: ClassVar[str] = ""
    """The words after the command's name, with which its help ends."""
    short_form: ClassVar[tuple[str, ...]] = ()
    """Fields that the command line may also give without their flags, in this order."""

    @classmethod
    def sections(cls) -> dict[str, list[str]]:
        """The fields as a reader wants them: those that are required, the everyday ones, and the others."""
        everyday = [name for name in _EVERYDAY if name in cls.model_fields and cls.flags_of(name)]
        ordered = list(dict.fromkeys([*everyday, *cls.model_fields]))
        required = [field for field in ordered if cls.model_fields[field].is_required()]
        optional = [field for field in ordered if field not in required]
        if not issubclass(cls, JobOptions):
            return {"required": required, "options": optional}
        others = sorted(field for field in optional if field not in everyday)
        everyday = [field for field in optional if field in everyday]
        return {"required": required, "everyday options": everyday, "other options": others}

    @classmethod
    def flags_of(cls, field: str) -> list[str]:
        """Empty for a positional field."""
        marks = cls.model_fields[field].metadata
        others = (text for mark in marks if isinstance(mark, Flags) for text in mark.names)
        return [] if Positional in marks else [flag(field), *others]

    @classmethod
    def meaning(cls, name: str) -> str:
        field = cls.model_fields[name]
        default = "" if field.is_required() or not field.default else f" Default: {field.default}."
        return " ".join(f"{field.description}{default}".split())

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """Each key that names a field -> the field."""
        others = ((text, name) for name in cls.model_fields for text in cls.flags_of(name) if text.startswith("--"))
        return {name: name for name in cls.model_fields} | {text[2:].replace("-", "_"): name for text, name in others}

    def given(self, fields: Iterable[str]) -> list[str]:
        """Those of the fields that differ from their defaults."""
        defaults = type(self).model_fields
        return [field for field in fields if field in defaults and getattr(self, field) != defaults[field].default]

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """Typed options from text or Python values, or a refusal that names the first wrong one by its flag."""
        spellings = cls.spellings()
        if unknown := next((key for key in values if key not in spellings), None):
            nearest = difflib.get_close_matches(unknown, spellings, 1, 0)
            raise Refusal(flag(unknown), "there is no such option", f"The nearest is {flag(nearest[0])}.")
        keys: dict[str, str] = {}
        for key in values:
            if keys.setdefault(spellings[key], key) != key:
                raise Refusal(flag(key), f"{flag(keys[spellings[key]])} is the same option", "Give one of them.")
        try:
            fields = cls.model_fields
            return cls.model_validate(
                {name: in_our_case(values[key], fields[name].annotation) for name, key in keys.items()}
            )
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
    """What every job takes. Each also has `input_dir`, `output_dir` and `force`."""

    reads_a_model: ClassVar[bool] = False
    """To a manifest, a model's folder is that model, even if the saves of its training lie inside it."""

    dry_run: bool = False
    """Check everything, list what would be written and its size, and write nothing."""
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """Blocks of 4 MiB that are under way at once. The default is the number of cores, from 8 to 16. A slow file
    system gets more requests at once without it."""
    allow_non_finite: bool = False
    """Write NaN and infinite values as they are. The default refuses them."""
    public: bool = False
    """Allow an hf:// output whose repository is public. A repository that ckptjobs creates is always private."""

    @classmethod
    def takes_target_tp(cls, given: Mapping[str, object]) -> bool:
        """Whether a run with these options has a degree, so that one in a manifest's `defaults` is meant for it."""
        return "target_tp" in cls.model_fields

    def recorded(self) -> dict[str, Any]:
        """The options that decide the output's bytes, as JSON values."""
        return self.model_dump(mode="json", exclude={"dry_run", "workers", "public", "output_dir", "force"})

    def published(self) -> dict[str, Any]:
        """`recorded`, as the receipt has them. It goes wherever the model goes."""
        return self.recorded()
