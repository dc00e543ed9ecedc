"""The families that we ship: a YAML file for each `model_type`, and under parts/ what several of them share."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptjobs import storage
from ckptjobs.core.errors import Refusal
from ckptjobs.models import misspellings, yaml_text
from ckptjobs.models.config import Config
from ckptjobs.models.family import Family
from ckptjobs.models.family_file import VERSION, family_from, listed, version_of
from ckptjobs.models.yaml_text import Table
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile

START_A_FAMILY = (
    "To describe a family of your own, `ckptjobs families` lists ours, `ckptjobs families NAME` prints one to start "
    "from, and --family takes the file."
)

_FOLDER = Path(__file__).parent
_IDENTITY = ("extends", "name", "model_type", "architecture", "rank", "built_by", "caveat")
"""What a family does not take over from one that it extends."""


@functools.cache
def _names(folder: str) -> list[str]:
    return [folder + name.removesuffix(".yaml") for name in storage.names(_FOLDER / folder) if name.endswith(".yaml")]


def model_types() -> list[str]:
    return sorted(_names(""))


@functools.cache
def _file(name: str) -> Table:
    return yaml_text.parse(storage.read_bytes(_FOLDER / f"{name}.yaml"), f"{name}.yaml")


def _ancestors(data: Table) -> list[str]:
    """All that it extends, each once and before whatever extends it."""
    found = []
    for name in listed(data.get("extends")):
        if name not in (*_names(""), *_names("parts/")):
            raise yaml_text.refuse(name, f"there is no family {name!s:.80}", "`ckptjobs families` lists them.")
        found += [*_ancestors(_file(str(name))), str(name)]
    return list(dict.fromkeys(found))


def _extended(data: Table) -> Family:
    whole = Table()
    for name in _ancestors(data):
        whole = yaml_text.merged(whole, _file(name))
    for key in _IDENTITY:
        whole.pop(key, None)
    return family_from(yaml_text.merged(whole, data))


@functools.cache
def shipped(model_type: str) -> Family:
    return _extended(_file(model_type))


def from_file(path: Location) -> Family:
    """A user's own family."""
    if not storage.is_file(path):
        raise Refusal(path, "there is no such file", "`ckptjobs families NAME` prints a family to start from.")
    data = yaml_text.parse(SourceFile(path).whole(yaml_text.MOST_BYTES), str(path))
    version_of(data)  # before anything else, as a later format may have any keys
    family = _extended(data)
    misspellings.require_known_entries(family, _vocabulary())
    return family


@functools.cache
def _vocabulary() -> misspellings.Vocabulary:
    return misspellings.Vocabulary.of([shipped(name) for name in model_types()])


def require_known_keys(own: Family, config: Config | None) -> None:
    """Refuse a user's formula that reads a key which is not there. `config` is None for a run with no origin."""
    misspellings.require_known_keys(own, config, _vocabulary())


def as_yaml(family: Family) -> str:
    """All of it in one text, which `from_file` takes."""
    entries = {key: value for key, value in family.data.items() if key != "extends"}
    return yaml_text.dump({"version": str(VERSION), **entries})


def named(kind: object, where: str) -> Family:
    if not isinstance(kind, str) or kind not in model_types():
        fix = f"The known families are {', '.join(model_types())}. {START_A_FAMILY}"
        raise Refusal(where, f"the model_type is {kind!s:.80}, for which we know no Megatron layout", fix)
    return shipped(kind)


def family_of(config: Mapping[str, Any], where: str, own: Family | None = None) -> tuple[Family, Config]:
    """A user's `own` family holds whatever the config's `model_type`."""
    family = own or named(config.get("model_type"), where)
    keys = Config(config, where, family.sections)
    if own:
        require_known_keys(own, keys)
    return family, keys
