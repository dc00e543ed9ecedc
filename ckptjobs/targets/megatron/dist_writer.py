"""Laying out torch_dist, which Megatron loads at any degrees."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from ckptjobs.engine.plan import File, json_file
from ckptjobs.formats import dcp_writer, torch_file
from ckptjobs.tensors.boxes import Shape, replaced
from ckptjobs.tensors.lazy import Lazy, stack
from ckptjobs.trainers.megatron import dist, names, window_stacks
from ckptjobs.trainers.megatron.checkpoint import Target
from ckptjobs.trainers.megatron.cuts import Cuts, row_axis
from ckptjobs.trainers.megatron.names import EXPERTS, EXTRA_STATE, STACK
from ckptjobs.trainers.tensor_parallel import WHOLE

Chunk = tuple[Shape, Shape]
"""Its start and its shape."""

OPTIMIZER_FORM = "fully_reshardable"

_NO_STATE = [None]


@dataclass(frozen=True)
class Keyed:
    """What torch_dist saves under one key."""

    tensor: Lazy
    chunks: list[Chunk]


@dataclass(frozen=True)
class Keys:
    """How canonical names become torch_dist's keys."""

    target: Target
    cuts: Cuts
    stacked: Mapping[str, int]
    """The stacks, such as `decoder.layers.`, whose layers share each key -> how many layers they have."""
    windows: Sequence[int] = ()
    """Where attention is stacked by its kind, a 1 for each layer that has a window."""

    @classmethod
    def of(
        cls, tensors: Mapping[str, Lazy], target: Target, cuts: Cuts, numbered: bool, windows: Sequence[int] = ()
    ) -> "Keys":
        """With `numbered`, the language model's layers get their own keys even if they are all alike."""
        if windows:
            tensors = {name: tensor for name, tensor in tensors.items() if window_stacks.ATTENTION not in name}
        stacked = {stack: len(layers) for stack, layers in _layers(tensors, cuts).items() if _alike(layers)}
        if numbered:
            stacked.pop(names.DECODER, None)
        return cls(target, cuts, stacked, windows)

    def place(self, name: str) -> tuple[str, tuple[int, int] | None]:
        """The key, and where it has a layer axis, the index there and its size."""
        layer = STACK.fullmatch(name)
        position = None
        if layer and layer[1] in self.stacked:
            name, position = layer[1] + layer[3], (int(layer[2]), self.stacked[layer[1]])
        if layer and self.windows and layer[3].startswith(window_stacks.ATTENTION):
            name = window_stacks.keyed(name, self.windows[int(layer[2])])
            alike = window_stacks.layers_under(name, self.windows)
            position = position and (alike.index(int(layer[2])), len(alike))
        if names.is_routed(name):
            name = name.replace(EXPERTS, f"{EXPERTS}experts.")
        return self.target.spelling.prefixed(name), position

    def keyed(self, tensors: Mapping[str, Lazy]) -> dict[str, Keyed]:
        """Tensors with the model's canonical names and shapes, by their keys."""
        result = {}
        stacks: dict[str, dict[int, Keyed]] = {}
        for name, tensor in tensors.items():
            chunks = list(self._chunks(name, tensors))
            for alias in self._aliases(name, tensors):
                key, position = self.place(alias)
                if position is None:
                    result[key] = Keyed(tensor, chunks)
                else:
                    stacks.setdefault(key, {})[position[0]] = Keyed(tensor, chunks)
        return result | {key: _stacked(layers) for key, layers in stacks.items()}

    def _aliases(self, name: str, tensors: Mapping[str, Lazy]) -> list[str]:
        return [name] if self.cuts.is_separate(name) else names.dist_names(name, tensors)

    def _chunks(self, name: str, tensors: Mapping[str, Lazy]) -> Iterator[Chunk]:
        """A loading rank reads whole chunks, so cut at each expert and each rank's rows. Cutting columns would cost us
        a pass over the source for each rank."""
        shape, rows = tensors[name].shape, row_axis(name)
        cut = self.cuts.of(name, tensors, transformer_engine=True) or WHOLE
        pieces: Shape = (1,) * len(shape)
        if names.is_routed(name):
            pieces = replaced(pieces, 0, shape[0])
        if cut.axis == rows:
            pieces = replaced(pieces, rows, len(cut.blocks) * self.target.degrees.of(name))
        size = tuple(length // max(count, 1) for length, count in zip(shape, pieces, strict=True))
        starts = ([index * step for index in range(count)] for step, count in zip(size, pieces, strict=True))
        return ((start, size) for start in product(*starts))

    def extra_states(self, tensors: Mapping[str, Lazy]) -> Iterator[str]:
        """The keys of the objects that Megatron asks for beside the weights, as `NAME._extra_state/shard_0_1`."""
        spelt = {alias: tensor for name, tensor in tensors.items() for alias in self._aliases(name, tensors)}
        own = [name for name in spelt if not self.cuts.in_tower(name)]
        for module in names.stateful_modules(own, transformer_engine=True):
            key, position = self.place(f"{module}.{EXTRA_STATE}")
            axes = [position] if position else []
            if names.is_routed(module):
                experts = spelt[f"{module}.weight"].shape[0]
                yield from (_shard(key, [*axes, (expert, experts)]) for expert in range(experts))
            else:
                yield _shard(key, axes or [(0, 1)])


def _shard(key: str, axes: list[tuple[int, int]]) -> str:
    indices = ".".join(str(index) for index, _ in axes)
    sizes = ".".join(str(size) for _, size in axes)
    return f"{key}/shard_{indices}_{sizes}"


def _stacked(layers: Mapping[int, Keyed]) -> Keyed:
    numbers = sorted(layers)
    chunks = [((number, *start), (1, *size)) for number in numbers for start, size in layers[number].chunks]
    return Keyed(stack([layers[number].tensor for number in numbers]), chunks)


def _layers(tensors: Mapping[str, Lazy], cuts: Cuts) -> dict[str, dict[int, set[object]]]:
    """For each stack and each of its layers, the tensors' names, dtypes and shapes."""
    stacks: dict[str, dict[int, set[object]]] = {}
    for name, tensor in tensors.items():
        layer = STACK.fullmatch(name)
        if layer and not cuts.in_tower(name):
            layers = stacks.setdefault(layer[1], {})
            layers.setdefault(int(layer[2]), set()).add((layer[3], tensor.dtype, tensor.shape))
    return stacks


def _alike(layers: Mapping[int, set[object]]) -> bool:
    return all(layers.get(number) == layers.get(0) for number in range(max(layers) + 1))


def _with_slots(tensors: Mapping[str, Lazy], slots: Mapping[str, Mapping[str, Lazy]], keys: Keys) -> dict[str, Keyed]:
    """Each master follows its weight, which the page cache then still holds when the two are compared."""
    by_kind = {kind: keys.keyed({**tensors, **slot}) for kind, slot in slots.items()}
    trained = {
        keys.place(alias)[0] for slot in slots.values() for name in slot for alias in names.dist_names(name, tensors)
    }
    keyed = {}
    for key, weight in keys.keyed(tensors).items():
        keyed[key] = weight
        if key in trained:
            keyed |= {f"optimizer.state.{kind}.{key}": slot[key] for kind, slot in by_kind.items()}
    return keyed


def files(
    tensors: Mapping[str, Lazy],
    slots: Mapping[str, Mapping[str, Lazy]],
    common: Mapping[str, Any],
    keys: Keys,
    folder: str,
) -> list[File]:
    """`slots` are the optimizer's tensors. Where one has a layer of a stack, it has them all."""
    keyed = _with_slots(tensors, slots, keys)
    whole = {key: entry.tensor for key, entry in keyed.items()}
    objects = dict.fromkeys(keys.extra_states(tensors), _NO_STATE)
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    metadata: dict[str, object] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    if slots:
        metadata["distrib_optim_sharding_type"] = OPTIMIZER_FORM
    return [
        *dcp_writer.files(whole, objects, cut=lambda key, _: keyed[key].chunks, folder=folder),
        torch_file.file(folder + dist.COMMON, {**common, "content_metadata": metadata}),
        json_file(folder + dist.BACKENDS, backends),
    ]
