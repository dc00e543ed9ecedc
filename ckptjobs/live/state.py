"""One rank's state dicts, under the flat names that DCP gives their values."""

import io
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ckptjobs.core.errors import Refusal
from ckptjobs.live import shards
from ckptjobs.live.schedule import Box
from ckptjobs.live.shard_requests import Answer, Holdings, ShardRequest, ShardRequests
from ckptjobs.live.shards import Part
from ckptjobs.live.storage import dtype_name

_HARMLESS: set[Any] = {io.BytesIO, np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]}
_HARMLESS |= {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}


def _is_leaf(value: object) -> bool:
    """DCP enters every mapping, and a list that holds a tensor or a mapping."""
    if isinstance(value, list):
        return all(_is_leaf(item) and not isinstance(item, torch.Tensor) for item in value)
    return not isinstance(value, Mapping)


def _unpickled(name: str, data: bytes) -> Any:
    try:
        with torch.serialization.safe_globals(list(_HARMLESS.difference(torch.serialization.get_safe_globals()))):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        fix = "If it is of a class that you trust, allow that on every rank with torch.serialization.add_safe_globals."
        raise Refusal(
            name, "this value is damaged, or cannot be loaded without running its pickle's code", fix
        ) from error


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class State:
    def __init__(self, load_state: MutableMapping[str, Any]) -> None:
        self._owners = load_state
        # A state dict may be gathered from all ranks, so every rank asks in one order.
        self._dicts = {key: own.state_dict() if _is_stateful(own) else own for key, own in sorted(load_state.items())}
        self._slots: dict[str, tuple[Any, Any]] = {}
        self._tensors: dict[Hashable, list[str]] = {}
        self._objects: list[str] = []
        with torch.no_grad():
            self._walk(self._dicts, "")
            self._hollow = list(self._meta_tensors())
        self._values: dict[str, Any] = {}
        self._filled: list[torch.Tensor] = []

    def _walk(self, container: Any, prefix: str) -> None:
        for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
            name, leaf = f"{prefix}{key}", _is_leaf(value)
            if leaf and name in self._slots and _is_leaf(self._get(name)):
                raise Refusal(name, "two values of the state dict have this name once it is flattened", "Rename one.")
            if leaf or name not in self._slots:
                self._slots[name] = container, key
            if isinstance(value, torch.Tensor):
                self._tensors.setdefault(shards.identity(value), []).append(name)
            elif leaf:
                self._objects.append(name)
            else:
                self._walk(value, f"{name}.")

    def _get(self, name: str) -> Any:
        container, key = self._slots[name]
        return container[key]

    def _set(self, name: str, value: object) -> None:
        container, key = self._slots[name]
        container[key] = value

    def _meta_tensors(self) -> Iterator[tuple[str, torch.Tensor, str | None]]:
        """Each tensor of a model that is on the meta device, with its name in a state dict if it has one."""
        seen = set()
        for key, owner in sorted(self._owners.items()):
            model = owner if isinstance(owner, torch.nn.Module) else getattr(owner, "model", None)
            if not isinstance(model, torch.nn.Module):
                continue
            for inner, tensor in chain(model.named_parameters(), model.named_buffers()):
                if tensor.is_meta and id(tensor) not in seen:
                    seen.add(id(tensor))
                    name = f"{key}.{inner}"
                    listed = self._tensors.get(shards.identity(tensor), [name])[0]
                    yield name, tensor, listed if listed in self._slots else None

    def wishes(self) -> tuple[ShardRequests, Holdings]:
        wishes = []
        holdings: dict[Hashable, tuple[int, tuple[Box, ...]]] = {}
        for names in self._tensors.values():
            tensor = self._get(names[0])
            boxes = tuple((corner, tuple(local.shape)) for corner, local in shards.parts(tensor, names[0]))
            # Told apart by what all ranks agree on, so that the ranks of one mesh number their holdings alike.
            kind = tensor.shape, getattr(tensor, "placements", None), getattr(tensor, "device_mesh", None), boxes
            number, _ = holdings.setdefault(kind, (len(holdings), boxes))
            wishes.append(ShardRequest(tuple(names), dtype_name(tensor.dtype), tuple(tensor.shape), number))
        hollow = tuple(name for name, _, listed in self._hollow if listed is None)
        return ShardRequests(tuple(wishes), tuple(self._objects), hollow), [boxes for _, boxes in holdings.values()]

    def prepare(self, answer: Answer, device: torch.device) -> dict[str, list[Part]]:
        """Where the tensors' values go. Those on the meta device get memory, which the model sees in `commit`."""
        self._values = {name: _unpickled(name, data) for name, data in answer.objects.items() if name in self._slots}
        coming = {entry.name for entry in answer.schedule.entries}
        parts: dict[str, list[Part]] = {}
        for names in self._tensors.values():
            if coming.isdisjoint(names):
                continue
            if (tensor := self._get(names[0])).is_meta:
                home = tensor.device_mesh.device_type if isinstance(tensor, DTensor) else device
                tensor = torch.empty_like(tensor, device=home)
                for name in names:
                    self._set(name, tensor)
            parts |= dict.fromkeys(names, shards.parts(tensor, names[0]))
            self._filled.append(tensor)
        return parts

    def commit(self) -> None:
        """Put all that was loaded in its place, short of calling `load_state_dict`."""
        for tensor in self._filled:
            if (neutral := shards.neutral_value(tensor)) is not None:
                shards.local_of(tensor).fill_(neutral)
        for _, tensor, listed in self._hollow:
            if listed and isinstance(filled := self._get(listed), torch.Tensor) and not filled.is_meta:
                real = filled.detach().to(tensor.dtype)
                real = (
                    torch.nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else real
                )
                vars(real).update(vars(tensor))
                torch.utils.swap_tensors(tensor, real)  # ties, optimizers and FSDP all hold the object itself
        for name, value in self._values.items():
            self._set(name, value)

    def hand_back(self) -> None:
        for key, loaded in self._dicts.items():
            if _is_stateful(self._owners[key]):
                self._owners[key].load_state_dict(loaded)
            elif self._owners[key] is not loaded:
                self._owners[key] = loaded
