"""transformers reads only from a file system, so it gets a copy of the files that it needs from any other store."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptjobs import storage
from ckptjobs.hf import side_files
from ckptjobs.hf.file_names import CONFIG
from ckptjobs.storage.location import Location
from ckptjobs.storage.streams import overlapped

_READ_AT_ONCE = 8 << 20


@contextmanager
def on_disk(folder: Location, others: Iterable[str] = ()) -> Iterator[Path]:
    """The folder itself, or a temporary one with its config, tokenizer and code, and these other files."""
    if isinstance(folder, Path):
        yield folder
        return
    names = {CONFIG, *side_files.listed(folder, by_name=True), *others}
    with tempfile.TemporaryDirectory(prefix="ckptjobs-") as copy:
        overlapped(lambda name: _copy(folder / name, Path(copy, name)), names)
        yield Path(copy)


def _copy(source: Location, target: Path) -> None:
    if not storage.is_file(source):
        return
    storage.make_folder(target.parent)
    with open(target, "wb") as file:
        while data := storage.read_bytes(source, _READ_AT_ONCE, start=file.tell()):
            file.write(data)
