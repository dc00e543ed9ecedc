"""A Megatron-LLM checkpoint as one model, whatever its degrees and whichever spelling its names have."""

import re
from collections.abc import Iterator
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Lazy, join
from ckptjobs.trainers.agreement import require_agreement
from ckptjobs.trainers.megatron_llm import files as megatron_llm
from ckptjobs.trainers.megatron_llm.optimizer import Keys, dotted
from ckptjobs.trainers.runs import Save

_EMBEDDING, _TIED_HEAD = "embedding.word_embeddings.weight", "word_embeddings_for_head.weight"
_LAYER = re.compile(r"(encoder\.layers\.)([0-9]{1,9})(\..*)")
_UP = re.compile(r"(.*\.)dense_h_to_4h\.(weight|bias)")
_ROWS = re.compile(r".*word_embeddings\.weight|lm_head|.*\.(query_key_value|dense_h_to_4h)\.(weight|bias)")
_COLUMNS = re.compile(r".*\.(self_attention\.dense|dense_4h_to_h)\.weight")
_OWN_ARGS = {"num_attention_heads_kv", "parallel_attn", "glu_activation", "tie_embed_logits"}


def recognises(save: Save) -> bool:
    """NVIDIA's Megatron has the same file names, but other `args`."""
    try:
        rank = megatron_llm.first_rank(save)
        return rank is not None and not _OWN_ARGS.isdisjoint(rank.args) and bool(rank.models)
    except Refusal:
        return False


def describe(save: Save) -> dict[str, Any]:
    saved = megatron_llm.read(save)
    inside = sum(t.nbytes for rank in saved.ranks for t in rank.tensors(rank.tree.get("optimizer")).values())
    optimizer = inside + sum(path.stat().st_size for path in saved.optimizer_shards)
    family = saved.ranks[0].args.get("model_name")
    family = family if isinstance(family, str) else None
    return {"tp": len(saved.stages[0]), "pp": len(saved.stages), "family": family, "optimizer_bytes": optimizer}


def _name(keys: Keys, first_layer: int) -> str:
    """The trainer's spelling, with layers counted through all stages."""
    name = re.sub(r"^transformer\.", "encoder.", dotted(keys).removeprefix("language_model."))
    name = name.replace(".attention.", ".self_attention.")
    return _LAYER.sub(lambda match: f"{match[1]}{first_layer + int(match[2])}{match[3]}", name)


def _stages(save: Save) -> Iterator[dict[str, list[Lazy]]]:
    """Each virtual stage in the model's order: name -> what each tensor-parallel rank holds."""
    saved, first_layer = megatron_llm.read(save), 0
    for virtual in range(len(saved.ranks[0].models)):
        for stage in saved.stages:
            held = {
                rank.path.parent.name: {_name(k, first_layer): t for k, t in rank.tensors(rank.models[virtual]).items()}
                for rank in stage
            }
            names = dict.fromkeys(name for rank in held.values() for name in rank)
            facts = {name: {at: str(rank.get(name, "absent")) for at, rank in held.items()} for name in names}
            require_agreement(save.folder, facts)
            yield {name: [rank[name] for rank in held.values()] for name in names}
            first_layer += len({match[2] for match in map(_LAYER.fullmatch, names) if match})


def _versions(save: Save) -> dict[str, list[Lazy]]:
    """Each whole tensor, and then its copies."""
    found: dict[str, list[Lazy]] = {}
    for stage in _stages(save):
        for saved_name, parts in stage.items():
            name, shape = _EMBEDDING if saved_name == _TIED_HEAD else saved_name, parts[0].shape
            down = stage.get(f"{up[1]}dense_4h_to_h.weight") if (up := _UP.fullmatch(name)) else None
            if down and down[0].ndim == 2 and shape[:1] == (2 * down[0].shape[1],):  # a part of each GLU half
                parts = [part.chunk(2)[half] for half in (0, 1) for part in parts]
            axis = 0 if _ROWS.fullmatch(name) else 1 if _COLUMNS.fullmatch(name) else len(shape)
            found.setdefault(name, []).extend([join(parts, axis)] if axis < len(shape) else parts)
    return found


def tensors(save: Save) -> dict[str, Lazy]:
    """What one rank would hold."""
    return {name: versions[0] for name, versions in _versions(save).items()}


def copies(save: Save) -> dict[str, list[Lazy]]:
    """The other ranks' copies of replicated tensors, and the last stage's copy of a tied embedding."""
    return {name: versions[1:] for name, versions in _versions(save).items() if versions[1:]}
