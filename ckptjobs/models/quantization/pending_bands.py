"""Codes and scales that are computed but not yet written. What has no room here is computed again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from ckptjobs.tensors.dtypes import Array
from ckptjobs.tensors.reader import Reader

ROOM = 64 << 20


class _Band:
    __slots__ = ("arrays", "lock", "nbytes", "taken")

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.arrays: dict[int, Array] = {}
        self.taken = [0, 0]
        self.nbytes = 0


class PendingBands:
    def __init__(self) -> None:
        self._bands: OrderedDict[Hashable, _Band] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    @classmethod
    def of(cls, reader: Reader) -> "PendingBands":
        pending: PendingBands = reader.notes.get(__name__) or reader.notes.setdefault(__name__, cls())
        return pending

    def take(self, key: Hashable, which: int, count: int, compute: Callable[[], Sequence[Array]]) -> Array:
        """One of the two arrays that `compute` gives, of which the caller will use `count` elements."""
        with self._lock:
            band = self._bands.get(key) or self._bands.setdefault(key, _Band())
        with band.lock:
            if which not in band.arrays:
                band.arrays = dict(enumerate(compute()))
            wanted = band.arrays[which]
            band.taken[which] += count
            band.arrays = {index: array for index, array in band.arrays.items() if band.taken[index] < array.size}
            self._account(key, band)
        return wanted

    def _account(self, key: Hashable, band: _Band) -> None:
        with self._lock:
            if self._bands.get(key) is not band:
                return
            nbytes = sum(array.nbytes for array in band.arrays.values())
            self._nbytes += nbytes - band.nbytes
            band.nbytes = nbytes
            if not nbytes:
                del self._bands[key]
            while self._nbytes > ROOM:
                self._nbytes -= self._bands.popitem(last=False)[1].nbytes
