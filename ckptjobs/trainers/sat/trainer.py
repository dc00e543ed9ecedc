"""A SwissArmyTransformer checkpoint as one model, whatever its degree."""

from dataclasses import replace
from typing import Any

from ckptjobs.core import limits, receipt
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.lazy import Lazy, stack
from ckptjobs.core.sources import RESTORE
from ckptjobs.core.values import same_bits
from ckptjobs.formats import torch_file
from ckptjobs.trainers.agreement import brief
from ckptjobs.trainers.runs import Save
from ckptjobs.trainers.sat import files as sat
from ckptjobs.trainers.sat import layout as layouts
from ckptjobs.trainers.sat.layout import Layout

WHOLE_VOCABULARY = "whole_vocabulary"
"""A receipt's detail, since one rank's shapes cannot show it."""

_SMALL_VOCABULARY = 1000  # SAT 0.4 does not cut a smaller one
_SINCE_0_4 = {"num_multi_query_heads", "is_gated_mlp"}


def stated(saved: sat.Checkpoint, key: str) -> int | None:
    """A count from the config."""
    value = (saved.config or {}).get(key)
    if value is not None and not (type(value) is int and 0 < value <= limits.TENSOR_BYTES):
        cause = f"{key} in its {sat.CONFIG} must be a count, not {brief(value)}"
        raise Refusal(saved.folder, cause, "Mend the config, or move it away.")
    return value


def _require_all_ranks(saved: sat.Checkpoint, layout: Layout) -> None:
    head, heads = stated(saved, "hidden_size_per_attention_head"), stated(saved, "num_attention_heads")
    width = head * heads if head and heads else layout.hidden
    if layout.attention * layout.tp == width:
        return
    cause = f"its {layout.tp} ranks hold {layout.attention * layout.tp} query rows, and the model has {width}"
    tp, rest = divmod(width, layout.attention)
    if rest or tp > limits.RANKS:
        fix = f"If heads are not hidden_size / num_attention_heads wide, {sat.CONFIG} must say so."
        raise Refusal(saved.folder, cause, f"{fix} Its key is hidden_size_per_attention_head.")
    files = some(map(sat.rank_file, range(min(tp, layout.tp), max(tp, layout.tp))))
    if tp > layout.tp:
        raise Refusal(saved.folder, f"{cause}, so the last ranks are missing: {files}", RESTORE)
    raise Refusal(saved.folder, f"{cause}, so these files are too many: {files}", "Remove the stale files.")


def _has_whole_vocabulary(save: Save, saved: sat.Checkpoint, layout: Layout) -> bool:
    first, *others = layout.copies(layouts.EMBEDDING)
    if first.shape[0] >= _SMALL_VOCABULARY:
        return False
    if others:
        size = stated(saved, "vocab_size")
        return size == first.shape[0] if size else layout.family == layouts.DEFAULT and same_bits(first, others[0])
    if (made := receipt.read(save.root or save.folder)) and WHOLE_VOCABULARY in made.details:
        return bool(made.details[WHOLE_VOCABULARY])
    gated = layouts.GATE in map(layouts.in_layer, layout.names)
    return gated or layout.keys != layout.attention or not _SINCE_0_4.isdisjoint(saved.config or ())


def read(save: Save) -> tuple[sat.Checkpoint, Layout]:
    """The checkpoint, refused unless its ranks make up a whole model of a known layout."""
    saved = sat.read(save)
    layout = layouts.recognise(saved.ranks, saved.config or {}, saved.folder)
    _require_all_ranks(saved, layout)
    return saved, replace(layout, whole_vocabulary=_has_whole_vocabulary(save, saved, layout))


def recognises(save: Save) -> bool:
    return any(map(sat.RANK_FILE.fullmatch, save.names))


def describe(save: Save) -> dict[str, Any]:
    saved, layout = read(save)
    inside = torch_file.leaves([tree.get("optimizer") for tree in saved.trees], saved.folder)
    beside = (save.folder / name for name in save.names if name.endswith("_optim_states.pt"))
    optimizer = sum(leaf.nbytes for _, leaf in inside if isinstance(leaf, Lazy)) + sum(p.stat().st_size for p in beside)
    return {"tp": layout.tp, "pp": 1, "family": layout.family, "optimizer_bytes": optimizer}


def _distinct(scales: list[Lazy]) -> Lazy:
    """One row for each rank that was quantised on its own. Splitting ranks later only repeats their scales."""
    for run in range(len(scales), 0, -1):
        if not len(scales) % run and all(same_bits(own, scales[at - at % run]) for at, own in enumerate(scales)):
            break
    return scales[0] if run == len(scales) else stack(scales[::run])


def tensors(save: Save) -> dict[str, Lazy]:
    """What one rank would hold."""
    _, layout = read(save)
    return {
        name: _distinct(layout.copies(name)) if layouts.has_own_scales(name) else layout.shards(name, 1)[0]
        for name in layout.names
    }


def replicated(layout: Layout) -> list[str]:
    return [name for name in layout.names if not layout.cut(name) and not layouts.has_own_scales(name)]


def copies(save: Save) -> dict[str, list[Lazy]]:
    """The other ranks' copies of the tensors that `tensors` takes from rank 0."""
    _, layout = read(save)
    return {name: layout.copies(name)[1:] for name in replicated(layout) if layout.tp > 1}
