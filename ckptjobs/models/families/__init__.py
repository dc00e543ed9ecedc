"""The families that we ship: a YAML file for each `model_type`, and under parts/ what several of them share."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptjobs.core import storage
from ckptjobs.core.errors import Refusal
from ckptjobs.models import yaml_text
from ckptjobs.models.config import Config
from ckptjobs.models.family import Family
from ckptjobs.models.family_file import family_from, listed
from ckptjobs.models.yaml_text import Table

_FOLDER = Path(__file__).parent
_IDENTITY = ("extends", "name", "model_type", "architecture", "rank")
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


def family_of(config: Mapping[str, Any], where: str) -> tuple[Family, Config]:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in model_types():
        fix = f"The known families are {', '.join(model_types())}."
        raise Refusal(where, f"its model_type is {kind!s:.80}, for which we know no Megatron layout", fix)
    family = shipped(kind)
    return family, Config(config, where, family.sections)
