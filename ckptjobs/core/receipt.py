"""`ckptjobs.json`: what made an output folder, from what, and each file's size and checksum."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from xxhash import xxh3_128_hexdigest

from ckptjobs.core import VERSION, limits
from ckptjobs.core.errors import Corrupt, Refusal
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
            data = {"version": FORMAT, **asdict(self)}
            json.dump(data | {"xxh128": _checksum(data)}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())


def _checksum(data: Mapping[str, Any]) -> str:
    return xxh3_128_hexdigest(json.dumps({key: data[key] for key in data if key != "xxh128"}).encode())


def read(folder: Path, checked: bool = False) -> Receipt | None:
    """The folder's receipt, or None if it has none. `checked` also holds it to its own checksum."""
    path = folder / NAME
    if not path.is_file():
        return None
    fix = "Convert again to another folder, or remove the receipt."
    try:
        data = parse_json(SourceFile(path).whole(limits.JSON_BYTES), path)
    except Refusal as refusal:
        raise Corrupt(path, refusal.cause, fix) from None
    if isinstance(data.get("version"), int) and data["version"] > FORMAT:
        raise Refusal(path, f"this receipt has version {data['version']}, and we know {FORMAT}", "Upgrade ckptjobs.")
    if checked and data.get("xxh128") != _checksum(data):
        raise Corrupt(path, "this receipt was changed after it was written", fix)
    try:
        known = {key.name: data[key.name] for key in fields(Receipt)}
        files = {name: {"size": sums["size"], "xxh128": sums["xxh128"]} for name, sums in data["files"].items()}
        maps = {"options": dict(data["options"]), "details": dict(data["details"]), "files": files}
        batch = data["batch"] and dict(data["batch"])
        known |= maps | {"source": Source(**data["source"]), "batch": batch}
        return Receipt(**known)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Corrupt(path, f"this receipt is damaged ({type(error).__name__}: {error})", fix) from None
