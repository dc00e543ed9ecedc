"""Sending a file to a bucket in parts, several at a time, through a few buffers that are used again and again."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np

from ckptjobs.storage.bucket import Bucket, Part, Upload
from ckptjobs.storage.location import Url
from ckptjobs.tensors.dtypes import Array

PART = 8 << 20
"""S3 takes 5 MiB or more. A file's parts are all of one size but the last, as R2 needs."""
_MOST_PARTS = 10_000
_IN_FLIGHT = 16


class PartSender:
    """The threads and buffers that the uploads of one job share."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._threads = ThreadPoolExecutor(_IN_FLIGHT, "upload")
        self._room = threading.Semaphore(_IN_FLIGHT)
        self._free: SimpleQueue[Array] = SimpleQueue()
        self._errors: list[BaseException] = []

    def buffer(self, size: int) -> Array:
        with suppress(Empty):
            free = self._free.get_nowait()
            if free.size >= size:
                return free
        return np.empty(size, np.uint8)

    def send(self, path: Url, upload: Upload, number: int, buffer: Array, size: int) -> Future[Part]:
        """Waits while too many parts are under way, and raises the error of any part that has failed."""

        def work() -> Part:
            try:
                return self.bucket.upload_part(path, upload, number, buffer.data[:size])
            except BaseException as error:
                self._errors.append(error)
                raise
            finally:
                self._free.put(buffer)
                self._room.release()

        if self._errors:
            raise self._errors[0]
        self._room.acquire()
        return self._threads.submit(work)

    def close(self) -> None:
        """No part is under way afterwards. One that landed after its upload was aborted would be billed."""
        self._threads.shutdown()


class PartStream:
    """One file's upload. Once it is closed all its parts are stored, and it can be completed."""

    def __init__(self, sender: PartSender, path: Url, size: int) -> None:
        self._sender, self._path = sender, path
        self._part_size = max(PART, -(-size // _MOST_PARTS))
        self._buffer: Array | None = None
        self._filled = 0
        self._sent: list[Future[Part]] = []
        self._left = size
        self.upload = sender.bucket.begin_upload(path)

    def append(self, data: memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)  # numpy copies without the GIL
        while rest.size:
            if self._buffer is None:
                self._buffer = self._sender.buffer(self._part_size)
            count = min(rest.size, self._part_size - self._filled)
            self._buffer[self._filled : self._filled + count] = rest[:count]
            rest = rest[count:]
            self._filled += count
            self._left -= count
            if self._filled == self._part_size or not self._left:
                self._send(self._buffer)

    def _send(self, buffer: Array) -> None:
        self._sent.append(self._sender.send(self._path, self.upload, len(self._sent) + 1, buffer, self._filled))
        self._buffer, self._filled = None, 0

    def close(self) -> None:
        if not self._sent:  # an empty file has one empty part
            self._send(np.empty(0, np.uint8))
        self.upload.parts.extend(part.result() for part in self._sent)
