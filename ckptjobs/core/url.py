"""A path in a store that is no file system, such as `s3://bucket/runs/dense`."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)


@dataclass(frozen=True, order=True)
class Url:
    """It has `Path`'s names for its parts, but no I/O and no `__fspath__`, so only `ckptjobs.storage` can open it."""

    scheme: str
    host: str
    """The bucket, or the owner of a repository."""
    key: str = ""
    """The rest, with no slash at either end. It is taken as typed: `%20` and `+` are not spaces."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str | PurePosixPath) -> "Url":
        return Url(self.scheme, self.host, posixpath.normpath(f"/{self.key}/{name}").lstrip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Url":
        return Url(self.scheme, self.host, self.key.rpartition("/")[0])

    @property
    def parents(self) -> list["Url"]:
        return [self.parent, *self.parent.parents] if self.key else []

    def with_name(self, name: str) -> "Url":
        return self.parent / name


def located(text: str | os.PathLike[str] | Url) -> Path | Url:
    """The location that `str` turned into this text."""
    if isinstance(text, Url):
        return text
    url = _URL.fullmatch(os.fspath(text))
    return Url(url[1].lower(), url[2]) / url[3] if url else Path(text)
