"""What the jobs that write a Megatron checkpoint share."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveInt

from ckptjobs.core.options import Folder, Force, JobOptions
from ckptjobs.jobs import megatron_flags

Layers = Literal["transformer_engine", "local"]


class MegatronOutputOptions(JobOptions):
    output_dir: Folder
    """Where the checkpoint goes: the folder to give to Megatron's --load."""
    force: Force = False
    """Replace the output, once the new one is whole."""
    target_tp: PositiveInt | None = None
    """The tensor-parallel degree, of experts too. The default is the source's, or else 1."""
    target_pp: PositiveInt | None = None
    """The number of pipeline stages. The default is the source's, or else 1."""
    target_ep: PositiveInt | None = None
    """The expert-parallel degree. The default is the source's, or else 1."""
    transformer_impl: Layers | None = None
    """Whose layers will load a legacy checkpoint: transformer_engine or local. The default is the source's, or else
    transformer_engine. Either kind loads torch_dist."""

    def advice(self, lead: str, args: Mapping[str, Any]) -> str:
        loading = {"load": self.output_dir, "no_load_optim": True, "no_load_rng": True}
        return f"{lead}\n{megatron_flags.command_line({**args, **loading})}"
