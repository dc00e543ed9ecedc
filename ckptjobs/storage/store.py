"""What a store answers. Only a path that is not there is absent: any failure is an `OSError`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, Literal, Protocol, TypeVar

from ckptjobs.storage.location import Location

L = TypeVar("L", bound=Location)


class Status(Protocol):
    """The part of `os.stat_result` that every store has."""

    @property
    def st_mode(self) -> int: ...
    @property
    def st_size(self) -> int: ...
    @property
    def st_ino(self) -> int: ...
    @property
    def st_uid(self) -> int: ...
    @property
    def st_mtime(self) -> float: ...
    @property
    def st_mtime_ns(self) -> int: ...
    @property
    def st_ctime_ns(self) -> int: ...


class OpenFile(Protocol):
    def read_into(self, buffers: Sequence[memoryview], position: int) -> int:
        """One request, from any thread. Gives the number of bytes read, which is 0 at the end of the file."""

    def close(self) -> None: ...


class Store(ABC, Generic[L]):
    publishing: Literal["rename", "upload", "commit"]
    """How an output appears here at once. `engine/publishers.py` has a class for each way."""

    @abstractmethod
    def status(self, path: L, follow_links: bool = True) -> Status | None:
        """None if there is no such path."""

    @abstractmethod
    def fresh_status(self, path: L) -> Status | None:
        """As the server has it now."""

    @abstractmethod
    def names(self, folder: L) -> list[str]:
        """What the folder holds, sorted. Empty if there is no such folder."""

    @abstractmethod
    def entries_under(self, folder: L) -> dict[str, Status]:
        """Every file, link and folder below the folder, by its path there. A folder comes before what it holds."""

    @abstractmethod
    def read_bytes(self, path: L, most: int, start: int) -> bytes: ...

    def credentials(self) -> tuple[dict[str, Path], dict[str, str]]:
        """What a process in a container needs to be the same user: variables that name files, and other variables."""
        return {}, {}

    @abstractmethod
    def open(self, path: L, seen: Status) -> OpenFile:
        """For reading the file that had this status."""
