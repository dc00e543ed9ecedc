"""Adam's state, whatever trainer saved it: tensors under the weights' names, the step, and the hyperparameters."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ckptjobs.core.errors import Refusal, some
from ckptjobs.models.training.masters import FromRemainders, Proven, mismatch
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Held, Lazy, zeros
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import cast

Tensors = Mapping[str, Lazy]

MOMENTS = ("exp_avg", "exp_avg_sq")
SLOTS = ("master", *MOMENTS)
WEIGHTS_ALONE = "Take the weights alone, with `convert` or with `megatron-reshard --drop-optimizer`."
NEVER_CARRIED = ("the random state", "the data loader's place")
BY_ROUNDING = "each master rounds to its weight"

MOMENTUM = "momentum_buffer"
"""All that Muon keeps for a parameter."""

_MUON_SETTINGS = ("momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn")
_FROZEN = -1
_PADDING = 0
_SIGNS = {
    "ns_steps": "Muon",
    "nesterov": "SGD",
    "momentum_decay": "NAdam",
    "mu_product": "NAdam",
    "exp_inf": "Adamax",
    "max_coeff": "LAMB",
    "grad_averaging": "LAMB",
    "centered": "RMSprop",
    "rho": "Adadelta",
    "lr_decay": "Adagrad",
    "beta2_decay": "Adafactor",
    "relative_step": "Adafactor",
    "momentum_buffer": "SGD or Muon",
    "max_exp_avg_sq": "AMSGrad",
    "state1": "an optimizer of bitsandbytes",
}
"""A key of a parameter group, or of a parameter's state -> the optimizer that has it."""


def absent(where: Location) -> Refusal:
    return Refusal(where, "it holds no optimizer state, so there are no masters or moments to move", WEIGHTS_ALONE)


def not_adam(name: str, where: Location) -> Refusal:
    cause = f"its optimizer is {name}, and we move only Adam's state, and that of torch's Muon beside it in DCP"
    return Refusal(where, cause, WEIGHTS_ALONE)


def _refuse_signs(keys: Collection[str], where: Location) -> None:
    for key, name in _SIGNS.items():
        if key in keys:
            raise not_adam(name, where)


def require_adams_state(keys: Collection[str], where: Location, group: Collection[str] = ()) -> None:
    """`keys` are those of one parameter's state, such as `exp_avg`. Its group's help to name another optimizer."""
    _refuse_signs({*keys, *group}, where)
    if set(keys) - {"step"} != set(MOMENTS):
        raise not_adam(f"one that keeps {some(sorted(map(str, keys))) or 'nothing'} for each parameter", where)


def number(value: object, what: str, where: Location) -> float:
    """A finite number, which some optimizers keep as a tensor."""
    if isinstance(value, Lazy) and value.nbytes == value.dtype.size:
        with Reader() as reader:
            value = value.values(reader).item()
    if not isinstance(value, int | float) or not -1e18 < value < 1e18:
        raise Refusal(where, f"its optimizer's {what} is no finite number", RESTORE)
    return value


def one_step(steps: Iterable[object], where: Location) -> int:
    """The number of steps that all parameters have taken."""
    found = sorted({int(number(step, "step", where)) for step in steps})
    if not found:
        raise Refusal(where, "its optimizer has not taken a step, or does not say how many", WEIGHTS_ALONE)
    if len(found) > 1:
        cause = f"its parameters have taken different numbers of steps ({some(found)}), and a moved run has one"
        raise Refusal(where, cause, WEIGHTS_ALONE)
    return found[0]


@dataclass(frozen=True, eq=False)
class Group:
    """The hyperparameters of some parameters, as they stood at the save."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    initial_lr: float
    """The rate that a schedule scales."""
    decoupled: bool = True
    """The decay is AdamW's, and not added to the gradient."""
    others: Mapping[str, object] = field(default_factory=dict)
    """The plain entries of a torch optimizer's group, such as `fused`, for a target that is torch's too."""
    muon: Mapping[str, object] = field(default_factory=dict)
    """For a group of Muon's, its settings in place of `betas`. Its momentum is in `exp_avg`."""

    @classmethod
    def of(cls, saved: Mapping[str, Any], where: Location, decoupled: bool = True) -> "Group":
        """From an entry of a torch optimizer's `param_groups`. `decoupled` counts where that does not say."""
        _require_adams_group(saved, where)
        lr = number(saved.get("lr"), "lr", where)
        first, second = (number(beta, "betas", where) for beta in saved["betas"])
        return cls(
            lr=lr,
            betas=(first, second),
            eps=number(saved["eps"], "eps", where),
            weight_decay=number(saved.get("weight_decay", 0.0), "weight_decay", where),
            initial_lr=number(saved.get("initial_lr") or saved.get("max_lr") or lr, "initial_lr", where),
            decoupled=bool(saved.get("decoupled_weight_decay", decoupled)),
        )

    @classmethod
    def of_muon(cls, saved: Mapping[str, Any], where: Location) -> "Group":
        """From a group of `torch.optim.Muon`, or of torchtitan's."""
        rates = {key: saved.get(key) for key in ("lr", "eps", "weight_decay", "initial_lr")}
        made = cls.of({**rates, "betas": (saved.get("momentum"), 0.0)}, where)
        return replace(made, muon={key: saved[key] for key in _MUON_SETTINGS if key in saved})

    @property
    def settings(self) -> dict[str, object]:
        """What decides the next step."""
        own = self.muon or {"betas": self.betas}
        return {"lr": self.lr, **own, "eps": self.eps, "weight_decay": self.weight_decay}


def _require_adams_group(saved: Mapping[str, Any], where: Location) -> None:
    _refuse_signs(saved, where)
    betas = saved.get("betas")
    if not isinstance(betas, tuple | list) or len(betas) != 2 or "eps" not in saved:
        raise not_adam(f"one whose groups have {some(sorted(map(str, saved)), 8)}", where)
    if saved.get("amsgrad"):
        raise not_adam("AMSGrad", where)
    if "foreach" in saved and "amsgrad" not in saved:
        raise not_adam("RAdam", where)
    if saved.get("maximize"):
        raise not_adam("Adam with maximize=True", where)
    if not saved.get("bias_correction", saved.get("correct_bias", True)):
        raise not_adam("Adam without bias correction", where)


class Trained(NamedTuple):
    """What an optimizer holds for one parameter, in the parameter's shape."""

    master: Lazy
    exp_avg: Lazy
    exp_avg_sq: Lazy
    group: Group


class Parameter(NamedTuple):
    """As the run trained it."""

    name: str
    shape: Shape
    group: Group


@dataclass(frozen=True)
class Optimizer:
    """Make one with `of`."""

    slots: Mapping[str, Tensors]
    """`SLOTS`, in float32. Each has every name of the weights, so that whatever moves those moves it too. A frozen
    parameter or a buffer stands in with its own values and moments of zero: `groups_of` tells them apart."""
    membership: Tensors
    """The number of each value's parameter, from 1. Being tensors, these follow it through joins and splits."""
    parameters: Sequence[Parameter]
    groups: Sequence[Group]
    step: int
    samples: int | None = None
    """How many the run has consumed, if it says."""
    left_behind: Sequence[str] = field(default_factory=tuple)
    """What else the save holds of the run, and no target gets, such as "the loss scale"."""
    guesses: Sequence[str] = field(default_factory=tuple)
    """Where the save does not say which group a parameter is in."""
    form: str = ""
    """The trainer's word for how it was saved, such as `dp_reshardable`."""
    proof: str = BY_ROUNDING
    """For the receipt: what shows that each tensor is its parameter's."""

    @classmethod
    def of(
        cls, weights: Tensors, trained: Mapping[str, Trained], groups: Sequence[Group], step: int, where: Location
    ) -> "Optimizer":
        """`trained` has some of the weights' names. A master that is not the weight itself is compared with it."""
        parameters = []
        slots: dict[str, dict[str, Lazy]] = {slot: {} for slot in SLOTS}
        membership = {}
        for name, weight in weights.items():
            if name in trained:
                parameters.append(Parameter(name, weight.shape, trained[name].group))
                tensors, place = _checked(name, weight, trained[name], where), len(parameters)
            else:
                nothing = zeros(FLOAT32, weight.shape)
                tensors, place = [cast(weight, FLOAT32, name, check=False), nothing, nothing], _FROZEN
            for slot, tensor in zip(SLOTS, tensors, strict=True):
                slots[slot][name] = tensor
            membership[name] = Held(np.broadcast_to(np.int32(place), weight.shape), dtypes.BY_NAME["int32"])
        return cls(slots, membership, parameters, groups, step)

    def rearranged(self, move: Callable[[Tensors], Tensors]) -> "Optimizer":
        slots = {slot: move(tensors) for slot, tensors in self.slots.items()}
        return replace(self, slots=slots, membership=move(self.membership))

    @property
    def has_muon(self) -> bool:
        return any(group.muon for group in self.groups)

    def _numbers_in(self, name: str) -> set[int]:
        tensor = self.membership.get(name)
        if tensor is None or not tensor.nbytes:
            return set()
        # Moves join whole rows or whole columns, so the first of each shows every part.
        edges = [tensor.narrow(-1, 0, 1), tensor.narrow(-2, 0, 1)] if tensor.ndim > 1 else [tensor]
        with Reader() as reader:
            return {int(number) for edge in edges for number in np.unique(edge.values(reader))} - {_PADDING}

    def parameters_in(self, name: str) -> list[Parameter]:
        """Those of the run that have values in this tensor."""
        return [self.parameters[number - 1] for number in sorted(self._numbers_in(name) - {_FROZEN})]

    def groups_of(self, name: str) -> list[Group | None]:
        """Several where a move has joined parameters of different groups. None is for what is not trained."""
        numbers = self._numbers_in(name)
        found = {self.parameters[number - 1].group for number in numbers - {_FROZEN}}
        trained = [group for group in self.groups if group in found]
        return [*trained, None] if _FROZEN in numbers or not trained else [*trained]


def _checked(name: str, weight: Lazy, trained: Trained, where: Location) -> list[Lazy]:
    saved = [trained.master, trained.exp_avg, trained.exp_avg_sq]
    for slot, tensor in zip(SLOTS, saved, strict=True):
        if tensor.shape != weight.shape:
            raise mismatch(where, f"{name} is {weight}, and its {slot} is {tensor}")
        if not tensor.dtype.floating or tensor.dtype.size not in (2, 4):
            raise Refusal(
                where, f"the {slot} of {name} is {tensor.dtype}, which is not exact as float32", WEIGHTS_ALONE
            )
    master, *moments = (cast(tensor, FLOAT32, name) for tensor in saved)
    if trained.master is weight or isinstance(master, FromRemainders):  # it is made of the weight
        return [master, *moments]
    return [Proven(master, weight, name, where), *moments]


def require_no_changes(changes: Sequence[str], where: Location | str, allowed: bool) -> None:
    """`changes` are what the target cannot hold, and without which the next step differs."""
    if changes and not allowed:
        listed = "; ".join(changes[:4]) + (f"; and {len(changes) - 4} more" if changes[4:] else "")
        fix = "To train on with those changes, pass --allow-hyperparameter-changes."
        raise Refusal(where, f"the moved run would train differently, as it would lose {listed}", fix)


def account(optimizer: Optimizer, left_behind: Sequence[str], resume: str) -> dict[str, object]:
    """For the receipt."""
    facts = {"step": optimizer.step, "proof": optimizer.proof, "not_carried": list(left_behind), "resume": resume}
    return {"optimizer": facts}


def report(optimizer: Optimizer, left_behind: Sequence[str]) -> str:
    """For the user."""
    muon = ", and Muon's momentum," if optimizer.has_muon else ""
    carried = f"Carried Adam's masters, moments and hyperparameters{muon} at step {optimizer.step}: {optimizer.proof}."
    return "\n".join([carried, "Not carried:", *(f"  - {what}" for what in left_behind)])
