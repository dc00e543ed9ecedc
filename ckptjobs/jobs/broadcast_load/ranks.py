"""The ranks of `broadcast-load`: a launcher's, or this process as rank 0 with children that run this module."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ckptjobs.core import exits, interpreter
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.execute import Context, execute
from ckptjobs.engine.plan import Plan
from ckptjobs.engine.receipt import Receipt
from ckptjobs.hf.origin import open_model
from ckptjobs.jobs.broadcast_load.options import Options
from ckptjobs.jobs.broadcast_load.plan import Orders, Prepared, prepare
from ckptjobs.jobs.broadcast_load.proof import load_and_prove
from ckptjobs.live.ranks import Ranks, talking
from ckptjobs.trainers import runs

_JOB = "broadcast-load"
_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


class _Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    meeting: str = "env://"


def _launchers_place() -> _Place | None:
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    texts = [os.environ.get(name, "0") for name in _PLACE]
    if not all(map(str.isdecimal, [*texts, os.environ["MASTER_PORT"]])) or int(texts[0]) >= int(texts[1]):
        cause = f"{', '.join(_PLACE)} and MASTER_PORT must be numbers, with RANK below WORLD_SIZE"
        raise Refusal("the environment", cause, "Start the job with torchrun, or unset them and pass --nproc.")
    return _Place(int(texts[0]), int(texts[1]), int(texts[2]))


def _backend(local_rank: int) -> str:
    """Take this rank's accelerator, if the machine has any."""
    if not torch.accelerator.is_available():
        return "gloo"
    if local_rank >= (count := torch.accelerator.device_count()):
        fix = "Start fewer ranks, or hide the accelerators to run on the CPU, as an empty CUDA_VISIBLE_DEVICES does."
        raise Refusal(_JOB, f"each rank needs an accelerator of its own, and this machine has {count}", fix)
    torch.accelerator.set_device_index(local_rank)
    return str(dist.get_default_backend_for_device(str(torch.accelerator.current_accelerator())))


@contextmanager
def _joined(place: _Place) -> Iterator[Ranks]:
    backend = _backend(place.local_rank)
    with talking():
        dist.init_process_group(backend, place.meeting, rank=place.rank, world_size=place.size)
    try:
        yield Ranks()
    finally:
        dist.destroy_process_group()


@contextmanager
def _with_children(options: Options) -> Iterator[Ranks]:
    _backend(options.nproc - 1)
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptjobs-")), "meeting").as_uri()
        children = []
        for rank in range(1, options.nproc):
            order = json.dumps([options.recorded(), _Place(rank, options.nproc, rank, meeting)])
            words, pipe = [*interpreter.PYTHON, "-m", __name__, order], subprocess.PIPE
            # Ctrl-C is for this process alone. A child ends when its standard input does, however we die.
            child = subprocess.Popen(words, stdin=pipe, stdout=pipe, start_new_session=True)
            children.append(stack.enter_context(child))
            stack.callback(children[-1].kill)
        for rank, child in enumerate(children, 1):
            if not (child.stdout and child.stdout.read(1)):
                raise ChildProcessError(f"rank {rank} ended before it could join, with status {child.wait()}")
        with _joined(_Place(0, options.nproc, 0, meeting)) as team:
            yield team


def _follow(options: Options, team: Ranks) -> None:
    orders: Orders | None = team.lead(lambda: None)
    if orders:
        load_and_prove(options.origin_hf_dir, options.trust_remote_code, orders, {}, team)


def _lead(options: Options, context: Context, waiting: Ranks | None) -> Receipt | None:
    """`waiting` is a launcher's team, whose other ranks must hear from us once: orders, none, or our error."""
    prepared: list[Prepared] = []

    def plan() -> Plan:
        save, origin = runs.choose(options.input_dir, options.iteration), open_model(options.origin_hf_dir)
        ranks = waiting.size if waiting else options.nproc
        prepared.append(prepare(save, origin, options.prefix, options.trust_remote_code, ranks))
        return prepared[0].plan

    def load() -> None:
        nonlocal waiting
        with ExitStack() as stack:
            team, waiting = waiting or stack.enter_context(_with_children(options)), None
            orders = team.lead(lambda: prepared[0].orders)
            report = load_and_prove(options.origin_hf_dir, options.trust_remote_code, orders, prepared[0].tensors, team)
            context.tell(report)

    try:
        receipt = execute(_JOB, options, plan, context, load)
    except Exception as error:
        if waiting:
            waiting.fail(error)
        raise
    if waiting:
        waiting.lead(lambda: None)
    if options.dry_run and not options.output_dir:
        context.foreseen(replace(prepared[0].plan, units=()))
        context.tell(f"{len(prepared[0].tensors)} tensors would be loaded on {prepared[0].plan.details['ranks']} ranks")
    return receipt


def run(options: Options, context: Context) -> Receipt | None:
    with ExitStack() as stack:
        if dist.is_initialized():
            team = Ranks()
        elif place := _launchers_place():
            team = stack.enter_context(_joined(place))
        else:
            return _lead(options, context, None)
        if team.rank:
            _follow(options, team)
            return None
        return _lead(options, context, team)


def _child(order: str) -> int:
    """Rank 0 hears of every error and reports it, so a child prints none."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(exits.FAILED)

    def work() -> None:
        os.write(1, b".")
        os.dup2(2, 1)
        with _joined(_Place(*place)) as team:
            _follow(Options.of(options), team)

    threading.Thread(target=end_with_parent, daemon=True).start()
    options, place = json.loads(order)
    return exits.outcome(work)[0]


if __name__ == "__main__":
    sys.exit(_child(sys.argv[1]))
