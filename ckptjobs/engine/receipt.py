"""`ckptjobs.json`: what made an output folder, from what, and each file's size and checksum."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from xxhash import xxh3_128, xxh3_128_hexdigest

from ckptjobs import storage
from ckptjobs.core import VERSION, limits
from ckptjobs.core.errors import Corrupt, Refusal
from ckptjobs.storage.location import Location, Url
from ckptjobs.storage.sources import parse_json
from ckptjobs.storage.store import Status

NAME = "ckptjobs.json"
FORMAT = 1
LARGE = 16 << 20
"""A file up to this size is simply read again to see whether it was edited."""
_READ_AT_ONCE, _FETCH_AT_ONCE = 4 << 20, 8 << 20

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
    """Name -> `size`, and `xxh128` as the `xxhsum -H2` command prints it. A large file has `times` too."""
    details: Mapping[str, Any] = field(default_factory=dict)
    batch: Mapping[str, Any] | None = None
    """The manifest item that this output belongs to, if any."""
    tool_version: str = VERSION

    def encoded(self) -> bytes:
        data = {"version": FORMAT, **asdict(self)}
        return json.dumps(data | {"xxh128": _checksum(data)}, indent=2).encode()

    def write(self, folder: Path) -> None:
        storage.write_flushed(folder / NAME, self.encoded())


def times_of(file: Status) -> list[int] | None:
    """While these stay the same, a large file is unchanged: no program can set a ctime back."""
    return [file.st_mtime_ns, file.st_ctime_ns] if file.st_size > LARGE else None


def file_entry(path: Location, size: int, checksum: str) -> dict[str, Any]:
    """What `Receipt.files` says of a file that has just been written."""
    found = storage.fresh_status(path) if size > LARGE else None
    times = {"times": times_of(found)} if found else {}
    return {"size": size, "xxh128": checksum, **times}


def file_checksum(path: Location) -> str:
    digest, position = xxh3_128(), 0
    most = _FETCH_AT_ONCE if isinstance(path, Url) else _READ_AT_ONCE
    while data := storage.read_bytes(path, most, start=position):
        digest.update(data)
        position += len(data)
    return digest.hexdigest()


def _checksum(data: Mapping[str, Any]) -> str:
    return xxh3_128_hexdigest(json.dumps({key: data[key] for key in data if key != "xxh128"}).encode())


def _known_of(entry: Mapping[str, Any]) -> dict[str, Any]:
    times = {"times": entry["times"]} if "times" in entry else {}
    return {"size": entry["size"], "xxh128": entry["xxh128"], **times}


def read(folder: Location, checked: bool = False) -> Receipt | None:
    """The folder's receipt, or None if it has none. `checked` also verifies its own checksum."""
    path = folder / NAME
    if not storage.is_file(path):
        return None
    fix = "Convert again to another folder, or remove the receipt."
    try:
        data = parse_json(storage.read_bytes(path, limits.JSON_BYTES), path)
    except Refusal as refusal:
        raise Corrupt(path, refusal.cause, fix) from None
    if isinstance(data.get("version"), int) and data["version"] > FORMAT:
        raise Refusal(path, f"this receipt has version {data['version']}, and we know {FORMAT}", "Upgrade ckptjobs.")
    if checked and data.get("xxh128") != _checksum(data):
        raise Corrupt(path, "this receipt was changed after it was written", fix)
    try:
        known = {key.name: data[key.name] for key in fields(Receipt)}
        files = {name: _known_of(entry) for name, entry in data["files"].items()}
        maps = {"options": dict(data["options"]), "details": dict(data["details"]), "files": files}
        batch = data["batch"] and dict(data["batch"])
        known |= maps | {"source": Source(**data["source"]), "batch": batch}
        return Receipt(**known)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Corrupt(path, f"this receipt is damaged ({type(error).__name__}: {error})", fix) from None
