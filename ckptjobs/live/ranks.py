"""The ranks of the default process group, which do each step together and fail together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from ckptjobs.core.errors import Difference, Refusal
from ckptjobs.live.schedule import Hop

T = TypeVar("T")


def _device() -> torch.device:
    """The accelerator if the group has a backend of its own for it. gloo sends only from the host."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(",")) if dist.is_initialized() else {}
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or backends.get(accelerator.type, "gloo") == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


@contextmanager
def talking() -> Iterator[None]:
    """A collective that fails is the machine's failure, most often a rank that was killed."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"lost contact with another rank ({str(error).strip().splitlines()[0][:300]})") from error


def _portable(error: BaseException, rank: int) -> Exception:
    """What the other ranks raise. An arbitrary exception may not survive pickling."""
    if isinstance(error, Refusal):
        return Refusal(error.where, error.cause, error.fix)
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror, str(error.filename)) if error.filename else OSError(str(error))
    if isinstance(error, Difference | MemoryError):
        return (Difference if isinstance(error, Difference) else MemoryError)(str(error))
    return RuntimeError(f"rank {rank} failed: {type(error).__name__}: {error}")


class Ranks:
    """Every rank calls the same methods in the same order. A process without a group is a team of one."""

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.device = _device()

    def each(self, work: Callable[[], T]) -> T:
        """Do the work. If it raises on any rank, outside a collective of its own, this raises on all."""
        try:
            result = work()
        except (Exception, CheckpointException) as error:
            self._agree(error)
            raise
        self._agree(None)
        return result

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its error."""
        return self._shared(self.each(lambda: None if self.rank else work()), 0)  # type: ignore[no-any-return]

    def fail(self, error: Exception) -> None:
        """In place of `each` or `lead`: have the other ranks raise this error."""
        self._agree(error)

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and none elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [] if self.rank else [None] * self.size
        with talking():
            dist.gather_object(value, values or None, dst=0)
        return values

    def exchange(self, batch: Sequence[tuple[Hop, torch.Tensor]]) -> None:
        """Send and receive these bytes. Both ends list their messages in one order."""
        count: Counter[Hop] = Counter()
        operations = []
        for hop, data in batch:
            count[hop] += 1
            operations.append(dist.P2POp(dist.isend if hop.sends else dist.irecv, data, hop.peer, tag=count[hop]))
        with talking():
            for pending in dist.batch_isend_irecv(operations):
                pending.wait()

    def _shared(self, value: object, owner: int) -> Any:
        box = [value]
        if self.size > 1:
            with talking():
                dist.broadcast_object_list(box, src=owner)
        return box[0]

    def _agree(self, error: BaseException | None) -> None:
        if self.size == 1:
            return
        with talking():
            lowest = torch.tensor([self.size if error is None else self.rank], device=self.device)
            dist.all_reduce(lowest, dist.ReduceOp.MIN)
            failed = int(lowest.item())
        if failed < self.size:
            theirs = self._shared(None if error is None else _portable(error, self.rank), failed)
            if error is None:
                raise theirs
