"""Laying out torch_dist, which Megatron loads at any degrees."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptjobs.core.lazy import Lazy, Shape, join, replaced
from ckptjobs.core.plan import File, json_file
from ckptjobs.formats import dcp_writer, torch_file
from ckptjobs.trainers.megatron import cuts, dist, names
from ckptjobs.trainers.megatron.checkpoint import Target
from ckptjobs.trainers.megatron.names import EXPERTS, EXTRA_STATE, LAYER

_NO_STATE = [None]


def files(
    tensors: Mapping[str, Lazy], common: Mapping[str, Any], target: Target, folder: str, numbered: bool
) -> list[File]:
    """A norm that local layers and Transformer Engine look for under different keys is saved under both."""
    layers = names.layer_count(tensors)
    stacked = not numbered and _layers_are_alike(tensors, layers)

    def place(name: str) -> tuple[str, list[tuple[int, int]]]:
        """The key, and the index and size of the layer axis if it has one."""
        layer = LAYER.fullmatch(name)
        axes = [(int(layer[2]), layers)] if layer and stacked and layer[1] == "decoder" else []
        key = f"decoder.layers.{layer[3]}" if layer and axes else name
        return target.spelling.prefixed(key.replace(EXPERTS, f"{EXPERTS}experts.")), axes

    stacks: dict[str, dict[int, Lazy]] = {}
    boxes: dict[str, list[tuple[Shape, Shape]]] = {}
    spelt: dict[str, Lazy] = {}
    for name, tensor in tensors.items():
        chunks = list(_chunks(name, tensors, target.degrees.of(name)))
        for alias in dict.fromkeys((names.engine_name(name, tensors), names.local_dist_name(name, tensors))):
            spelt[alias] = tensor
            key, axes = place(alias)
            at = tuple(index for index, _ in axes)
            stacks.setdefault(key, {})[sum(at)] = tensor.unsqueeze() if axes else tensor
            boxes.setdefault(key, []).extend(((*at, *start), (*[1] * len(at), *size)) for start, size in chunks)

    objects = {}
    for module in names.stateful_modules(spelt, engine=True):
        key, axes = place(f"{module}.{EXTRA_STATE}")
        experts = spelt[f"{module}.weight"].shape[0] if EXPERTS in module else 0
        for shard in [[*axes, (n, experts)] for n in range(experts)] or [axes or [(0, 1)]]:
            indices, sizes = (".".join(map(str, numbers)) for numbers in zip(*shard, strict=True))
            objects[f"{key}/shard_{indices}_{sizes}"] = _NO_STATE

    whole = {key: join([stack[index] for index in sorted(stack)]) for key, stack in stacks.items()}
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    metadata = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    return [
        *dcp_writer.files(whole, objects, cut=lambda key, _: boxes[key], folder=folder),
        torch_file.file(folder + dist.COMMON, {**common, "content_metadata": metadata}),
        json_file(folder + dist.BACKENDS, backends),
    ]


def _layers_are_alike(tensors: Mapping[str, Lazy], layers: int) -> bool:
    kinds: list[set[object]] = [set() for _ in range(layers)]
    for name, tensor in tensors.items():
        if (layer := LAYER.fullmatch(name)) and layer[1] == "decoder":
            kinds[int(layer[2])].add((layer[3], tensor.dtype, tensor.shape))
    return all(kind == kinds[0] for kind in kinds)


def _chunks(name: str, tensors: Mapping[str, Lazy], tp: int) -> Iterator[tuple[Shape, Shape]]:
    """A loading rank reads whole chunks, so cut at each expert and each rank's rows. Cutting columns would cost us a
    pass over the source for each rank."""
    shape, experts = tensors[name].shape, int(EXPERTS in name)
    cut = cuts.cut_of(name, tensors, engine=True) or cuts.WHOLE
    pieces = cut.halves * tp if cut.axis == experts else 1
    size = replaced(shape, 0, 1) if experts else shape
    size = replaced(size, experts, shape[experts] // pieces) if pieces > 1 else size
    for expert in range(shape[0] if experts else 1):
        for piece in range(pieces):
            start = (*[expert] * experts, piece * size[experts] if piece else 0, *[0] * len(shape))
            yield start[: len(shape)], size
