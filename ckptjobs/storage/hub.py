"""`hf://org/name@branch`: a branch of a model's repository on the Hugging Face Hub, seen as a folder."""

import errno
import re
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from ckptjobs.core.errors import Refusal, log
from ckptjobs.storage import objects
from ckptjobs.storage.location import Url
from ckptjobs.storage.objects import ObjectStatus, ObjectStore, cached
from ckptjobs.storage.store import Status

T = TypeVar("T")

PAUSES = (1.0, 4.0, 16.0)
"""The seconds before each further try, unless the Hub names them."""
TIMEOUT = 300
_LONGEST_PAUSE = 600


class Address(NamedTuple):
    repository: str
    branch: str
    file: str

    @classmethod
    def of(cls, path: Url) -> "Address":
        first, _, file = path.key.partition("/")
        name, has_branch, branch = first.partition("@")
        if not name or (has_branch and not branch):
            raise Refusal(path, "this names no branch of a repository", "Write it as hf://org/name@branch.")
        return cls(f"{path.host}/{name}", branch or "main", file)


class Snapshot(NamedTuple):
    commit: str
    is_private: bool
    files: Mapping[str, ObjectStatus]


def _response(error: BaseException | None) -> Any:
    """The client wraps the errors of an upload."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return _response(error.__cause__) if response is None else response


def _failure(path: Url, error: Exception) -> Refusal | OSError:
    """The client's own message may quote a signed URL, so it is not passed on."""
    response = _response(error)
    if response is None:
        if isinstance(error, errors.HFValidationError):
            return Refusal(path, "this is no valid name of a repository", "Write it as hf://org/name@branch.")
        if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EIO)):
            return error
        return OSError(errno.ENETDOWN, f"the request to the Hub failed ({type(error).__name__})", str(path))
    status, code = response.status_code, response.headers.get("X-Error-Code")
    said = f"the Hub answered {status} ({response.headers.get('X-Error-Message') or code or 'no reason given'})"
    if status in (408, 409, 429) or status >= 500:
        return OSError(errno.ENETDOWN, said, str(path))
    if status == 412:
        return OSError(errno.EBUSY, said, str(path))
    if status == 404 or (code == "RepoNotFound" and hub.get_token()):
        return FileNotFoundError(errno.ENOENT, said, str(path))
    if status in (401, 403):
        return PermissionError(errno.EACCES, f"{said}, so HF_TOKEN may be missing, wrong or read-only", str(path))
    return Refusal(path, said, "Check the branch's name, the repository's quota, and the metadata in README.md.")


def _named_pause(error: Exception) -> float | None:
    response = _response(error)
    headers = {} if response is None else response.headers
    stated = re.fullmatch(r"([0-9]+)", headers.get("Retry-After", ""))
    if not stated and response is not None and response.status_code == 429:
        stated = re.search(r"\bt=([0-9]+)", headers.get("RateLimit", ""))
    return min(int(stated[1]) + 1, _LONGEST_PAUSE) if stated else None


def asking(path: Url, call: Callable[[], T]) -> T:
    """Make a call of the client, again if the Hub is busy or down. Its errors become ours."""
    pauses = list(PAUSES)
    while True:
        try:
            hub.get_session().timeout = TIMEOUT  # it would wait for ever
            return call()
        except Refusal:
            raise
        except Exception as error:  # the client's errors share no base class with those of its HTTP library
            failure = _failure(path, error)
            if isinstance(failure, Refusal) or failure.errno != errno.ENETDOWN or not pauses:
                raise failure from None
            own_pause = pauses.pop(0)
            pause = _named_pause(error) or own_pause
        log.info("%s: %s; trying again in %.0f s", path, failure.strerror, pause)
        time.sleep(pause)


def large_file_status(size: int, sha256: str, commit: str = "") -> ObjectStatus:
    """It has no time, so that its status is known before the commit, and stays while its content does."""
    return ObjectStatus(stat.S_IFREG, size, 0, sha256, commit)


def snapshot(path: Url, revision: str | None = None) -> Snapshot | None:
    """Of the path's branch, or of another revision. None if that or the repository does not exist."""
    repository, branch, _ = Address.of(path)

    def ask() -> Snapshot | None:
        try:
            info: Any = asking(
                path,
                lambda: hub.HfApi().model_info(
                    repository, revision=revision or branch, files_metadata=True, timeout=TIMEOUT
                ),
            )
        except FileNotFoundError:
            return None
        when = int(info.last_modified.timestamp()) if info.last_modified else 0
        files = {
            file.rfilename: large_file_status(file.size, file.lfs.sha256, info.sha)
            if file.lfs
            else ObjectStatus(stat.S_IFREG, file.size or 0, when, file.blob_id or "", info.sha)
            for file in info.siblings or ()
        }
        return Snapshot(info.sha, info.private is True, files)

    return cached(("snapshot", repository, revision or branch), ask)


class Hub(ObjectStore):
    publishing = "commit"

    def _files_under(self, folder: Url) -> dict[str, ObjectStatus]:
        found = snapshot(folder) if folder.key else None
        if found is None:
            return {}
        prefix = f"{Address.of(folder).file}/".lstrip("/")
        return {name[len(prefix) :]: file for name, file in found.files.items() if name.startswith(prefix)}

    def status(self, path: Url, follow_links: bool = True) -> Status | None:
        if not path.key:
            return objects.FOLDER
        found, name = snapshot(path), Address.of(path).file
        if found is None:
            return None
        is_folder = not name or any(other.startswith(f"{name}/") for other in found.files)
        return objects.FOLDER if is_folder else found.files.get(name)

    def fresh_status(self, path: Url) -> Status | None:
        with objects.caching():
            return self.status(path)

    def names(self, folder: Url) -> list[str]:
        return sorted({name.partition("/")[0] for name in self._files_under(folder)})

    def entries_under(self, folder: Url) -> dict[str, Status]:
        return objects.with_folders(self._files_under(folder))

    def read_bytes(self, path: Url, most: int, start: int) -> bytes:
        seen = self.status(path)
        if not isinstance(seen, ObjectStatus) or not stat.S_ISREG(seen.st_mode):
            raise FileNotFoundError(errno.ENOENT, "there is no such file", str(path))
        size = seen.st_size - start if most < 0 else min(most, seen.st_size - start)
        return b"".join(self.read_range(path, seen, start, size)) if size > 0 else b""

    def read_range(self, path: Url, seen: ObjectStatus, start: int, size: int) -> Iterable[bytes]:
        repository, _, name = Address.of(path)

        def read() -> bytes:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
            answer = hub.get_session().get(hub.hf_hub_url(repository, name, revision=seen.version), headers=headers)
            hf_raise_for_status(answer)
            data = answer.content if answer.status_code == 206 else answer.content[start : start + size]
            if len(data) != size:
                raise EOFError
            return data

        return [asking(path, read)]


def connect(path: Url) -> Hub:
    return Hub()
