"""Where a file or a folder is. Nothing here does I/O."""

import os
from pathlib import Path

from ckptjobs.core.url import Url as Url
from ckptjobs.core.url import located as located

Location = Path | Url


def absolute(path: Location) -> Location:
    """Without `..`, but with its links."""
    return path if isinstance(path, Url) else Path(os.path.abspath(path))


def normal(path: Location) -> str:
    """The text of `absolute(path)`, for a path that is absolute already."""
    return str(path) if isinstance(path, Url) else os.path.normpath(path)


def under(folder: Path, text: str) -> Location:
    """A relative path starts at the folder. A URL does not."""
    place = located(text) if "://" in text else None
    return place if isinstance(place, Url) else folder / text


def is_within(path: Location, folder: Location) -> bool:
    """Whether it is the folder or is below it, going by their names."""
    return path == folder or folder in path.parents


def relative(path: Location, folder: Location) -> str:
    """The way from the folder to the path, which must be in the same store."""
    return os.path.relpath(*(f"/{one.key}" if isinstance(one, Url) else one for one in (path, folder)))
