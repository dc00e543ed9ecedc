"""A SwissArmyTransformer checkpoint as one model, whatever its degree."""

from dataclasses import replace

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.engine import receipt
from ckptjobs.models.training.state import State
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.tensors.lazy import Lazy, stack
from ckptjobs.tensors.values import same_bits
from ckptjobs.trainers import tensor_parallel
from ckptjobs.trainers.agreement import brief
from ckptjobs.trainers.sat import files as sat
from ckptjobs.trainers.sat import layout as layouts
from ckptjobs.trainers.sat.layout import Layout
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.tensor_parallel import WHOLE

WHOLE_VOCABULARY = "whole_vocabulary"
"""A receipt's detail, since one rank's shapes cannot show it."""

_SMALL_VOCABULARY = 1000  # SAT 0.4 does not cut a smaller one
_SINCE_0_4 = {"num_multi_query_heads", "is_gated_mlp"}


def stated(saved: sat.RankFiles, key: str) -> int | None:
    """A count from the config."""
    value = (saved.config or {}).get(key)
    if value is not None and not (type(value) is int and 0 < value <= limits.TENSOR_BYTES):
        cause = f"{key} in its {sat.CONFIG} must be a count, not {brief(value)}"
        raise Refusal(saved.folder, cause, "Fix the config, or move it away.")
    return value


def _require_all_ranks(saved: sat.RankFiles, layout: Layout) -> None:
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


def _has_whole_vocabulary(save: Save, saved: sat.RankFiles, layout: Layout) -> bool:
    first, *others = layout.copies(layouts.EMBEDDING)
    if first.shape[0] >= _SMALL_VOCABULARY:
        return False
    if others:
        size = stated(saved, "vocab_size")
        return size == first.shape[0] if size else layout.family == layouts.DEFAULT and same_bits(first, others[0])
    made = receipt.read(save.root or save.folder)
    if made and WHOLE_VOCABULARY in made.details:
        return bool(made.details[WHOLE_VOCABULARY])
    gated = layouts.GATE in map(layouts.in_layer, layout.names)
    return gated or layout.keys != layout.attention or not _SINCE_0_4.isdisjoint(saved.config or ())


def read(save: Save) -> tuple[sat.RankFiles, Layout]:
    """The checkpoint, refused unless its ranks make up a whole model of a known layout."""
    saved = sat.read(save)
    layout = layouts.recognise(saved.ranks, saved.config or {}, saved.folder)
    _require_all_ranks(saved, layout)
    return saved, replace(layout, whole_vocabulary=_has_whole_vocabulary(save, saved, layout))


def _distinct(scales: list[Lazy]) -> Lazy:
    """One row for each rank that was quantised on its own. Splitting ranks later only repeats their scales."""
    for run in range(len(scales), 0, -1):
        if not len(scales) % run and all(same_bits(own, scales[at - at % run]) for at, own in enumerate(scales)):
            break
    return scales[0] if run == len(scales) else stack(scales[::run])


def replicated(layout: Layout) -> list[str]:
    return [name for name in layout.names if layout.cut(name) is WHOLE and not layouts.has_own_scales(name)]


def state(layout: Layout, where: Location) -> State:
    """What one rank would hold."""
    cuts = {name: layout.cut(name) for name in layout.names if not layouts.has_own_scales(name)}
    whole = tensor_parallel.joined(layout.ranks, cuts, where)
    weights = {name: whole.weights[name] if name in cuts else _distinct(layout.copies(name)) for name in layout.names}
    return State(weights, whole.replicas)
