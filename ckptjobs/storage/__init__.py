"""All I/O on checkpoints and outputs. A function that takes a `Location` asks that location's store.

Only a path that is not there is absent. Those that take a `Path` are for what only a file system can do.
"""

import stat
from importlib import import_module
from pathlib import Path
from typing import Any, overload

from ckptjobs.core.errors import Refusal, natural
from ckptjobs.storage import local
from ckptjobs.storage.bucket import Bucket
from ckptjobs.storage.local import flush_folder as flush_folder
from ckptjobs.storage.local import link_target as link_target
from ckptjobs.storage.local import make_folder as make_folder
from ckptjobs.storage.local import raise_open_file_limit as raise_open_file_limit
from ckptjobs.storage.local import remove_if_empty as remove_if_empty
from ckptjobs.storage.local import remove_tree as remove_tree
from ckptjobs.storage.local import rename as rename
from ckptjobs.storage.local import require_no_dangling_link as require_no_dangling_link
from ckptjobs.storage.local import retried as retried
from ckptjobs.storage.local import write_flushed as write_flushed
from ckptjobs.storage.location import Location, Url, located, relative
from ckptjobs.storage.store import Status, Store

STORES = {
    "s3": ("ckptjobs.storage.s3", "pip install 'ckptjobs[s3]'"),
    "hf": ("ckptjobs.storage.hub", "pip install huggingface-hub"),
}
"""A URL's scheme -> the module whose `connect(url)` gives its `Store`, and how to install what that module imports."""


def require_known(path: Location) -> None:
    if isinstance(path, Url) and path.scheme not in STORES:
        cause = f"this is a URL, and only {' and '.join(f'{scheme}://' for scheme in STORES)} can be read or written"
        raise Refusal(path, cause, "Mount the store, or use its S3 interface by setting AWS_ENDPOINT_URL.")


def store_of(path: Location) -> Store[Any]:
    if not isinstance(path, Url):
        return local.FILE_SYSTEM
    require_known(path)
    name, install = STORES[path.scheme]
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise Refusal(path, f"this needs {error.name}, which is not installed", f"Run: {install}") from None
    store: Store[Url] = module.connect(path)
    return store


def bucket_of(path: Url) -> Bucket:
    store = store_of(path)
    if not isinstance(store, Bucket):
        raise Refusal(path, "single files cannot be written here", "Name a folder, or a prefix in a bucket.")
    return store


def status(path: Location, *, follow_links: bool = True) -> Status | None:
    """None if there is no such path."""
    return store_of(path).status(path, follow_links)


def fresh_status(path: Location) -> Status | None:
    """As the server has it now."""
    return store_of(path).fresh_status(path)


def exists(path: Location) -> bool:
    return status(path) is not None


def is_dir(path: Location) -> bool:
    found = status(path)
    return found is not None and stat.S_ISDIR(found.st_mode)


def is_file(path: Location) -> bool:
    found = status(path)
    return found is not None and stat.S_ISREG(found.st_mode)


def is_link(path: Location) -> bool:
    found = status(path, follow_links=False) if isinstance(path, Path) else None
    return found is not None and stat.S_ISLNK(found.st_mode)


def link_name(path: Location) -> str | None:
    """The name of what a symbolic link leads to. None for anything else."""
    return link_target(path).name if isinstance(path, Path) and is_link(path) else None


def put_pointer(link: Url, target: Url) -> None:
    is_near = (link.scheme, link.host) == (target.scheme, target.host)
    bucket_of(link).put_pointer(link, relative(target, link.parent) if is_near else str(target))


def followed(path: Location) -> Location:
    """What a bucket's pointer object names. Any other path stays, as a file system follows its links itself."""
    store = store_of(path)
    if not (isinstance(path, Url) and isinstance(store, Bucket)):
        return path
    text = store.read_pointer(path)
    if text is None:
        return path
    target = located(text)
    return target if isinstance(target, Url) else path.parent / text


@overload
def real(path: Path) -> Path: ...
@overload
def real(path: Location) -> Location: ...
def real(path: Location) -> Location:
    """The absolute path without symbolic links. It need not exist."""
    return path if isinstance(path, Url) else local.real(path)


def names(folder: Location) -> list[str]:
    """What the folder holds, sorted. Empty if there is no such folder."""
    return store_of(folder).names(folder)


def entries_under(folder: Location) -> dict[str, Status]:
    """Every file, link and folder below the folder, by its path there. A folder comes before what it holds."""
    return store_of(folder).entries_under(folder)


def files_under(folder: Location) -> list[str]:
    """Every file and link below the folder, by its path there. Empty if there is no such folder."""
    entries = entries_under(folder) if is_dir(folder) else {}
    return sorted((name for name, entry in entries.items() if not stat.S_ISDIR(entry.st_mode)), key=natural)


def size_under(path: Location) -> int:
    """The bytes of a file, or of all files below a folder."""
    paths = [path / name for name in files_under(path)] if is_dir(path) else [path]
    return sum(found.st_size for found in map(status, paths) if found)


def read_bytes(path: Location, most: int = -1, *, start: int = 0) -> bytes:
    """A small file, or up to `most` bytes from `start` on."""
    return store_of(path).read_bytes(path, most, start)


def remove_file(path: Location) -> None:
    if isinstance(path, Url):
        bucket_of(path).delete(path)
    else:
        local.remove_file(path)
