"""What the jobs that write a Megatron checkpoint share."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import PositiveInt

from ckptjobs.core.options import Folder, Force, JobOptions
from ckptjobs.trainers.megatron import flags as megatron_flags
from ckptjobs.trainers.megatron.checkpoint import Degrees
from ckptjobs.trainers.megatron.names import EXPERTS

Layers = Literal["transformer_engine", "local"]


class MegatronOutputOptions(JobOptions):
    output_dir: Folder
    """Where the checkpoint goes: the folder to give to Megatron's --load."""
    force: Force = False
    """Replace the output, once the new one is whole."""
    target_tp: PositiveInt | None = None
    """The tensor-parallel degree. The default is the source's, or else 1."""
    target_pp: PositiveInt | None = None
    """The number of pipeline stages. The default is the source's, or else 1."""
    target_ep: PositiveInt | None = None
    """The expert-parallel degree. The default is the source's, or else 1."""
    transformer_impl: Layers | None = None
    """Whose layers will load a legacy checkpoint: transformer_engine or local. The default is the source's, or else
    transformer_engine. Either kind loads torch_dist."""

    def degrees(self, names: Iterable[str], old: Degrees | None = None) -> Degrees:
        """TP cuts experts too, unless the source kept them whole or they have biases, which Megatron cannot cut."""
        old, experts = old or Degrees(), [name for name in names if EXPERTS in name]
        whole = experts and (old.etp == 1 < old.tp or any(name.endswith(".bias") for name in experts))
        tp = self.target_tp or old.tp
        return Degrees(tp, self.target_pp or old.pp, self.target_ep or old.ep, 1 if whole else tp)

    def advice(self, lead: str, args: Mapping[str, Any]) -> str:
        loading = {"load": self.output_dir, "no_load_optim": True, "no_load_rng": True}
        return f"{lead}\n{megatron_flags.command_line({**args, **loading})}"
