"""`s3://bucket/prefix`, through boto3 with its own credentials, profiles, retries and endpoint."""

import base64
import errno
import io
import os
import stat
import threading
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError
from zlib_ng.zlib_ng import crc32

from ckptjobs.core.errors import Refusal
from ckptjobs.storage import objects
from ckptjobs.storage.bucket import Bucket, Part, Upload
from ckptjobs.storage.local import retried
from ckptjobs.storage.location import Url
from ckptjobs.storage.objects import FOLDER, ObjectStatus, cached
from ckptjobs.storage.store import Status
from ckptjobs.storage.streams import MOST, at_once

_TAG, _POINTER = "ckptjobs-upload", "ckptjobs-link"  # keys of an object's metadata
_POINTER_BYTES = 2048
_PIECE = 512 << 10
_COPIED_PART = 512 << 20
_MAY_PASS = {"RequestTimeout", "BadDigest", "IncompleteBody", "InvalidPart", "XAmzContentChecksumMismatch"}
"""Answers of 400 that say nothing of the user's keys or paths."""
_NO_CREDENTIALS = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CA_BUNDLE": "",
    "AWS_WEB_IDENTITY_TOKEN_FILE": "",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "",
}
_FOUND_ANYWHERE = (
    *("env", "shared-credentials-file", "config-file"),
    *("iam-role", "container-role", "assume-role-with-web-identity"),
)
"""Credentials that boto3 finds, and renews, with only those files and the variables. Others need a program."""

_connecting = threading.Lock()


class _Answered(OSError):
    """An error that S3 has named."""

    code = ""


def _failure(path: Url, error: Exception) -> Exception:
    """A server's or a credential helper's own words may quote a key, so only an error's name is passed on."""
    if isinstance(error, _NO_CREDENTIALS):
        return Refusal(path, f"boto3 has no credentials ({error})", "Set AWS_PROFILE, or the two keys.")
    if isinstance(error, exceptions.ParamValidationError):
        return Refusal(path, "this is no valid bucket and prefix", "Write it as s3://bucket/prefix.")
    if not isinstance(error, exceptions.ClientError):
        return OSError(errno.ENETDOWN, f"the request to S3 failed ({type(error).__name__})", str(path))
    code = str(error.response.get("Error", {}).get("Code"))
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if code == "NoSuchBucket":
        return Refusal(path, f"there is no bucket {path.host}", "Check its name, and AWS_ENDPOINT_URL.")
    if code in ("NoSuchKey", "404"):
        return FileNotFoundError(errno.ENOENT, "there is no such object", str(path))
    if status in (301, 400, 401, 403) and code not in _MAY_PASS:
        cause = f"S3 refused the request ({code}), so the credentials or the region may be wrong"
        return PermissionError(errno.EACCES, cause, str(path))
    answered = _Answered(errno.ENETDOWN, f"S3 answered {status} ({code})", str(path))
    answered.code = code
    return answered


@contextmanager
def _asking(path: Url) -> Iterator[None]:
    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError, HTTPError) as error:
        raise _failure(path, error) from None


def _status(size: int, found: dict[str, Any]) -> ObjectStatus:
    """A listing may give fractions of a second, which a header does not."""
    etag = found["ETag"].strip('"')
    return ObjectStatus(stat.S_IFREG, size, int(found["LastModified"].timestamp()), etag, found["ETag"])


def _prefix(folder: Url) -> str:
    return f"{folder.key}/" if folder.key else ""


def _pieces(path: Url, answer: dict[str, Any], start: int) -> Iterator[bytes]:
    """boto3 does not retry a body that breaks off, so that is raised as an error which `retried` takes."""
    with closing(answer["Body"]) as body:
        if not answer.get("ContentRange", "bytes 0-").startswith(f"bytes {start}-"):
            raise OSError(errno.ENETDOWN, "the server sent another range than was asked for", str(path))
        try:
            yield from iter(lambda: body.read(_PIECE), b"")
        except (exceptions.BotoCoreError, HTTPError) as error:
            raise OSError(errno.ECONNRESET, f"the download broke off ({type(error).__name__})", str(path)) from None


class _Body(io.RawIOBase):
    """A file over a buffer, which `BytesIO` would copy twice."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, len(self._data))[whence]
        return self._at

    def read(self, size: int | None = -1, /) -> Any:
        piece = self._data[self._at :] if size is None or size < 0 else self._data[self._at : self._at + size]
        self._at += len(piece)
        return piece


class S3(Bucket):
    def __init__(self) -> None:
        # Each upload carries a CRC-32. Signing its bytes too would take a SHA-256 of the whole output.
        config = Config(max_pool_connections=2 * MOST, s3={"payload_signing_enabled": False})
        self._session = boto3.Session()
        self._client = self._session.client("s3", config=config)
        self._sends_checksums = self._client.meta.config.request_checksum_calculation == "when_supported"

    def credentials(self) -> tuple[dict[str, Path], dict[str, str]]:
        paths = {name: os.environ.get(name, default) for name, default in _FILES.items()}
        files = {name: Path(path).expanduser() for name, path in paths.items() if path}
        values = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        with _asking(Url("s3", "")):
            found = self._session.get_credentials()
            if found and found.method not in _FOUND_ANYWHERE:
                keys = found.get_frozen_credentials()
                values |= {"AWS_ACCESS_KEY_ID": keys.access_key, "AWS_SECRET_ACCESS_KEY": keys.secret_key}
                values["AWS_SESSION_TOKEN"] = keys.token or ""
        return files, values

    def _ask(self, operation: str, path: Url, **fields: object) -> dict[str, Any]:
        with _asking(path):
            answer: dict[str, Any] = getattr(self._client, operation)(Bucket=path.host, Key=path.key, **fields)
        return answer

    def _pages(self, operation: str, path: Url, **fields: object) -> Iterator[dict[str, Any]]:
        with _asking(path):
            yield from self._client.get_paginator(operation).paginate(Bucket=path.host, **fields)

    def _head(self, path: Url) -> dict[str, Any]:
        """Empty if there is no such object."""
        try:
            return self._ask("head_object", path) if path.key else {}
        except FileNotFoundError:
            return {}

    def _listing(self, folder: Url) -> dict[str, ObjectStatus]:
        def ask() -> dict[str, ObjectStatus]:
            prefix = _prefix(folder)
            files: dict[str, ObjectStatus] = {}
            folders: dict[str, ObjectStatus] = {}
            for page in self._pages("list_objects_v2", folder, Prefix=prefix, Delimiter="/"):
                files |= {one["Key"][len(prefix) :]: _status(one["Size"], one) for one in page.get("Contents", ())}
                folders |= {one["Prefix"][len(prefix) : -1]: FOLDER for one in page.get("CommonPrefixes", ())}
            return files | folders

        return cached(("listing", folder), ask)

    def _as_object(self, path: Url) -> ObjectStatus | None:
        head = self._head(path)
        return _status(head["ContentLength"], head) if head else None

    def _as_folder(self, path: Url) -> ObjectStatus | None:
        """A prefix has no time of its own, and gets that of its first object."""
        for page in self._pages("list_objects_v2", path, Prefix=_prefix(path), MaxKeys=1):
            for first in page.get("Contents", ()):
                return ObjectStatus(stat.S_IFDIR, st_mtime=first["LastModified"].timestamp())
        return None if path.key else FOLDER

    def fresh_status(self, path: Url) -> Status | None:
        try:
            return self._as_object(path) or self._as_folder(path)
        except PermissionError:  # a policy may allow only what is below the prefix, and a listing's error has a name
            folder = self._as_folder(path)
            if folder is None:
                raise
            return folder

    def status(self, path: Url, follow_links: bool = True) -> Status | None:
        answers = objects.cache()
        if answers is not None and path.key:
            if ("listing", path.parent) in answers:
                return self._listing(path.parent).get(path.name)
            if not path.suffix:  # most likely a folder, whose names are wanted next
                return FOLDER if self._listing(path) else cached(("status", path), lambda: self._as_object(path))
        return cached(("status", path), lambda: self.fresh_status(path))

    def names(self, folder: Url) -> list[str]:
        return sorted(self._listing(folder).keys() - {"", ".", ".."})

    def entries_under(self, folder: Url) -> dict[str, Status]:
        prefix = _prefix(folder)
        pages = self._pages("list_objects_v2", folder, Prefix=prefix)
        listed = (one for page in pages for one in page.get("Contents", ()))
        return objects.with_folders({one["Key"][len(prefix) :]: _status(one["Size"], one) for one in listed})

    def read_bytes(self, path: Url, most: int, start: int) -> bytes:
        def read() -> bytes:
            last = start + most - 1 if most > 0 else ""
            return b"".join(_pieces(path, self._ask("get_object", path, Range=f"bytes={start}-{last}"), start))

        try:
            return retried(read) if most else b""
        except _Answered as error:
            if error.code != "InvalidRange":
                raise
            return b""

    def read_range(self, path: Url, seen: ObjectStatus, start: int, size: int) -> Iterator[bytes]:
        changed = Refusal(path, "this file changed while it was being read", "Run the job again once nothing writes.")
        try:
            answer = self._ask("get_object", path, Range=f"bytes={start}-{start + size - 1}", IfMatch=seen.version)
        except _Answered as error:
            raise changed if error.code in ("PreconditionFailed", "InvalidRange") else error from None
        if answer["ETag"].strip('"') != seen.etag or answer["ContentLength"] != size:  # a store may ignore If-Match
            answer["Body"].close()
            raise changed
        return _pieces(path, answer, start)

    def put(self, path: Url, data: bytes) -> None:
        self._ask("put_object", path, Body=data)

    def touch(self, path: Url) -> None:
        source, metadata = {"Bucket": path.host, "Key": path.key}, {_TAG: uuid.uuid4().hex}
        self._ask("copy_object", path, CopySource=source, MetadataDirective="REPLACE", Metadata=metadata)

    def delete(self, path: Url) -> None:
        with suppress(FileNotFoundError):
            self._ask("delete_object", path)

    def put_pointer(self, path: Url, target: str) -> None:
        self._ask("put_object", path, Body=f"{target}\n".encode(), ContentType="text/plain", Metadata={_POINTER: "1"})

    def read_pointer(self, path: Url) -> str | None:
        found = self.status(path)
        if found is None or stat.S_ISDIR(found.st_mode) or found.st_size > _POINTER_BYTES:
            return None
        if _POINTER not in self._head(path).get("Metadata", {}):
            return None
        return self.read_bytes(path, _POINTER_BYTES, 0).decode(errors="replace").removesuffix("\n")

    def _begin(self, path: Url, **fields: object) -> Upload:
        tag = uuid.uuid4().hex
        return Upload(self._ask("create_multipart_upload", path, Metadata={_TAG: tag}, **fields)["UploadId"], tag)

    def begin_upload(self, path: Url) -> Upload:
        return self._begin(path, ChecksumAlgorithm="CRC32") if self._sends_checksums else self._begin(path)

    def upload_part(self, path: Url, upload: Upload, number: int, data: memoryview) -> Part:
        part: Part = {"PartNumber": number}
        if self._sends_checksums:
            part["ChecksumCRC32"] = base64.b64encode(crc32(data).to_bytes(4, "big")).decode()
        answer = self._ask("upload_part", path, UploadId=upload.id, Body=_Body(data), ContentLength=len(data), **part)
        return part | {"ETag": answer["ETag"]}

    def upload_copy(self, source: Url, size: int, path: Url) -> Upload:
        upload = self._begin(path)

        def copy(start: int) -> Part:
            part: Part = {"PartNumber": start // _COPIED_PART + 1}
            fields = {"UploadId": upload.id, "CopySource": {"Bucket": source.host, "Key": source.key}, **part}
            if size > _COPIED_PART:  # only a source of over 5 MB may have a range
                fields["CopySourceRange"] = f"bytes={start}-{min(start + _COPIED_PART, size) - 1}"
            return part | {"ETag": self._ask("upload_part_copy", path, **fields)["CopyPartResult"]["ETag"]}

        upload.parts.extend(at_once(copy, range(0, size or 1, _COPIED_PART)))
        return upload

    def complete(self, path: Url, upload: Upload) -> None:
        fields = {"UploadId": upload.id, "MultipartUpload": {"Parts": upload.parts}, "IfNoneMatch": "*"}
        try:
            self._ask("complete_multipart_upload", path, **fields)
        except OSError as error:
            if self.tag_of(path) == upload.tag:
                return
            if isinstance(error, _Answered) and error.code == "PreconditionFailed":
                fix = "Move it away, and run the same command again."
                raise Refusal(path, "someone else wrote this object while the job was running", fix) from None
            raise

    def abort(self, path: Url, upload_id: str) -> None:
        try:
            self._ask("abort_multipart_upload", path, UploadId=upload_id)
        except _Answered as error:
            if error.code != "NoSuchUpload":
                raise

    def open_uploads(self, path: Url) -> list[str]:
        pages = self._pages("list_multipart_uploads", path, Prefix=path.key)
        return [one["UploadId"] for page in pages for one in page.get("Uploads", ()) if one["Key"] == path.key]

    def tag_of(self, path: Url) -> str | None:
        tag: str | None = self._head(path).get("Metadata", {}).get(_TAG)
        return tag


@lru_cache(1)
def _for_settings(process: int, environment: tuple[str, ...]) -> S3:
    """A forked child must not share connections, and a program may change its keys between two calls."""
    return S3()


def connect(path: Url) -> S3:
    environment = tuple(f"{name}={os.environ[name]}" for name in os.environ if name.startswith("AWS_"))
    try:
        with _connecting, _asking(path):
            return _for_settings(os.getpid(), environment)
    except (ValueError, OSError):
        fix = "Check AWS_ENDPOINT_URL, which begins with https://, the region, and the files in ~/.aws."
        raise Refusal(path, "boto3 cannot use its settings", fix) from None
