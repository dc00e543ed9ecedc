"""`TrainedModel`: what the transforms change and the targets write."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckptjobs.core.patterns import Patterns
from ckptjobs.engine.receipt import Source
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.quantization.quantizing import Quantization
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.trainers.trainer import Checkpoint, Selection


@dataclass(frozen=True, kw_only=True)
class TrainedModel(Found):
    """Lazy weights under the origin's names, with the config and the files that belong to them."""

    checkpoint: Checkpoint
    selection: Selection
    opened_origin: Origin
    origin: Origin
    """`opened_origin`, or the same with a tie that training has undone."""
    config: dict[str, Any] = field(default_factory=dict)
    """The origin's, corrected by the last transforms. For an adapter, peft's."""
    run: RunFiles
    carried: Mapping[str, Location]
    """Weight files from beside the model, by their names in the output."""
    fill: Patterns
    """The tensors that may be taken from the origin."""
    filled: Sequence[str] = ()
    untouched: Collection[str] = ()
    """Those of the `filled` that no adapter has changed."""
    is_adapter: bool = False
    is_quantized: bool = False
    quantization: Quantization | None = None
    """What `--quantize` has done."""

    @property
    def source(self) -> Source:
        return self.checkpoint.save.source

    @property
    def where(self) -> Location:
        """For messages."""
        return self.checkpoint.save.folder

    def with_weights(self, weights: Tensors) -> "TrainedModel":
        return replace(self, state=replace(self.state, weights=weights))

    def with_details(self, details: Mapping[str, object]) -> "TrainedModel":
        """Add these to the receipt, unless they are empty."""
        return replace(self, details={**self.details, **{key: value for key, value in details.items() if value}})
