"""Laying out a model as a DCP folder, under the names that it has in memory."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ckptjobs.core.errors import natural
from ckptjobs.engine.plan import Plan, Unit, alone
from ckptjobs.formats import dcp_writer
from ckptjobs.hf.weights import loading
from ckptjobs.models.training import adam
from ckptjobs.models.training.adam import MOMENTS, MOMENTUM, Group, Optimizer
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.target import Target
from ckptjobs.targets.parameters import Parameters
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Held, Lazy

Keys = tuple[str | int, ...]
"""What leads to a value in the nested state dict."""

_ADAMW = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
_ADAMW |= {"fused": None}
"""`dcp.load` wants every key that the live optimizer's groups have."""

_RESUMING = """\
Resume with {optimizer}, and then:
  state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
  dcp.load(state, checkpoint_id={folder!r})
  set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])"""


def _units(state: Mapping[Keys, Any]) -> list[Unit]:
    paths = {".".join(map(str, keys)): keys for keys in state}
    tensors = {name: state[keys] for name, keys in paths.items() if isinstance(state[keys], Lazy)}
    objects = {name: state[keys] for name, keys in paths.items() if name not in tensors}
    return alone(dcp_writer.files(tensors, objects, paths=paths))


def _weights_alone(model: TrainedModel, prefix: str) -> Plan:
    """With the prefix `model.`, `dcp.load({"model": state_dict}, ...)` loads it."""
    tensors = loading.in_memory(model.state.weights, model.origin, model.dropped)
    outer = tuple(filter(None, prefix.split(".")))
    units = _units({(*outer, name): tensors[name] for name in sorted(tensors, key=natural)})
    return Plan(model.source, units, [dcp_writer.FILES], [model.origin.folder], model.details)


def _with_optimizer(model: TrainedModel, folder: str, allow_changes: bool) -> Plan:
    """`model` and `optimizer` as `get_state_dict` gives them. Under FSDP the weights are the masters."""
    parameters = Parameters.of_model(model)
    optimizer = parameters.optimizer
    saved: dict[Keys, Any] = {("model", name): tensor for name, tensor in parameters.weights.items()}
    saved |= _optimizer_state(optimizer, parameters.members)
    adam.require_no_changes(parameters.changes, model.source.path, allow_changes)
    left_behind = [*adam.NEVER_CARRIED, "the learning-rate schedule", *optimizer.left_behind, *parameters.changes]
    resuming = _RESUMING.format(optimizer=_described(parameters), folder=folder)
    details = {**model.details, **adam.account(optimizer, left_behind, resuming)}
    advice = f"{adam.report(optimizer, left_behind)}\n{resuming}"
    return Plan(model.source, _units(saved), [dcp_writer.FILES], [model.origin.folder], details, advice)


def _described(parameters: Parameters) -> str:
    """`get_state_dict` takes a list of optimizers, and numbers their groups through."""
    each = [
        f"torch.optim.{'Muon' if is_muon else parameters.adam}, built with {parameters.described(list(groups))}"
        for is_muon, groups in groupby(parameters.members, key=lambda group: bool(group.muon))
    ]
    return each[0] if len(each) == 1 else f"a list of optimizers: {'; then '.join(each)}"


def _optimizer_state(optimizer: Optimizer, members: Mapping[Group, Sequence[str]]) -> dict[Keys, Any]:
    saved: dict[Keys, Any] = {}
    step = Held(np.array(optimizer.step, np.float32), FLOAT32)
    for number, (group, names) in enumerate(members.items()):
        for name in names:
            moments = {moment: optimizer.slots[moment][name] for moment in MOMENTS}
            state = {MOMENTUM: moments["exp_avg"]} if group.muon else {"step": step, **moments}
            saved |= {("optimizer", "state", name, key): value for key, value in state.items()}
        entries = {"param_names": names, **group.others, **group.settings, "initial_lr": group.initial_lr}
        if not group.muon:
            entries = {**_ADAMW, **entries, "decoupled_weight_decay": group.decoupled}
        entries["params"] = names
        saved |= {("optimizer", "param_groups", number, key): value for key, value in entries.items()}
    return saved


class Dcp(Target):
    name = "dcp"
    description = "a DCP checkpoint"
    options = frozenset({"target_prefix"})
    takes_optimizer = True

    def plan(self, model: TrainedModel, conversion: Conversion) -> Plan:
        if conversion.optimizer:
            return _with_optimizer(model, str(conversion.output_dir), conversion.allow_hyperparameter_changes)
        return _weights_alone(model, conversion.target_prefix)


DCP = Dcp()
