"""Check an output's files against its receipt, and on request its values and that it loads."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Corrupt, Difference, Refusal, log, some
from ckptjobs.engine import copier, receipt
from ckptjobs.engine.progress import progress
from ckptjobs.hf import file_names
from ckptjobs.hf import folder as hf
from ckptjobs.hf.origin import open_model
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import named_by
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import blocks, cast, same_bits
from ckptjobs.trainers import runs


@dataclass(frozen=True)
class Findings:
    files: int
    """How many the receipt lists."""
    faults: list[str]
    added: list[str]
    """Files that came later, and are not checked."""


@contextmanager
def _with_header_of(path: Location, size: int) -> Iterator[Path]:
    """The file itself, or a sparse one of its size that has only its header."""
    if isinstance(path, Path):
        yield path
        return
    length = int.from_bytes(storage.read_bytes(path, 8), "little")
    with tempfile.NamedTemporaryFile() as sparse:
        sparse.write(storage.read_bytes(path, 8 + min(length, limits.JSON_BYTES)))
        sparse.truncate(size)
        yield Path(sparse.name)


def _header_fault(path: Location, name: str, size: int) -> str | None:
    """By the reader that users have."""
    try:
        with _with_header_of(path, size) as file, safe_open(file, "numpy"):
            return None
    except SafetensorError as error:
        return f"safetensors cannot open {name}: {error}"


def _file_faults(folder: Location, written: receipt.Receipt) -> list[str]:
    def fault(name: str) -> str | None:
        path, noted = named_by(folder / receipt.NAME, name), written.files[name]
        if not storage.is_file(path):
            return f"{name} is missing"
        size = storage.size_under(path)
        if size != noted["size"]:
            return f"{name} has {size} bytes, not {noted['size']}"
        is_intact = receipt.file_checksum(path) == noted["xxh128"]
        advance(size)
        if not is_intact:
            return f"{name} has another checksum than it was written with"
        return _header_fault(path, name, size) if path.suffix == ".safetensors" else None

    total = sum(noted["size"] for noted in written.files.values())
    with progress("verify", total) as advance, ThreadPoolExecutor(copier.default_workers()) as pool:
        return list(filter(None, pool.map(fault, written.files)))


def _value_faults(folder: Location, written: receipt.Receipt) -> Iterator[str]:
    tensors = runs.open_any(folder)[1].state.weights
    with Reader() as reader, np.errstate(invalid="ignore"):
        for name, tensor in tensors.items():
            if tensor.dtype.floating:
                finite = (np.isfinite(block.view(tensor.dtype.numeric)) for block in blocks(tensor, reader))
                if count := sum(mask.size - int(np.count_nonzero(mask)) for mask in finite):
                    yield f"{name} has {count} NaN or infinite values"
    name = written.details.get("origin", "")
    if not name:
        return
    try:
        stored = open_model(name).require_tensors("nothing can be compared")
    except Refusal as refusal:
        log.warning("not compared with the origin: %s: %s", refusal.where, refusal.cause)
        return
    if all(n in stored and same_bits(t, cast(stored[n], t.dtype, n, check=False)) for n, t in tensors.items()):
        yield f"every tensor equals that of the origin {name}, so training has changed nothing"


def examine(folder: Location, *, values: bool, load: bool, trust_remote_code: bool | None = None) -> Findings:
    """Code is trusted as the receipt says, unless the caller says."""
    folder = storage.followed(folder)
    try:
        written = receipt.read(folder, checked=True)
    except Corrupt as error:
        return Findings(0, [f"{error.where}: {error.cause}"], [])
    if written is None:
        raise Refusal(folder, f"it has no {receipt.NAME}", "Name a folder that ckptjobs wrote, or a manifest.")
    if added := [name for name in storage.files_under(folder) if name not in written.files and name != receipt.NAME]:
        log.info("%s: these files were added later, and are not checked: %s", folder, some(added))
    faults = _file_faults(folder, written)
    if values and not faults:
        faults += _value_faults(folder, written)
    if load and file_names.CONFIG not in written.files:
        log.warning("%s: not loaded, as it is no Hugging Face model", folder)
    elif load and not faults:
        from ckptjobs.tools.forward import forward_faults

        trusted = written.options.get("trust_remote_code") if trust_remote_code is None else trust_remote_code
        faults += forward_faults(hf.ModelFolder(folder), bool(trusted))
    if not faults:
        sound = "; values are sound" if values else ""
        log.info("%s: %d files are as they were written%s", folder, len(written.files), sound)
    return Findings(len(written.files), faults, added)


def complaint(folder: Location | str, faults: Sequence[str]) -> str:
    return "\n  ".join([f"{folder}: it fails the check:", *faults])


def check(folder: Location, *, values: bool, load: bool) -> None:
    """Raise `Difference` with all that is wrong."""
    if faults := examine(folder, values=values, load=load).faults:
        raise Difference(complaint(folder, faults))
