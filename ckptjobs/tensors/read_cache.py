"""Room for what is best read in one go but is wanted piece by piece, such as a matrix that is being transposed."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from ckptjobs.tensors.dtypes import Array

T = TypeVar("T")

ROOM = 64 << 20
BAND = ROOM // 2
"""The most bytes of a matrix that are transposed at a time."""
_FORGOTTEN_AFTER = 2 * ROOM
"""An item whose other pieces nobody wants gives up its room once the job has read so many more bytes."""


class Item:
    """The first thread to ask loads it, and the others wait for that."""

    def __init__(self, size: int, load: Callable[[], Any]) -> None:
        self.size, self._load = size, load
        self.share_used = 0.0
        self.last_wanted = 0
        self._value: Any = None
        self._lock = threading.Lock()

    def value(self) -> Any:
        with self._lock:
            if self._value is None:
                self._value = self._load()
            return self._value


class ReadCache:
    def __init__(self) -> None:
        self.bytes_read = 0
        """The shelf's clock."""
        self._items: dict[Hashable, Item] = {}
        self._taken = 0
        self._spare: deque[Array] = deque(maxlen=ROOM // BAND)
        self._lock = threading.Lock()

    def item(self, key: Hashable, size: int, load: Callable[[], Any], share: float) -> Item | None:
        """The item of which the caller will use this share, or None if there is no room for it.

        An item in use is never pushed out, for it would be read again and again. It leaves when all of it is used.
        """
        with self._lock:
            if key not in self._items:
                if not self._make_room(size):
                    return None
                self._items[key] = Item(size, load)
                self._taken += size
            item = self._items[key]
            item.last_wanted = self.bytes_read
            item.share_used += share
            if item.share_used > 1 - 1e-9:
                self._taken -= self._items.pop(key).size
            return item

    def value(self, key: Hashable, size: int, load: Callable[[], T], share: float) -> T:
        """What `load` gives, from the shelf if there is room for it."""
        item = self.item(key, size, load, share)
        found: T = item.value() if item else load()
        return found

    def pages(self, size: int) -> Array:
        """Bytes for a band. Those of a band that is gone are used again, as fresh pages are slow."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(BAND, np.uint8)  # malloc would keep a smaller one for each thread
        array = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(array, self._spare.append, memory)  # every view keeps `array` alive
        return array

    def _make_room(self, size: int) -> bool:
        if self._taken + size > ROOM:
            for key, item in list(self._items.items()):
                if self.bytes_read - item.last_wanted > _FORGOTTEN_AFTER:
                    self._taken -= self._items.pop(key).size
        return self._taken + size <= ROOM
