"""The options of `broadcast-load`."""

from typing import Annotated

from pydantic import Field

from ckptjobs.core.options import Folder, Force, IterationOption, JobOptions, ModelName


class Options(JobOptions):
    example = "--input-dir runs/dense --origin-hf-dir base/dense --nproc 4"

    input_dir: Folder
    """The checkpoint: a DCP folder, an iteration's folder, or a run's root."""
    origin_hf_dir: ModelName
    """The model that training began from: a folder or a Hub id. Every rank reads its config."""
    output_dir: Folder | None = None
    """Where to save the model as a DCP checkpoint of the new world size. The default saves nothing."""
    iteration: IterationOption | None = None
    """The iteration to load. The default is the tracker's."""
    prefix: str | None = None
    """What the model's names begin with in the checkpoint. The default is the prefix that matches the origin."""
    nproc: Annotated[int, Field(ge=1, le=256)] = 1
    """How many ranks to start on this machine. Under torchrun or Slurm, the launcher's ranks are used instead."""
    trust_remote_code: bool = False
    """Let the origin's own Python code build the model."""
    force: Force = False
    """Replace the output, once the new one is whole."""
