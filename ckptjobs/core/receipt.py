"""`ckptjobs.json`: what made an output folder, from what, and each file's size and checksum."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ckptjobs.core import VERSION, limits
from ckptjobs.core.errors import Refusal
from ckptjobs.core.sources import SourceFile, parse_json

NAME = "ckptjobs.json"
FORMAT = 1

Iteration = int | Literal["release"]


@dataclass(frozen=True)
class Source:
    path: str
    iteration: Iteration | None
    fingerprint: str
    """Changes when the trainer saves this iteration again."""


@dataclass(frozen=True)
class Receipt:
    job: str
    options: Mapping[str, Any]
    source: Source
    files: Mapping[str, Mapping[str, Any]]
    """Name -> `size`, and `xxh128` as the `xxhsum -H2` command prints it."""
    details: Mapping[str, Any] = field(default_factory=dict)
    batch: Mapping[str, Any] | None = None
    """The manifest item that this output belongs to, if any."""
    tool_version: str = VERSION

    def write(self, folder: Path) -> None:
        with open(folder / NAME, "w", encoding="utf-8") as file:
            json.dump({"version": FORMAT, **asdict(self)}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())


def read(folder: Path) -> Receipt | None:
    """The folder's receipt, or None if it has none."""
    path = folder / NAME
    if not path.is_file():
        return None
    data = parse_json(SourceFile(path).whole(limits.JSON_BYTES), path)
    if isinstance(data.get("version"), int) and data["version"] > FORMAT:
        raise Refusal(path, f"this receipt has version {data['version']}, and we know {FORMAT}", "Upgrade ckptjobs.")
    try:
        known = {key.name: data[key.name] for key in fields(Receipt)}
        files = {name: {"size": sums["size"], "xxh128": sums["xxh128"]} for name, sums in data["files"].items()}
        maps = {"options": dict(data["options"]), "details": dict(data["details"]), "files": files}
        batch = data["batch"] and dict(data["batch"])
        known |= maps | {"source": Source(**data["source"]), "batch": batch}
        return Receipt(**known)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        fix = "Convert again to another folder, or remove the receipt."
        raise Refusal(path, f"this receipt is damaged ({type(error).__name__}: {error})", fix) from None
