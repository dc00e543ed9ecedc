"""Laying out a model as a DCP folder, under the names that it has in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ckptjobs.core.errors import natural, some
from ckptjobs.engine.plan import Plan, Unit, alone
from ckptjobs.formats import dcp_writer
from ckptjobs.hf.weights import loading
from ckptjobs.models.training import adam
from ckptjobs.models.training.adam import MOMENTS, Group, Optimizer
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.target import Target
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Held, Lazy

Keys = tuple[str | int, ...]
"""What leads to a value in the nested state dict."""

_ADAMW = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
_ADAMW |= {"fused": None}
"""`dcp.load` wants every key that the live optimizer's groups have."""

_RESUMING = """\
Resume with torch.optim.{adam}, built with {groups}, and then:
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
    state = model.state.rearranged(lambda tensors: loading.in_memory(tensors, model.origin, model.dropped))
    optimizer = state.optimizer
    assert optimizer is not None
    groups = {name: optimizer.groups_of(name) for name in sorted(state.weights, key=natural)}
    trained = {name: group for name, found in groups.items() for group in found[:1] if group}
    built, copies = loading.parameters(model.state.weights, model.origin)
    members = {
        group: [name for name in trained if name in built and trained[name] is group] for group in optimizer.groups
    }

    saved: dict[Keys, Any] = {}
    for name in groups:
        saved["model", name] = optimizer.slots["master"][name] if name in trained else state.weights[name]
    saved |= _optimizer_state(optimizer, members)

    changes = list(optimizer.guesses)
    if mixed := [name for name, found in groups.items() if len(set(map(_behaviour, found))) > 1]:
        changes.append(f"the groups of the parts of {some(mixed, 3)} (each is one parameter here, in the first)")
    if unbuilt := [name for name in trained if name not in built and name not in copies]:
        changes.append(f"the moments of {some(unbuilt, 3)}, which are no parameters in transformers")
    adam.require_no_changes(changes, model.source.path, allow_changes)
    left_behind = [*adam.NEVER_CARRIED, "the learning-rate schedule", *optimizer.left_behind, *changes]
    frozen = [name for name in groups if name in built and name not in trained]
    has_l2 = any(group.weight_decay and not group.decoupled for group in members)  # AdamW would decouple it on loading
    resuming = _RESUMING.format(adam="Adam" if has_l2 else "AdamW", groups=_described(members, frozen), folder=folder)
    details = {**model.details, **adam.account(optimizer, left_behind, resuming)}
    advice = f"{adam.report(optimizer, left_behind)}\n{resuming}"
    return Plan(model.source, _units(saved), [dcp_writer.FILES], [model.origin.folder], details, advice)


def _behaviour(group: Group | None) -> object:
    return group and (*group.settings.values(), group.initial_lr, group.decoupled)


def _optimizer_state(optimizer: Optimizer, members: Mapping[Group, Sequence[str]]) -> dict[Keys, Any]:
    saved: dict[Keys, Any] = {}
    step = Held(np.array(optimizer.step, np.float32), FLOAT32)
    for number, (group, names) in enumerate(members.items()):
        for name in names:
            saved["optimizer", "state", name, "step"] = step
            saved |= {("optimizer", "state", name, moment): optimizer.slots[moment][name] for moment in MOMENTS}
        entries = {**_ADAMW, "param_names": names, **group.others, **group.settings, "initial_lr": group.initial_lr}
        entries |= {"decoupled_weight_decay": group.decoupled, "params": names}
        saved |= {("optimizer", "param_groups", number, key): value for key, value in entries.items()}
    return saved


def _described(members: Mapping[Group, Sequence[str]], frozen: Sequence[str]) -> str:
    without = f", with {some(frozen, 3)} frozen" if frozen else ""
    if len(members) == 1:
        return f"one parameter group{without}"
    each = [
        f"{len(names)} with weight decay {group.weight_decay:g} ({some(names, 1)})" for group, names in members.items()
    ]
    return f"its parameters in these groups, in this order: {'; '.join(each)}{without}"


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
