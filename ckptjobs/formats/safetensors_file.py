"""One safetensors file: a JSON header that gives each tensor's dtype, shape and byte range, then the bytes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from ckptjobs.core import dtypes, limits
from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.plan import File
from ckptjobs.core.reader import Reader
from ckptjobs.core.sources import Record, SourceFile, parse_json
from ckptjobs.core.stored import Stored, checked_shape

_CUT_SHORT = "cut short"


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, Lazy]
    metadata: dict[str, Any]


def parse(header: bytes, file: SourceFile) -> Contents:
    """The tensors that a header describes, which must fill the rest of the file exactly once."""
    entries = parse_json(header, file.path)
    metadata = entries.pop("__metadata__", None)
    tensors: dict[str, Lazy] = {}
    ranges = []
    for name, entry in entries.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
            raise file.damaged(f"its header does not describe {name[:200]!r} as a tensor")
        if (dtype := dtypes.BY_CODE.get(entry["dtype"])) is None:
            cause = f"{name} has dtype {entry['dtype'][:50]}, which we cannot read"
            raise Refusal(file.path, cause, f"The dtypes that work are {', '.join(dtypes.BY_CODE)}.")
        shape = checked_shape(entry.get("shape"), file, "shape")
        span = checked_shape(entry.get("data_offsets"), file, "offsets")
        if len(span) != 2 or span[1] - span[0] != prod(shape) * dtype.size:
            raise file.damaged(f"the byte range of {name} does not fit its shape and dtype")
        tensors[name] = Stored(Record(file, 8 + len(header) + span[0], span[1] - span[0], name=name), dtype, shape)
        ranges.append(span)
    end = 0
    for start, stop in sorted(ranges):
        if start != end:
            raise file.damaged(f"its tensors overlap or leave a gap at byte {min(start, end)} of the data")
        end = stop
    size = 8 + len(header) + end
    if size != file.size:
        fault = _CUT_SHORT if size > file.size else "too long"
        raise file.damaged(f"it is {fault}: it has {file.size} of {size} bytes")
    return Contents(tensors, metadata if isinstance(metadata, dict) else {})


def read(path: Path) -> Contents:
    file = SourceFile(path)
    with Reader() as reader:
        length = int.from_bytes(reader.bytes_at(file, 0, 8), "little")
        if length > limits.JSON_BYTES:
            raise file.damaged(f"this is no safetensors file, or its header passes {limits.JSON_BYTES} bytes")
        return parse(reader.bytes_at(file, 8, length), file)


def is_cut_short(path: Path) -> bool:
    """Whether the file ends before its header says that it does."""
    try:
        read(path)
    except Refusal as refusal:
        return _CUT_SHORT in refusal.cause
    return False


def file(name: str, tensors: Mapping[str, Lazy]) -> File:
    """Wider dtypes come first, so that every tensor is aligned to its element size."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].dtype.size), 0
    for key, tensor in ordered:
        if tensor.dtype.code is None:
            raise Refusal(key, f"safetensors cannot hold its dtype, {tensor.dtype}", "Leave it out with --drop.")
        header[key] = {"dtype": tensor.dtype.code, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return File(name, [len(text).to_bytes(8, "little") + text, *(tensor for _, tensor in ordered)])
