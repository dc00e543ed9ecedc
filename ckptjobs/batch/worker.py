"""The process that converts one item, in a container or not: `python -m ckptjobs.batch.worker ORDER`.

Only JSON passes in and out, so the image may have another Python, and another release, than the cluster.
"""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckptjobs import jobs
from ckptjobs.batch.ledger import Ending
from ckptjobs.core import VERSION, exits
from ckptjobs.core.errors import Busy, Difference, Refusal, log

PROTOCOL = 1
REPORT = "ckptjobs-worker-ended "
"""Begins the line on standard output that gives the ending and its reason."""


@dataclass(frozen=True)
class Order:
    job: str
    options: dict[str, Any]
    batch: dict[str, Any]
    share: tuple[int, int] | None
    verify: dict[str, bool] | None
    environment: dict[str, str]
    umask: int

    def text(self) -> str:
        return json.dumps({"protocol": PROTOCOL, **vars(self)})


def _convert(text: str) -> None:
    from ckptjobs.engine.execute import Context

    fields = json.loads(text)
    if fields.pop("protocol") != PROTOCOL:
        cause = f"it has ckptjobs {VERSION}, which cannot take orders from the one outside"
        raise Refusal("the container image", cause, "Build the image again.")
    order = Order(**fields)
    os.umask(order.umask)
    os.environ.update(order.environment)
    if "WORLD_SIZE" in order.environment:
        os.environ.update(RANK=os.environ["SLURM_PROCID"], LOCAL_RANK=os.environ["SLURM_LOCALID"])

    verify = None
    if order.verify is not None:
        from ckptjobs.tools.verify import check

        verify = partial(check, values=order.verify["values"], load=order.verify["load"])
    context = Context(order.share and (order.share[0], order.share[1]), order.batch, verify)
    jobs.run(order.job, jobs.options_of(order.job).of(order.options), context)


def judged(work: Callable[[], tuple[Ending, str] | None]) -> tuple[int, Ending, str]:
    """Do the work, and give the exit status, the ending and its reason. Work that returns may name its own ending."""
    said: list[tuple[Ending, str]] = []

    def watched() -> None:
        try:
            said.append(work() or ("done", ""))
        except (Busy, Difference) as error:  # their exit statuses do not tell whether to try again
            said.append(("failed" if isinstance(error, Busy) else "different", str(error)))
            raise

    status, message = exits.outcome(watched)
    if said:
        return status, *said[0]
    return status, "refused" if status == exits.REFUSED else "failed", message


def main(text: str) -> int:
    with exits.as_a_program():
        status, ending, message = judged(lambda: _convert(text))
        if message:
            log.error("%s", message)
    with suppress(BrokenPipeError):  # the task was stopped too, and no longer listens
        print(f"\n{REPORT}{json.dumps([ending, message])}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
