"""A Megatron-LLM checkpoint as one model, whatever its degrees and whichever spelling its names have."""

import re
from collections.abc import Iterator

from ckptjobs.models.training.state import Replica, State
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy, join
from ckptjobs.trainers.agreement import dotted, require_agreement
from ckptjobs.trainers.megatron_llm import files as megatron_llm
from ckptjobs.trainers.megatron_llm.optimizer import Keys

_EMBEDDING, _TIED_HEAD = "embedding.word_embeddings.weight", "word_embeddings_for_head.weight"
_LAYER = re.compile(r"(encoder\.layers\.)([0-9]{1,9})(\..*)")
_UP = re.compile(r"(.*\.)dense_h_to_4h\.(weight|bias)")
_ROWS = re.compile(r".*word_embeddings\.weight|lm_head|.*\.(query_key_value|dense_h_to_4h)\.(weight|bias)")
_COLUMNS = re.compile(r".*\.(self_attention\.dense|dense_4h_to_h)\.weight")


def _name(keys: Keys, first_layer: int) -> str:
    """The trainer's spelling, with layers counted through all stages."""
    name = re.sub(r"^transformer\.", "encoder.", dotted(keys).removeprefix("language_model."))
    name = name.replace(".attention.", ".self_attention.")
    return _LAYER.sub(lambda match: f"{match[1]}{first_layer + int(match[2])}{match[3]}", name)


def _stages(saved: megatron_llm.RankFiles, folder: Location) -> Iterator[dict[str, list[Lazy]]]:
    """Each virtual stage in the model's order: name -> what each tensor-parallel rank holds."""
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
            yield {name: [rank[name] for rank in held.values()] for name in names}
            first_layer += len({match[2] for match in map(_LAYER.fullmatch, names) if match})


def _versions(name: str, stage: dict[str, list[Lazy]]) -> list[Lazy]:
    """The whole tensor, or each rank's copy of a replicated one."""
    parts, shape = stage[name], stage[name][0].shape
    up = _UP.fullmatch(name)
    down = stage.get(f"{up[1]}dense_4h_to_h.weight") if up else None
    if down and down[0].ndim == 2 and shape[:1] == (2 * down[0].shape[1],):  # a part of each GLU half
        parts = [part.chunk(2)[half] for half in (0, 1) for part in parts]
    if shape and (name == _TIED_HEAD or _ROWS.fullmatch(name)):
        return [join(parts, 0)]
    if len(shape) > 1 and _COLUMNS.fullmatch(name):
        return [join(parts, 1)]
    return parts


def state(saved: megatron_llm.RankFiles, folder: Location) -> State:
    """What one rank would hold. The last stage's copy of a tied embedding is a replica too."""
    found: dict[str, list[Lazy]] = {}
    for stage in _stages(saved, folder):
        for name in stage:
            found.setdefault(_EMBEDDING if name == _TIED_HEAD else name, []).extend(_versions(name, stage))
    replicas = [Replica(name, first, other) for name, (first, *others) in found.items() for other in others]
    return State({name: versions[0] for name, versions in found.items()}, replicas)
