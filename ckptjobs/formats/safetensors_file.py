"""One safetensors file: a JSON header that gives each tensor's dtype, shape and byte range, then the bytes."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, prod
from operator import attrgetter
from pathlib import Path
from typing import Any

from ckptjobs.core import dtypes, limits
from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Lazy, Shape, shared
from ckptjobs.core.plan import File
from ckptjobs.core.reader import Reader
from ckptjobs.core.sources import Record, SourceFile, parse_json, parsed_once
from ckptjobs.core.stored import Stored, checked_shape

_CUT_SHORT = "cut short"
_SMALL = 64 << 10


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, Lazy]
    metadata: Mapping[str, Any]


def _compact(entry: dict[str, Any]) -> Any:
    """A tensor's entry as a tuple, at a quarter of the memory."""
    code, shape, span = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not (isinstance(code, str) and isinstance(shape, list) and isinstance(span, list)):
        return entry
    is_counts = all(type(count) is int for count in shape)
    return sys.intern(code), shared(tuple(shape)) if is_counts else shape, *span


def parse(header: bytes, file: SourceFile) -> Contents:
    """The tensors that a header describes, which must fill the rest of the file exactly once."""
    entries = parse_json(header, file.path, _compact)
    metadata = entries.pop("__metadata__", None)
    records = []
    for name, entry in entries.items():
        if not isinstance(entry, tuple):
            raise file.damaged(f"its header does not describe {name[:200]!r} as a tensor")
        if (dtype := dtypes.BY_CODE.get(entry[0])) is None:
            cause = f"{name} has dtype {entry[0][:50]}, which we cannot read"
            raise Refusal(file.path, cause, f"The dtypes that work are {', '.join(dtypes.BY_CODE)}.")
        shape = checked_shape(entry[1], file, "shape")
        span = checked_shape(entry[2:], file, "offsets")
        if len(span) != 2 or span[1] - span[0] != prod(shape) * dtype.size:
            raise file.damaged(f"the byte range of {name} does not fit its shape and dtype")
        records.append(Record(file, 8 + len(header) + span[0], shared(span[1] - span[0]), name=name))
        entries[name] = Stored(records[-1], dtype, shape)
    size = 8 + len(header)
    for record in sorted(records, key=attrgetter("start", "size")):
        if record.start != size:
            raise file.damaged(f"its tensors overlap or leave a gap at byte {min(record.start, size)}")
        size += record.size
    if size != file.size:
        fault = _CUT_SHORT if size > file.size else "too long"
        raise file.damaged(f"it is {fault}: it has {file.size} of {size} bytes")
    return Contents(entries, metadata if isinstance(metadata, dict) else {})


def read(path: Path) -> Contents:
    return parsed_once(path, _read)


def _read(file: SourceFile) -> Contents:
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


@lru_cache(1 << 8)
def _kind(code: str, shape: Shape) -> str:
    return f'"dtype":"{code}","shape":[{",".join(map(str, shape))}]'


def file(name: str, tensors: Mapping[str, Lazy]) -> File:
    """Every tensor is aligned to its element size. Small ones come last, so that scales follow all their weights."""
    widest = max((tensor.dtype.size for tensor in tensors.values()), default=1)

    def place(key: str) -> tuple[int, bool]:
        size = tensors[key].nbytes
        return -gcd(size, widest), size < _SMALL

    ordered, end = sorted(tensors, key=place), 0
    header = bytearray(b'{"__metadata__":{"format":"pt"}')
    for key in ordered:
        tensor = tensors[key]
        if tensor.dtype.code is None:
            raise Refusal(key, f"safetensors cannot hold its dtype, {tensor.dtype}", "Leave it out with --drop.")
        start, end = end, end + tensor.nbytes
        kind = _kind(tensor.dtype.code, tensor.shape)
        header += f',{json.dumps(key)}:{{{kind},"data_offsets":[{start},{end}]}}'.encode()
    header += b"}" + b" " * (-(9 + len(header)) % 64)
    return File(name, [len(header).to_bytes(8, "little") + header, *map(tensors.__getitem__, ordered)])
