"""Counting NaN and infinite values in the blocks that a job writes, while they are in the processor's cache."""

import threading
from collections import Counter
from collections.abc import Mapping

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.engine.output_files import Block
from ckptjobs.engine.plan import File
from ckptjobs.tensors import fused
from ckptjobs.tensors.lazy import Lazy


class NonFinite:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """By each tensor's name."""
        self._names: dict[str, Mapping[Lazy, str]] = {}
        self._lock = threading.Lock()

    def count_in(self, file: File, block: Block, pages: memoryview) -> None:
        at = block.lead
        for part, size, _, _ in block.pieces:
            if isinstance(part, Lazy) and (count := fused.count_non_finite(pages[at : at + size], part.dtype)):
                self._add(file, part, count)
            at += size

    def _add(self, file: File, tensor: Lazy, count: int) -> None:
        with self._lock:
            if file.name not in self._names:
                self._names[file.name] = file.tensor_names()
            if name := self._names[file.name].get(tensor):
                self.counts[name] += count

    def require_none(self, where: str) -> None:
        if self.counts:
            names = sorted(self.counts, key=natural)
            count = self.counts.total()
            cause = f"{count:,} {'value is' if count == 1 else 'values are'} NaN or infinite, in {some(names)}"
            fix = (
                "If the run diverged, convert an earlier iteration. To write them as they are, pass --allow-non-finite."
            )
            raise Refusal(where, cause, fix)
