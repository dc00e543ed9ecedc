"""A run as a torch optimizer holds it: parameters under their names in memory, in groups."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ckptjobs.core.errors import natural, some
from ckptjobs.hf.weights import loading
from ckptjobs.models.training import muon
from ckptjobs.models.training.adam import Group, Optimizer
from ckptjobs.models.training.state import Tensors
from ckptjobs.pipeline.model import TrainedModel


@dataclass(frozen=True)
class Parameters:
    weights: Tensors
    """The model's state dict, in which a trained tensor is its master."""
    optimizer: Optimizer
    members: Mapping[Group, Sequence[str]]
    """Each group's parameters, as `named_parameters` names them. The groups are in the run's order."""
    frozen: Sequence[str]
    ties: Mapping[str, str]
    """Each further name of a parameter -> its first."""
    changes: Sequence[str]
    """What these groups cannot hold, and without which the next step differs."""

    @classmethod
    def of_model(cls, model: TrainedModel) -> "Parameters":
        state = model.state.rearranged(
            partial(loading.in_memory, origin=model.origin, dropped=model.dropped, quiet=True)
        )
        assert state.optimizer is not None
        built, ties = loading.parameters(model.state.weights, model.origin)
        muon.require_same_matrices(state.optimizer, built, model.source.path)
        return cls.of(state.weights, state.optimizer, built, ties)

    @classmethod
    def of(
        cls, weights: Tensors, optimizer: Optimizer, built: Collection[str], ties: Mapping[str, str]
    ) -> "Parameters":
        """`built` are the names of `named_parameters`."""
        groups = {name: optimizer.groups_of(name) for name in sorted(weights, key=natural)}
        trained = {name: group for name, found in groups.items() for group in found[:1] if group}
        members = {
            group: [name for name in trained if name in built and trained[name] is group] for group in optimizer.groups
        }
        changes = list(optimizer.guesses)
        if mixed := [name for name, found in groups.items() if len(set(map(_behaviour, found))) > 1]:
            changes.append(f"the groups of the parts of {some(mixed, 3)} (each is one parameter here, in the first)")
        if unbuilt := [name for name in trained if name not in built and name not in ties]:
            changes.append(f"the moments of {some(unbuilt, 3)}, which are no parameters in transformers")
        masters = {name: optimizer.slots["master"][name] if name in trained else weights[name] for name in groups}
        frozen = [name for name in groups if name in built and name not in trained]
        return cls(masters, optimizer, members, frozen, ties, changes)

    @property
    def adam(self) -> str:
        """torch's class. AdamW would decouple a decay that is a part of the gradient."""
        return "Adam" if any(group.weight_decay and not group.decoupled for group in self.members) else "AdamW"

    def described(self, groups: Sequence[Group]) -> str:
        """How to build an optimizer with these groups."""
        without = f", with {some(self.frozen, 3)} frozen" if self.frozen else ""
        if len(self.members) == 1:
            return f"one parameter group{without}"
        each = [
            f"{len(self.members[group])} with weight decay {group.weight_decay:g} ({some(self.members[group], 1)})"
            for group in groups
        ]
        return f"its parameters in these groups, in this order: {'; '.join(each)}{without}"


def _behaviour(group: Group | None) -> object:
    return group and (*group.settings.values(), group.initial_lr, group.decoupled)
