"""Laying out a run as DeepSpeed's universal checkpoint, which loads at ZeRO stages 1 to 3 on any number of ranks."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.engine.plan import File, Plan, alone
from ckptjobs.formats import pickles, torch_file
from ckptjobs.models.training import adam, muon
from ckptjobs.models.training.adam import Group
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.target import Target
from ckptjobs.targets.parameters import Parameters
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Held, Lazy
from ckptjobs.trainers.deepspeed.checkpoint import DeepSpeedCheckpoint
from ckptjobs.trainers.deepspeed.source import MASTER
from ckptjobs.trainers.deepspeed.tags import LATEST_UNIVERSAL, UNIVERSAL, WHOLE_MODEL_FILE
from ckptjobs.trainers.trainer import Checkpoint

_DS_VERSION = "0.20.3"
"""The release whose layout this is. DeepSpeed refuses a checkpoint that states none."""
_FILE_OF_SLOT = {"master": MASTER, **{moment: moment for moment in adam.MOMENTS}}
_FILES = (
    LATEST_UNIVERSAL,
    rf"(?P<iteration>[^/]+)/((zero_pp_rank_0_)?{re.escape(WHOLE_MODEL_FILE)}|{UNIVERSAL}/optimizer_state\.pt)",
    rf"(?P<iteration>[^/]+)/{UNIVERSAL}/[^/]+/(?P<weights>{MASTER}|exp_avg|exp_avg_sq|step)\.pt",
)
_FOLDER_NAME = re.compile(r"\w[^/\0]{0,200}")


def _step(parameters: Parameters) -> Lazy:
    return Held(np.array(parameters.optimizer.step, np.float32), FLOAT32)


def _tensor_file(path: str, tensor: Lazy, name: str) -> File:
    return File(path, torch_file.parts({"param": tensor}), lambda: {tensor: name})


def _parameter_files(parameters: Parameters, folder: str, spelling: Mapping[str, str]) -> list[File]:
    files, step = [], torch_file.parts(_step(parameters))
    for name in (name for names in parameters.members.values() for name in names):
        spelt = spelling.get(name, name)
        if not _FOLDER_NAME.fullmatch(spelt) or not spelt.isprintable() or len(spelt.encode()) > 255:
            raise Refusal(f"{spelt!r:.200}", "this parameter's name cannot be a folder's", "Rename it in the model.")
        for slot, file in _FILE_OF_SLOT.items():
            tensor = parameters.optimizer.slots[slot][name]
            files.append(_tensor_file(f"{folder}/{spelt}/{file}.pt", tensor, f"{name}:{slot}"))
        files.append(File(f"{folder}/{spelt}/step.pt", step))
    return files


def _settings(group: Group) -> dict[str, object]:
    return {**group.settings, "initial_lr": group.initial_lr}


def _optimizer_state(parameters: Parameters) -> dict[str, Any]:
    """Stages 1 and 2 read the groups at the top, and stage 3 reads `optimizer_state_dict`."""
    groups = [
        _settings(group) | {"decoupled_weight_decay": parameters.adam == "AdamW", "params": [number]}
        for number, group in enumerate(parameters.members)
    ]
    for_stage_3 = {"param_groups": groups, "state": {0: {"step": _step(parameters)}}}
    return {"ds_version": _DS_VERSION, "param_groups": groups, "optimizer_state_dict": for_stage_3}


def _model_files(parameters: Parameters, tag: str, spelling: Mapping[str, str], run: Mapping[str, Any]) -> list[File]:
    """DeepSpeed takes only buffers from `module`. Frozen parameters are there for the user's script, and so once."""
    weights = parameters.weights
    trained = {name for names in parameters.members.values() for name in names}
    untrained = {name: weights[name] for name in weights if parameters.ties.get(name, name) not in trained}
    frozen = set(parameters.frozen)
    buffers = {name: untrained[name] for name in untrained if parameters.ties.get(name, name) not in frozen}
    shapes = [
        {spelling.get(name, name): pickles.size(weights[name].shape) for name in names}
        for names in parameters.members.values()
    ]
    state = {
        **run,
        "buffer_names": list(buffers),
        "param_shapes": shapes,
        "shared_params": dict(parameters.ties),
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _DS_VERSION,
    }
    buffers |= {spelling[name]: tensor for name, tensor in buffers.items() if name in spelling}
    return [
        torch_file.file(f"{tag}/{WHOLE_MODEL_FILE}", {"module": untrained | buffers, **state}),
        torch_file.file(f"{tag}/zero_pp_rank_0_{WHOLE_MODEL_FILE}", {"module": buffers, **state}),
    ]


def _resuming(parameters: Parameters, folder: str, tag: str, has_schedule: bool) -> str:
    config = {"checkpoint": {"load_universal": True}, "zero_optimization": {"stage": 2}}
    groups = list(parameters.members)
    lines = [
        "Resume with this in DeepSpeed's config, at stage 1, 2 or 3 and on any number of ranks:",
        f"  {json.dumps(config)}",
        f"Build {parameters.adam} with {parameters.described(groups)}.",
    ]
    if parameters.frozen:
        lines.append("DeepSpeed loads no frozen parameter from a universal checkpoint. Before deepspeed.initialize:")
        saved = f"torch.load({f'{folder}/{tag}/{WHOLE_MODEL_FILE}'!r}, weights_only=False)"
        lines.append(f'  model.load_state_dict({saved}["module"], strict=False)')
    lines += [
        "After deepspeed.initialize:",
        f"  engine.load_checkpoint({folder!r}{'' if has_schedule else ', load_lr_scheduler_states=False'})",
        "At stage 3, DeepSpeed's flat buffers then share one count of steps, which each would raise. So add:",
        "  for state in engine.optimizer.optimizer.state.values():",
        '      state["step"] = state["step"].clone()',
    ]
    settings = list(map(_settings, groups))
    if any(own != settings[0] for own in settings):
        lines.append("Stage 3 also gives the first group's settings to all. These lines put the others' back:")
        lines += [f"  engine.optimizer.param_groups[{n}].update({own!r})" for n, own in enumerate(settings) if n]
    return "\n".join(lines)


def _plan(parameters: Parameters, checkpoint: Checkpoint, conversion: Conversion, keeps_names: bool) -> Plan:
    """DeepSpeed drops an empty group as it starts, and matches the others by their places."""
    parameters = replace(parameters, members={group: names for group, names in parameters.members.items() if names})
    optimizer, source = parameters.optimizer, checkpoint.save.source
    muon.require_none(optimizer, "DeepSpeed", source.path)
    adam.require_no_changes(_changes(parameters), source.path, conversion.allow_hyperparameter_changes)
    run: dict[str, Any] = {"global_steps": optimizer.step, "skipped_steps": 0, "lr_scheduler": None}
    spelling: Mapping[str, str] = {}
    if isinstance(checkpoint, DeepSpeedCheckpoint):
        run |= checkpoint.model_file.run_state()
        spelling = checkpoint.model_file.saved_names() if keeps_names else {}
    samples = optimizer.samples if conversion.consumed_samples is None else conversion.consumed_samples
    if samples is not None:
        run["global_samples"] = samples

    tag = f"global_step{run['global_steps']}"
    files = _parameter_files(parameters, f"{tag}/{UNIVERSAL}", spelling)
    files.append(torch_file.file(f"{tag}/{UNIVERSAL}/optimizer_state.pt", _optimizer_state(parameters)))
    files += [*_model_files(parameters, tag, spelling, run), File(LATEST_UNIVERSAL, [tag.encode()])]

    has_schedule = run["lr_scheduler"] is not None
    left_behind = [*adam.NEVER_CARRIED, *([] if has_schedule else ["the learning-rate schedule"])]
    left_behind += [*optimizer.left_behind, *_changes(parameters)]
    resuming = _resuming(parameters, str(conversion.output_dir), tag, has_schedule)
    details = adam.account(optimizer, left_behind, resuming)
    return Plan(source, alone(files), _FILES, (), details, f"{adam.report(optimizer, left_behind)}\n{resuming}")


def _changes(parameters: Parameters) -> Sequence[str]:
    kinds = {group.decoupled for group in parameters.members if group.weight_decay}
    mixed = ["AdamW's weight decay beside plain Adam's (DeepSpeed has one optimizer)"] if len(kinds) > 1 else []
    return [*parameters.changes, *mixed]


class Universal(Target):
    name = "deepspeed"
    description = "a universal checkpoint of DeepSpeed's"
    options = frozenset({"consumed_samples"})
    takes_optimizer = True
    takes_weights_alone = False

    def reshard(self, checkpoint: Checkpoint, conversion: Conversion) -> Plan | None:
        """Without an origin, a DeepSpeed run keeps its own names, so any model can move."""
        if not isinstance(checkpoint, DeepSpeedCheckpoint) or conversion.origin_hf_dir:
            return None
        conversion.refuse_any_of(("prefix", "vocab_size"), "the run keeps its own names", "Pass --origin-hf-dir too.")
        weights, ties = checkpoint.state.weights, checkpoint.ties
        built = weights.keys() - ties.keys() - checkpoint.model_file.buffers()
        parameters = Parameters.of(weights, checkpoint.read_optimizer(), built, ties)
        return _plan(parameters, checkpoint, conversion, keeps_names=True)

    def plan(self, model: TrainedModel, conversion: Conversion) -> Plan:
        made = _plan(Parameters.of_model(model), model.checkpoint, conversion, keeps_names=False)
        return replace(made, other_inputs=[model.origin.folder], details={**model.details, **made.details})


UNIVERSAL_CHECKPOINT = Universal()
