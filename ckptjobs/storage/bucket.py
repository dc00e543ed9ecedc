"""An object store that takes uploads in parts. It is all that `engine/bucket_publisher.py` needs of one."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

from ckptjobs.storage.location import Url
from ckptjobs.storage.objects import ObjectStore

Part = dict[str, Any]
"""What the store wants to be told of a part when the upload is completed, as JSON values."""


@dataclass(frozen=True)
class Upload:
    """Nobody sees its object until it is completed, and its parts are billed until it is completed or aborted."""

    id: str
    tag: str
    """Ours, and unique. The object keeps it, which shows whether a completion that got no answer has landed."""
    parts: list[Part] = field(default_factory=list)


class Bucket(ObjectStore):
    publishing = "upload"

    @abstractmethod
    def put(self, path: Url, data: bytes) -> None: ...

    @abstractmethod
    def touch(self, path: Url) -> None:
        """Give an object the present time. One that is not there is not made."""

    @abstractmethod
    def delete(self, path: Url) -> None:
        """It need not be there."""

    @abstractmethod
    def put_pointer(self, path: Url, target: str) -> None:
        """A small object in the place of a symbolic link. `target` is a relative path, or a URL."""

    @abstractmethod
    def read_pointer(self, path: Url) -> str | None:
        """None for anything but a pointer."""

    @abstractmethod
    def begin_upload(self, path: Url) -> Upload: ...

    @abstractmethod
    def upload_part(self, path: Url, upload: Upload, number: int, data: memoryview) -> Part:
        """Parts are numbered from 1."""

    @abstractmethod
    def upload_copy(self, source: Url, size: int, path: Url) -> Upload:
        """An upload whose parts the server has copied from another object."""

    @abstractmethod
    def complete(self, path: Url, upload: Upload) -> None:
        """Refuses to replace an object."""

    @abstractmethod
    def abort(self, path: Url, upload_id: str) -> None:
        """It need not be open."""

    @abstractmethod
    def open_uploads(self, path: Url) -> list[str]:
        """The ids of those to exactly this key, whoever began them."""

    @abstractmethod
    def tag_of(self, path: Url) -> str | None:
        """That of the upload which made the object."""
