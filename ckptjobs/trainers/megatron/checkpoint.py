"""What a Megatron checkpoint is, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.receipt import Iteration
from ckptjobs.formats import pickles
from ckptjobs.models.family import Family
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import same_bits
from ckptjobs.trainers.megatron import run_config
from ckptjobs.trainers.megatron.arguments import INTERLEAVE_SIZES
from ckptjobs.trainers.megatron.names import EMBEDDING, OUTPUT, Spelling, is_routed

Format = Literal["torch_dist", "legacy"]
Skip = Callable[[str], bool]

DEGREE_ARGS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


@dataclass(frozen=True)
class Degrees:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1
    """The tensor parallelism of routed experts."""

    def of(self, name: str) -> int:
        """The tensor parallelism that cuts this tensor."""
        return self.etp if is_routed(name) else self.tp

    def __str__(self) -> str:
        if self.ep == 1 and self.etp == self.tp:
            return f"TP {self.tp}, PP {self.pp}"
        return f"TP {self.tp}, PP {self.pp}, EP {self.ep}, expert TP {self.etp}"


@dataclass(frozen=True)
class Target:
    """A checkpoint to be written."""

    format: Format
    degrees: Degrees
    spelling: Spelling
    iteration: Iteration = "release"
    common: Mapping[str, Any] = field(default_factory=dict)
    """What goes beside `args`, such as the iteration's counters."""
    family: Family | None = None
    """Whose rules say how tensors are cut. Without it, the families that we ship are asked."""
    slots: Mapping[str, Mapping[str, Lazy]] = field(default_factory=dict)
    """The optimizer's tensors, such as `exp_avg`, by the weights' names. Only torch_dist takes them."""


def count_in(args: Mapping[str, Any], name: str, where: Location) -> int | None:
    """A saved argument that is a positive count, or None if it was not saved."""
    value = args.get(name)
    if value is None or (type(value) is int and 0 < value < 1 << 31):
        return value
    shown = value if type(value) in (float, bool) or value in (0, -1) else f"a {type(value).__name__} out of range"
    raise Refusal(where, f"its saved {name} is {shown}, not a positive count", RESTORE)


def degrees_in(args: Mapping[str, Any], where: Location) -> Degrees | None:
    tp, pp, ep, etp = (count_in(args, name, where) for name in DEGREE_ARGS.values())
    if tp is None or pp is None:
        return None
    degrees = Degrees(tp, pp, ep or 1, etp or tp)
    if pp * max(tp, degrees.ep * degrees.etp) > limits.RANKS:
        raise Refusal(where, f"its args say {degrees}, past the limit of {limits.RANKS} ranks", RESTORE)
    return degrees


def args_in(common: Mapping[str, Any]) -> dict[str, Any]:
    saved = common.get("args")
    saved = saved if isinstance(saved, dict) else pickles.attributes(saved)
    return {name: value for name, value in saved.items() if type(name) is str}


class MegatronFiles(ABC):
    format: str
    folder: Location
    common: dict[str, Any]
    """The trainer's own state, such as `iteration`."""
    args: dict[str, Any]
    """The trainer's arguments. Any may be absent, and Megatron-Bridge saves only its model's."""
    degrees: Degrees | None
    """None where the checkpoint does not say."""

    @abstractmethod
    def optimizer_bytes(self) -> int: ...

    @abstractmethod
    def saved_names(self) -> list[str]:
        """The model's tensors, as the files name them."""

    @abstractmethod
    def spelling(self) -> Spelling:
        """The names that the trainer which saved this would look for."""

    @abstractmethod
    def _weights(self, skip: Skip, family: Family | None, args: Mapping[str, Any]) -> dict[str, Lazy]: ...

    def weights(self, family: Family | None = None) -> dict[str, Lazy]:
        """Whole tensors under the canonical names, with a padded vocabulary and no tied output layer."""
        for name in INTERLEAVE_SIZES:
            if self.args.get(name) and run_config.BUILT_BY not in self.args:
                cause = f"it was saved with {name}, so the gate and up rows of its experts may be interleaved in blocks"
                raise Refusal(self.folder, cause, "Convert it to Hugging Face first, which undoes that.")
        return self.weights_as_saved(lambda name: False, family, self.args)

    def weights_as_saved(self, skip: Skip, family: Family | None, args: Mapping[str, Any]) -> dict[str, Lazy]:
        """`weights`, but for the order of gate and up rows.

        `family` and `args` say how tensors are cut and stacked. Without a family, those that we ship are asked.
        """
        self._require_known_order()
        tensors = self._weights(skip, family, args)
        tied = self.args.get("untie_embeddings_and_output_weights") is False
        if tied and tensors.keys() >= {EMBEDDING, OUTPUT} and same_bits(tensors[EMBEDDING], tensors[OUTPUT]):
            del tensors[OUTPUT]
        return tensors

    def _require_known_order(self) -> None:
        version = self.common.get("checkpoint_version", 3.0)
        if type(version) not in (int, float) or not version >= 2:
            fix = "Load it in a Megatron that reorders them, and save it again."
            raise Refusal(self.folder, "its checkpoint_version is below 2.0, so its QKV rows are in an old order", fix)
