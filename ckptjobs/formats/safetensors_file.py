"""One safetensors file: a JSON header that gives each tensor's dtype, shape and byte range, then the bytes."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, islice
from math import gcd, prod
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.plan import File
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import Record, SourceFile, parse_json, parsed_once
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.boxes import Shape, shared
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.stored import Stored, checked_shape, whole_file

_CUT_SHORT = "cut short"
_SMALL = 64 << 10
_STRETCH = 128 << 20


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, Lazy]
    metadata: Mapping[str, Any]


def _compact(entry: dict[str, Any]) -> Any:
    """A tensor's entry as a tuple, at a quarter of the memory, if its values are of the right types."""
    code, shape, span = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not (isinstance(code, str) and isinstance(shape, list) and isinstance(span, list)):
        return entry
    if len(span) != 2 or set(map(type, shape + span)) != {int}:
        return entry
    return sys.intern(code), shared(tuple(shape)), *span


def parse(header: bytes, file: SourceFile) -> Contents:
    """The tensors that a header describes, which must fill the rest of the file exactly once."""
    entries = parse_json(header, file.path, _compact)
    metadata = entries.pop("__metadata__", None)
    records = []

    @cache
    def size_of(dtype: DType, shape: Shape) -> int:
        return prod(checked_shape(shape, file, "shape")) * dtype.size

    for name, entry in entries.items():
        if not isinstance(entry, tuple):
            raise file.damaged(f"its header does not describe {name[:200]!r} as a tensor")
        code, shape, start, end = entry
        if (dtype := dtypes.BY_CODE.get(code)) is None:
            cause = f"{name} has dtype {code[:50]}, which we cannot read"
            raise Refusal(file.path, cause, f"The dtypes that work are {', '.join(dtypes.BY_CODE)}.")
        size = size_of(dtype, shape)
        if start < 0 or end - start != size:
            raise file.damaged(f"the byte range of {name} does not fit its shape and dtype")
        records.append(Record(file, 8 + len(header) + start, size, 0, name))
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


def read(path: Location) -> Contents:
    return parsed_once(path, _read)


def _read(file: SourceFile) -> Contents:
    with Reader() as reader:
        length = int.from_bytes(reader.bytes_at(file, 0, 8), "little")
        if length > limits.JSON_BYTES:
            raise file.damaged(f"this is no safetensors file, or its header passes {limits.JSON_BYTES} bytes")
        return parse(reader.bytes_at(file, 8, length), file)


def is_cut_short(path: Location) -> bool:
    """Whether the file ends before its header says that it does."""
    try:
        read(path)
    except Refusal as refusal:
        return _CUT_SHORT in refusal.cause
    return False


class _Kind(NamedTuple):
    size: int
    text: str
    alignment: int


def _names(tensors: Mapping[str, Lazy]) -> dict[Lazy, str]:
    return {tensor: name for name, tensor in tensors.items()}


def copied(name: str, path: Location) -> File:
    """The same bytes as the file at `path`, with its values open to the check for NaN."""
    tensors = read(path).tensors
    stored = sorted(tensors.values(), key=attrgetter("record.start"))
    whole = whole_file(path)
    header = whole.narrow(0, 0, whole.nbytes - sum(tensor.nbytes for tensor in stored))
    return File(name, [header, *stored], partial(_names, tensors))


def file(name: str, tensors: Mapping[str, Lazy]) -> File:
    """Every tensor is aligned to its element size. Small ones come last in each stretch, so that scales follow weights.

    A stretch is short, as a quantiser holds each weight's scales until they are written.
    """
    widest = max((tensor.dtype.size for tensor in tensors.values()), default=1)

    @cache
    def kind(dtype: DType, shape: Shape) -> _Kind:
        size = prod(shape) * dtype.size
        text = f'"dtype":"{dtype.code}","shape":[{",".join(map(str, shape))}]'
        return _Kind(size, text, gcd(size, widest))

    kinds = [kind(tensor.dtype, tensor.shape) for tensor in tensors.values()]
    ends = accumulate(one.size for one in kinds)
    places = [
        shared((-one.alignment, end // _STRETCH, one.size < _SMALL)) for one, end in zip(kinds, ends, strict=True)
    ]
    ordered = [key for _, key in sorted(zip(places, tensors, strict=True), key=itemgetter(0))]
    parts = [tensors[key] for key in ordered]

    def entries() -> Iterator[str]:
        end = 0
        for key, tensor in zip(ordered, parts, strict=True):
            if tensor.dtype.code is None:
                raise Refusal(key, f"safetensors cannot hold its dtype, {tensor.dtype}", "Leave it out with --drop.")
            size, text, _ = kind(tensor.dtype, tensor.shape)
            yield f',{json.dumps(key)}:{{{text},"data_offsets":[{end},{end + size}]}}'
            end += size

    texts = entries()  # joined a few at a time, as a header may have a hundred megabytes
    header = [b'{"__metadata__":{"format":"pt"}', *iter(lambda: "".join(islice(texts, 1000)).encode(), b""), b"}"]
    header.append(b" " * (-(8 + sum(map(len, header))) % 64))
    return File(name, [sum(map(len, header)).to_bytes(8, "little"), *header, *parts], partial(_names, tensors))
