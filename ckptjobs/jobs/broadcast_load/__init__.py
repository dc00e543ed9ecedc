"""Load a DCP checkpoint on rank 0 into the origin's model under FSDP2, and prove each rank's bytes.

Start it with torchrun, or alone with --nproc. Only rank 0 needs to see the checkpoint and the output.
"""

from ckptjobs.engine.execute import Context
from ckptjobs.engine.receipt import Receipt
from ckptjobs.jobs.broadcast_load.options import Options


def run(options: Options, context: Context) -> Receipt | None:
    from ckptjobs.jobs.broadcast_load import ranks

    return ranks.run(options, context)
