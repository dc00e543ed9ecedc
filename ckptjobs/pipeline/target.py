"""What the pipeline asks of an output format. `targets/registry.py` lists them."""

from abc import ABC, abstractmethod

from ckptjobs.engine.plan import Plan
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.trainers.trainer import Checkpoint


class Target(ABC):
    name: str
    """As `--to` takes it."""
    description: str
    """As a message calls it: "the output is a DCP checkpoint"."""
    options: frozenset[str] = frozenset()
    """Of the options that suit only some targets, those that suit this one."""
    is_served: bool = False
    """It can hold quantised weights, an adapter, and files beside the model. A trainer's checkpoint cannot."""
    takes_optimizer: bool = False
    takes_weights_alone: bool = True

    def reshard(self, checkpoint: Checkpoint, conversion: Conversion) -> Plan | None:
        """A plan that keeps the trainer's own names, if the checkpoint is in this format already."""
        return None

    @abstractmethod
    def plan(self, model: TrainedModel, conversion: Conversion) -> Plan: ...
