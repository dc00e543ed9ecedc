"""An optimizer as `fully_reshardable` holds it: tensors under the model's keys, and Megatron's groups."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ckptjobs.core.errors import some
from ckptjobs.models.training.adam import NEVER_CARRIED, Group, Optimizer
from ckptjobs.models.training.state import Tensors
from ckptjobs.targets.megatron.dist_writer import OPTIMIZER_FORM
from ckptjobs.trainers.megatron.checkpoint import Degrees
from ckptjobs.trainers.megatron.names import EXPERTS
from ckptjobs.trainers.megatron.optimizer import groups
from ckptjobs.trainers.megatron.optimizer.flat import SAVED_SLOTS
from ckptjobs.trainers.megatron.optimizer.groups import SavedGroup
from ckptjobs.trainers.megatron.optimizer.ranks import is_parameter
from ckptjobs.trainers.megatron.optimizer.reading import SavedOptimizer

_Kind = tuple[bool, bool]
"""Whether a parameter is an expert's, and whether Megatron decays it. It makes a group for each kind."""


@dataclass(frozen=True)
class Training:
    """What a checkpoint needs besides its weights, for a run to go on."""

    optimizer: Optimizer
    slots: Mapping[str, Tensors]
    """Under Megatron's names for them."""
    common: Mapping[str, Any]
    args: Mapping[str, Any]
    """To be saved."""
    flags: Mapping[str, Any]
    """To be passed on resuming."""
    left_behind: Sequence[str]
    changes: Sequence[str]
    """What Megatron cannot be told, and without which the next step differs."""


def _slots(optimizer: Optimizer, names: Sequence[str]) -> dict[str, Tensors]:
    return {kind: {name: optimizer.slots[slot][name] for name in names} for slot, kind in SAVED_SLOTS.items()}


def _chain(saved: Sequence[SavedGroup], degrees: Degrees, grad_scaler: object = None) -> object:
    """With expert parallelism, and only then, Megatron looks for a second optimizer."""
    links = []
    for for_experts in (False, True) if degrees.ep > 1 else (False,):
        own = [group for group in saved if groups.is_for_experts(group) == for_experts]
        link = {"optimizer": {"param_groups": own}, "param_state_sharding_type": OPTIMIZER_FORM}
        links.append(link | {"grad_scaler": grad_scaler} if grad_scaler else link)
    return dict(enumerate(links)) if len(links) > 1 else links[0]


def kept(source: SavedOptimizer, optimizer: Optimizer, degrees: Degrees) -> Training:
    """From one Megatron run to another: the groups, the schedule and the loss scale go as they were saved."""
    saved = [{key: value for key, value in group.items() if key != "params"} for group in source.groups]
    saved = [group | {"step": optimizer.step} for group in saved]
    if not any(map(groups.is_for_experts, saved)):
        ordinary = [group for group in saved if not groups.has_decoupled_lr(group, source.args)]
        saved += [group | {"is_expert_parallel": True} for group in ordinary]
    grad_scaler = next((link.grad_scaler for link in source.chain if link.grad_scaler), None)
    common = {"optimizer": _chain(saved, degrees, grad_scaler)}
    left_behind = ["the random state", "the place of a data loader that does not go by the count of samples"]
    if "opt_param_scheduler" in source.files.common:
        common["opt_param_scheduler"] = source.files.common["opt_param_scheduler"]
    else:
        left_behind.append("the learning-rate schedule, which the source does not hold")
    trained = [name for name in optimizer.membership if any(optimizer.groups_of(name))]
    changes = _unsayable(optimizer, _without_expert_groups(source, optimizer, trained)) if degrees.ep == 1 else []
    args = {"use_distributed_optimizer": True, "use_precision_aware_optimizer": False}
    if source.args.get("use_precision_aware_optimizer"):
        left_behind.append("--use-precision-aware-optimizer: the masters are whole float32, so resume without it")
    flags = {"use_distributed_optimizer": True}
    return Training(optimizer, _slots(optimizer, trained), common, args, flags, left_behind, changes)


def _without_expert_groups(source: SavedOptimizer, optimizer: Optimizer, names: Sequence[str]) -> dict[str, Group]:
    """The group that each expert falls into once it has none of its own."""
    dense = [group for group in source.groups if not groups.is_for_experts(group)]
    chosen = {}
    for name in names:
        if EXPERTS in name:
            axes = groups.axes_of_one(name, optimizer.membership[name].ndim)
            chosen[name] = Group.of(groups.possible_groups(name, axes, dense, source.args)[0], source.where)
    return chosen


def made(optimizer: Optimizer, degrees: Degrees) -> Training:
    """From another trainer. Megatron deals parameters into groups by its own rule, whatever the source's was."""
    names = list(filter(is_parameter, optimizer.membership))
    kinds = {name: _kind(name, optimizer.membership[name].ndim, degrees) for name in names}
    chosen = _commonest_groups(optimizer, kinds)
    main, samples = chosen[False, True], optimizer.samples or 0
    saved = [_saved_group(kind, group, optimizer.step) for kind, group in chosen.items()]
    schedule = {"max_lr": main.lr, "min_lr": main.lr, "lr_decay_style": "constant", "num_steps": samples}
    schedule |= {"lr_warmup_steps": 0, "lr_decay_steps": max(samples, 1), "wd_incr_steps": max(samples, 1)}
    schedule |= {"start_wd": main.weight_decay, "end_wd": main.weight_decay, "wd_incr_style": "constant"}
    flags: dict[str, Any] = {"use_distributed_optimizer": True, "lr": main.lr, "weight_decay": main.weight_decay}
    flags |= {"adam_beta1": main.betas[0], "adam_beta2": main.betas[1], "adam_eps": main.eps}
    flags |= {"lr_decay_style": "constant", "override_opt_param_scheduler": True}

    left_behind = [*NEVER_CARRIED, *optimizer.left_behind]
    left_behind.append(f"the learning-rate schedule: the rate stays at {main.lr:g} until you give one")
    if optimizer.samples is None:
        left_behind.append("the count of consumed samples, which a new schedule counts from: see --consumed-samples")
    changes = _unsayable(optimizer, {name: chosen[kind] for name, kind in kinds.items()})
    if frozen := [name for name in names if None in optimizer.groups_of(name)]:
        changes.append(f"the freezing of {some(frozen, 3)} (unless frozen again, they train from zero moments)")
    if any(group.weight_decay and not group.decoupled for group in optimizer.groups):
        changes.append("weight decay as a part of the gradient (Megatron's is AdamW's)")
    common = {"optimizer": _chain(saved, degrees), "opt_param_scheduler": schedule}
    args = flags | {"optimizer": "adam", "consumed_train_samples": samples}
    return Training(optimizer, _slots(optimizer, names), common, args, flags, left_behind, changes)


def _kind(name: str, axes: int, degrees: Degrees) -> _Kind:
    return EXPERTS in name and degrees.ep > 1, groups.is_decayed(name, groups.axes_of_one(name, axes), {})


def _commonest_groups(optimizer: Optimizer, kinds: Mapping[str, _Kind]) -> dict[_Kind, Group]:
    """For each kind, the group that most of its values were in. Megatron's flags give one rate and one decay."""
    sizes: dict[_Kind, Counter[Group]] = {kind: Counter() for kind in sorted({(False, True), *kinds.values()})}
    for name, kind in kinds.items():
        for group in filter(None, optimizer.groups_of(name)):
            sizes[kind][group] += prod(optimizer.membership[name].shape)
    commonest = {kind: max(held, key=held.__getitem__, default=optimizer.groups[0]) for kind, held in sizes.items()}
    main = commonest[False, True]
    return {
        (for_experts, decayed): replace(group, lr=main.lr, weight_decay=main.weight_decay if decayed else 0.0)
        for (for_experts, decayed), group in commonest.items()
    }


def _saved_group(kind: _Kind, group: Group, step: int) -> SavedGroup:
    """A `max_lr` in a group would overrule a new schedule. Megatron 0.21 finds groups by it, and takes `pre_` too."""
    for_experts, decayed = kind
    saved: dict[str, object] = {"wd_mult": 1.0 if decayed else 0.0, "lr_mult": 1.0, "is_expert_parallel": for_experts}
    saved |= {"is_decoupled_lr": False, "default_config": True, "bias_correction": True, "step": step}
    saved |= {"pre_max_lr": group.lr, "pre_min_lr": 0.0}
    return saved | group.settings


def _unsayable(optimizer: Optimizer, targets: Mapping[str, Group]) -> list[str]:
    """Each hyperparameter that changes because Megatron has no group to say it in."""
    changed: dict[tuple[str, object, object], list[str]] = {}
    for name, target in targets.items():
        for group in filter(None, optimizer.groups_of(name)):
            for key, value in group.settings.items():
                if value != target.settings[key]:
                    changed.setdefault((key, value, target.settings[key]), []).append(name)
    return [
        f"{key} {old} for {some(names, 2)} (Megatron's groups give {new})" for (key, old, new), names in changed.items()
    ]
