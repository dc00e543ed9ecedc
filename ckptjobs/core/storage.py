"""The one door to the file system.

`Path.exists`, `is_dir`, `glob` and `os.walk` answer "no" or "nothing" when the file system fails. Here only a path
that is not there is absent, and every other error is raised.
"""

import os
import stat
from pathlib import Path

from ckptjobs.core.errors import natural

_ABSENT = (FileNotFoundError, NotADirectoryError)


def status(path: Path, *, follow_links: bool = True) -> os.stat_result | None:
    """None if there is no such path."""
    try:
        return os.stat(path, follow_symlinks=follow_links)
    except _ABSENT:
        return None


def exists(path: Path) -> bool:
    return status(path) is not None


def is_dir(path: Path) -> bool:
    found = status(path)
    return found is not None and stat.S_ISDIR(found.st_mode)


def is_file(path: Path) -> bool:
    found = status(path)
    return found is not None and stat.S_ISREG(found.st_mode)


def is_link(path: Path) -> bool:
    found = status(path, follow_links=False)
    return found is not None and stat.S_ISLNK(found.st_mode)


def names(folder: Path) -> list[str]:
    """What the folder holds, sorted. Empty if there is no such folder."""
    try:
        return sorted(os.listdir(folder))
    except _ABSENT:
        return []


def files_under(folder: Path) -> list[str]:
    """Every file and link below the folder, by its path there. Links are not followed."""
    found = []
    for name in names(folder):
        entry = status(folder / name, follow_links=False)
        if entry is not None and stat.S_ISDIR(entry.st_mode):
            found += [f"{name}/{inner}" for inner in files_under(folder / name)]
        elif entry is not None:
            found.append(name)
    return sorted(found, key=natural)


def size_under(path: Path) -> int:
    """The bytes of a file, or of all files below a folder."""
    paths = [path / name for name in files_under(path)] if is_dir(path) else [path]
    return sum(found.st_size for found in map(status, paths) if found)


def read_bytes(path: Path, most: int = -1) -> bytes:
    """A small file, or its first `most` bytes."""
    with open(path, "rb") as file:
        return file.read(most)
