"""A torch optimizer in a DCP folder, as `get_state_dict` gives it: nested, or flattened as torchtitan saves it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.formats import dcp
from ckptjobs.hf.weights import prefixes
from ckptjobs.models.training import adam
from ckptjobs.models.training.adam import MOMENTS, MOMENTUM, WEIGHTS_ALONE, Group, Optimizer, Trained
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Lazy, zeros
from ckptjobs.trainers.save import Save

_FOLDER = re.compile(r"optim|optimizer(_0)?")
_GROUP_KEY = re.compile(r"((?:.*?\.)??)param_groups(?:\.(.+)\.([^.]+))?")
_WRITTEN_ANEW = ("step", "params")
_BY_NAME = "the weights are the masters, and the moments were saved under their parameters' names"


class Stored(Protocol):
    """A state dict with its nested keys joined by dots: its tensors, and the `objects` that are none."""

    folder: Location

    @property
    def objects(self) -> Mapping[str, object]: ...

    def load(self, name: str) -> Any: ...

    def __iter__(self) -> Iterator[str]: ...

    def __contains__(self, name: object, /) -> bool: ...

    def __getitem__(self, name: str, /) -> Lazy: ...


def _prefixes(stored: Stored) -> list[str]:
    """What stands before `state.` and `param_groups.`, for each optimizer."""
    return list(dict.fromkeys(key[1] for key in map(_GROUP_KEY.fullmatch, stored.objects) if key))


def _holder(save: Save, weights: Tensors) -> dcp.Contents:
    """The model's own DCP folder, or else the one beside it."""
    if isinstance(weights, dcp.Contents) and _prefixes(weights):
        return weights
    for home in save.surroundings:
        for name in filter(_FOLDER.fullmatch, storage.names(home)):
            if dcp.is_among(storage.names(home / name)) and _prefixes(stored := dcp.Contents(home / name)):
                return stored
    if files := [name for name in (*save.names, *save.names_at_home) if name.startswith("optim")]:
        cause = f"its optimizer is in {files[0]}, and of FSDP's we read only those that DCP saved by name"
        raise Refusal(save.folder, cause, f"Save it with get_state_dict and dcp.save. Or: {WEIGHTS_ALONE}")
    raise adam.absent(save.folder)


def _entries(stored: Stored, prefix: str) -> dict[str, dict[str, Any]]:
    """`PREFIX.NAME.KEY` as `[NAME][KEY]`."""
    found: dict[str, dict[str, Any]] = {}
    for key in (*stored, *stored.objects):
        if key.startswith(prefix):
            name, _, kind = key.removeprefix(prefix).rpartition(".")
            found.setdefault(name, {})[kind] = stored[key] if key in stored else stored.load(key)
    return found


def _saved_groups(stored: Stored, prefix: str) -> Iterator[tuple[dict[str, Any], list[str], bool]]:
    """Each with its parameters' names, and whether it was flattened: saved once for each parameter."""
    whole = f"{prefix}param_groups"
    entries: dict[str, Any]
    if whole in stored.objects:  # an older torch saves the list as one object
        listed = stored.load(whole)
        entries = {str(number): group for number, group in enumerate(listed if isinstance(listed, list) else [None])}
    else:
        entries = _entries(stored, f"{whole}.")
    for name in sorted(entries, key=natural):
        saved = entries[name]
        members = saved.get("params", [name]) if isinstance(saved, dict) else None
        if not isinstance(members, list):
            raise Refusal(stored.folder, f"{whole} is not a list of parameter groups", RESTORE)
        if not all(type(member) is str for member in members):
            fix = f"Save it with get_state_dict, which names them. Or: {WEIGHTS_ALONE}"
            raise Refusal(stored.folder, "its optimizer numbers its parameters, and nothing says which is which", fix)
        yield saved, members, "params" not in saved


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, int | float | str | None) for item in items)


def _is_muons(group: Mapping[str, Any]) -> bool:
    return "ns_steps" in group and "ns_coefficients" in group


def _group(saved: dict[str, Any], stored: Stored) -> Group:
    others = {key: value for key, value in saved.items() if key not in _WRITTEN_ANEW and _is_plain(value)}
    group = Group.of_muon(saved, stored.folder) if _is_muons(saved) else Group.of(saved, stored.folder)
    return replace(group, others=others)


def _by_name(stored: Stored) -> tuple[dict[str, tuple[dict[str, Any], Group]], list[Group]]:
    """Each parameter's state, with a `step`, and its group. Then all groups."""
    found: dict[str, tuple[dict[str, Any], Group]] = {}
    groups: dict[object, Group] = {}
    for prefix in _prefixes(stored):
        states = _entries(stored, f"{prefix}state.")
        for saved, members, flattened in _saved_groups(stored, prefix):
            for name in filter(states.__contains__, members):
                if not (_is_muons(saved) and states[name].keys() == {MOMENTUM}):
                    adam.require_adams_state(states[name], stored.folder, saved)
            group = _group(saved, stored)
            group = groups.setdefault(repr(group) if flattened else len(groups), group)
            for name in filter(states.__contains__, members):
                if name in found:
                    raise Refusal(stored.folder, f"several optimizers hold state for {name}", WEIGHTS_ALONE)
                found[name] = {"step": saved.get("step")} | states.pop(name), group
        if states:
            raise Refusal(stored.folder, f"these have optimizer state and are in no group: {some(states)}", RESTORE)
    if not found:
        raise adam.absent(stored.folder)
    return found, list(groups.values())


def _moments(state: Mapping[str, Any]) -> list[Any]:
    """Muon has no second moment."""
    if MOMENTUM not in state:
        return [state[moment] for moment in MOMENTS]
    momentum = state[MOMENTUM]
    return [momentum, zeros(FLOAT32, momentum.shape) if isinstance(momentum, Lazy) else None]


def read(tensors: Tensors, save: Save, prefix: str | None) -> tuple[Tensors, Optimizer]:
    """The tensors that are not the optimizer's, and the optimizer. `prefix` chooses among several models."""
    return of_stored(tensors, _holder(save, tensors), prefix, save.folder)


def of_stored(tensors: Tensors, stored: Stored, prefix: str | None, where: Location) -> tuple[Tensors, Optimizer]:
    found, groups = _by_name(stored)
    own = tuple(start + part for start in _prefixes(stored) for part in ("state.", "param_groups."))
    weights = {name: tensors[name] for name in tensors if not name.startswith(own)}
    keys = prefixes.match(weights, found, prefix, where).names
    trained = {}
    for name, (saved, group) in found.items():
        exp_avg, exp_avg_sq = _moments(saved)
        if name not in keys or not (isinstance(exp_avg, Lazy) and isinstance(exp_avg_sq, Lazy)):
            raise Refusal(stored.folder, f"its optimizer's state for {name} fits no tensor of the model", RESTORE)
        trained[keys[name]] = Trained(weights[keys[name]], exp_avg, exp_avg_sq, group)
    steps = [saved["step"] for saved, group in found.values() if not group.muon]
    step = adam.one_step(steps, stored.folder) if steps else 0  # Muon counts none
    optimizer = Optimizer.of(weights, trained, groups, step, where)
    return weights, replace(optimizer, form="by name", proof=_BY_NAME)
