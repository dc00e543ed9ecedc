"""A SAT checkpoint at another tensor-parallel degree, quantised if asked."""

from math import gcd

from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.engine.plan import Plan, alone, together
from ckptjobs.models.quantization.glm import quantized
from ckptjobs.storage.location import Location
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.dtypes import FLOAT16
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import gap, same_bits
from ckptjobs.trainers.sat import degrees, files, model
from ckptjobs.trainers.sat.layout import LINEAR, SCALE, Layout, has_own_scales, in_layer
from ckptjobs.trainers.sat.trainer import SatCheckpoint

_FROM_FP16 = "Start from the fp16 checkpoint, and pass --quantization-bit-width."


def _require_quantizable(layout: Layout, where: Location) -> None:
    if layout.bits:
        raise Refusal(where, f"it is quantised to {layout.bits} bits already, and a second pass adds error", _FROM_FP16)
    weights = ((name, tensor) for name, tensor in layout.ranks[0].items() if in_layer(name) in LINEAR)
    if others := [f"{name} is {tensor.dtype}" for name, tensor in weights if tensor.dtype is not FLOAT16]:
        raise Refusal(where, f"quantisation is defined for float16 weights, but {some(others, 2)}", _FROM_FP16)


def _require_joinable_scales(layout: Layout, tp: int, where: Location) -> None:
    neighbours = [(rank, rank + 1) for target in range(tp) for rank in layout.feeders(target, tp)[:-1]]

    def joins(name: str) -> bool:
        return all(same_bits(layout.ranks[one][name], layout.ranks[other][name]) for one, other in neighbours)

    if unlike := [name for name in filter(has_own_scales, layout.names) if not joins(name)]:
        cause = f"going from {layout.tp} ranks to {tp} joins quantised columns whose scales differ: {some(unlike, 2)}"
        raise Refusal(where, cause, f"{_FROM_FP16} Or choose a multiple of {layout.tp} as the degree.")


def _drifted(layout: Layout, where: Location, allowed: bool) -> list[str]:
    """The tensors whose copies differ from rank 0's, each with the largest difference."""
    names = model.replicated(layout)
    pairs = [(name, first, other) for name in names for first, *others in [layout.copies(name)] for other in others]
    with Reader() as reader:
        gaps = overlapped(lambda pair: gap(pair[1], pair[2], reader), pairs)
    drifts: dict[str, float] = {}
    for (name, _, _), difference in zip(pairs, gaps, strict=True):
        if difference.count:
            drifts[name] = max(drifts.get(name, 0), difference.largest)
    found = [f"{name} (by {drifts[name]:.6g})" for name in sorted(drifts, key=lambda name: -drifts[name])]
    if found and not allowed:
        fix = (
            "Choose another iteration. Or pass --allow-rank-drift: each new rank then takes the copy of the first rank "
            "that feeds it, and the others are lost."
        )
        raise Refusal(where, f"ranks' copies of these tensors differ from rank 0's: {some(found)}", fix)
    if found:
        log.warning("%s: each new rank takes its first feeder's copy of %s", where, some(found))
    return found


def _ranks(layout: Layout, tp: int, bits: int | None, where: Location) -> list[dict[str, Lazy]]:
    """New scales come last in a file, by when they are known."""
    ranks: list[dict[str, Lazy]] = [{} for _ in range(tp)]
    for name in layout.names:
        for rank, shard in zip(ranks, layout.shards(name, tp), strict=True):
            rank[name] = shard
            if bits and in_layer(name) in LINEAR:
                rank[name], rank[name + SCALE] = quantized(shard, bits, f"{where}: {name}")
    return [dict(sorted(rank.items(), key=lambda item: item[0].endswith(SCALE))) for rank in ranks] if bits else ranks


def plan(checkpoint: SatCheckpoint, tp: int, bits: int | None, given_heads: int | None, allow_drift: bool) -> Plan:
    save, saved, layout = checkpoint.save, checkpoint.files, checkpoint.layout
    where = save.folder
    if bits:
        _require_quantizable(layout, where)
    stated = given_heads or model.stated(saved, "num_attention_heads")
    heads = degrees.head_count(layout, stated, "--num-heads" if given_heads else files.CONFIG, where)
    degrees.require_degree(layout, tp, heads, bits or layout.bits, where)
    _require_joinable_scales(layout, tp, where)
    drifted = _drifted(layout, where, allow_drift)
    if left_out := [*saved.training_keys, *(name for name in save.names if not files.RANK_FILE.fullmatch(name))]:
        log.info("%s: only the model and its iteration are kept. Left out: %s", where, some(left_out, 30))

    ranks = saved.rank_files(_ranks(layout, tp, bits, where))
    sharing = tp // gcd(tp, layout.tp)  # so many neighbours are cut from the same saved ranks
    units = [unit for first in range(0, tp, sharing) for unit in together(ranks[first : first + sharing])]
    details = {"family": layout.family, "saved_tp": layout.tp, model.WHOLE_VOCABULARY: layout.whole_vocabulary}
    if drifted:
        details["drifted_copies"] = drifted
    return Plan(save.source, units + alone(saved.side_files(tp)), replaces=files.FILES, details=details)
