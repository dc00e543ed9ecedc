"""A Megatron-LLM checkpoint as one model, whatever its degrees and whichever spelling its names have."""

import re
from collections.abc import Iterator

from ckptjobs.models.training.state import Replica, State, Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers import tensor_parallel
from ckptjobs.trainers.agreement import dotted, require_agreement
from ckptjobs.trainers.megatron_llm import files as megatron_llm
from ckptjobs.trainers.megatron_llm.optimizer import Keys
from ckptjobs.trainers.tensor_parallel import COLUMNS, HALVES, ROWS, WHOLE, Cut

_EMBEDDING, _TIED_HEAD = "embedding.word_embeddings.weight", "word_embeddings_for_head.weight"
_LAYER = re.compile(r"(encoder\.layers\.)([0-9]{1,9})(\..*)")
_UP = re.compile(r"(.*\.)dense_h_to_4h\.(weight|bias)")
_CUTS = {
    re.compile(r".*word_embeddings(_for_head)?\.weight|lm_head"): ROWS,
    re.compile(r".*\.(query_key_value|dense_h_to_4h)\.(weight|bias)"): ROWS,
    re.compile(r".*\.(self_attention\.dense|dense_4h_to_h)\.weight"): COLUMNS,
}
"""All others are whole on each rank."""


def _name(keys: Keys, first_layer: int) -> str:
    """The trainer's spelling, with layers counted through all stages."""
    name = re.sub(r"^transformer\.", "encoder.", dotted(keys).removeprefix("language_model."))
    name = name.replace(".attention.", ".self_attention.")
    return _LAYER.sub(lambda match: f"{match[1]}{first_layer + int(match[2])}{match[3]}", name)


def _stages(saved: megatron_llm.RankFiles, folder: Location) -> Iterator[list[Tensors]]:
    """Each virtual stage in the model's order: what each tensor-parallel rank holds."""
    first_layer = 0
    for virtual in range(len(saved.ranks[0].models)):
        for stage in saved.stages:
            held = {
                rank.path.parent.name: {_name(k, first_layer): t for k, t in rank.tensors(rank.models[virtual]).items()}
                for rank in stage
            }
            names = dict.fromkeys(name for rank in held.values() for name in rank)
            facts = {name: {at: str(rank.get(name, "absent")) for at, rank in held.items()} for name in names}
            require_agreement(folder, facts)
            yield list(held.values())
            first_layer += len({match[2] for match in map(_LAYER.fullmatch, names) if match})


def _cut(name: str, rank: Tensors) -> Cut:
    """With a gate, the MLP's first layer has twice as many rows as the second has columns."""
    up = _UP.fullmatch(name)
    down = rank.get(f"{up[1]}dense_4h_to_h.weight") if up else None
    if down and down.ndim == 2 and rank[name].shape[:1] == (2 * down.shape[1],):
        return Cut(0, HALVES)
    return next((cut for pattern, cut in _CUTS.items() if pattern.fullmatch(name)), WHOLE)


def state(saved: megatron_llm.RankFiles, folder: Location) -> State:
    """What one rank would hold. The last stage's copy of a tied embedding is a replica too."""
    weights: dict[str, Lazy] = {}
    replicas: list[Replica] = []
    for ranks in _stages(saved, folder):
        stage = tensor_parallel.joined(ranks, {name: _cut(name, ranks[0]) for name in ranks[0]}, folder)
        replicas += stage.replicas
        for saved_name, tensor in stage.weights.items():
            name = _EMBEDDING if saved_name == _TIED_HEAD else saved_name
            if weights.setdefault(name, tensor) is not tensor:
                replicas.append(Replica(name, weights[name], tensor))
    return State(weights, replicas)
