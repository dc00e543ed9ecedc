"""Rewrite a SwissArmyTransformer checkpoint at another tensor-parallel degree, and quantise it if asked."""

from math import gcd
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from ckptjobs.core import limits
from ckptjobs.core.dtypes import FLOAT16
from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.options import Folder, Force, IterationOption, JobOptions
from ckptjobs.core.plan import Plan, alone, together
from ckptjobs.core.reader import Reader
from ckptjobs.core.values import gap, same_bits
from ckptjobs.models.quantize import quantized
from ckptjobs.trainers import runs
from ckptjobs.trainers.sat import degrees as sat_degrees
from ckptjobs.trainers.sat import files as sat
from ckptjobs.trainers.sat import trainer as sat_model
from ckptjobs.trainers.sat.layout import LINEAR, SCALE, Layout, has_own_scales, in_layer

_FROM_FP16 = "Start from the fp16 checkpoint, and pass --quantization-bit-width."


def _bit_width(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError("the width is 4 or 8")
    return bits


class Options(JobOptions):
    input_field = "input_folder"
    output_field = "output_folder"

    input_folder: Folder
    """The checkpoint: the folder that holds `latest`, or one iteration's folder."""
    output_folder: Folder
    """Where the new checkpoint goes."""
    target_tp: Annotated[int, Field(ge=1, le=limits.RANKS)] = 4
    """How many tensor-parallel ranks to write."""
    iteration: IterationOption | None = None
    """The iteration to convert. The default is the one that `latest` names."""
    num_heads: Annotated[int, Field(ge=1)] | None = None
    """The model's attention heads. Needed only to cut ranks where neither a config nor `inv_freq` gives the count."""
    quantization_bit_width: Annotated[int, AfterValidator(_bit_width)] | None = None
    """Quantise each layer's four linear weights from fp16 to 8 or 4 bits, as GLM-130B's kernels read them."""
    force: Force = False
    """Replace the output, once the new one is whole."""


def _require_quantizable(layout: Layout, where: Path) -> None:
    if layout.bits:
        raise Refusal(where, f"it is quantised to {layout.bits} bits already, and a second pass adds error", _FROM_FP16)
    weights = ((name, tensor) for name, tensor in layout.ranks[0].items() if in_layer(name) in LINEAR)
    if others := [f"{name} is {tensor.dtype}" for name, tensor in weights if tensor.dtype is not FLOAT16]:
        raise Refusal(where, f"quantisation is defined for float16 weights, but {some(others, 2)}", _FROM_FP16)


def _require_joinable_scales(layout: Layout, tp: int, where: Path) -> None:
    neighbours = [(rank, rank + 1) for target in range(tp) for rank in layout.feeders(target, tp)[:-1]]
    if unlike := [
        name
        for name in filter(has_own_scales, layout.names)
        if not all(same_bits(layout.ranks[one][name], layout.ranks[other][name]) for one, other in neighbours)
    ]:
        cause = f"going from {layout.tp} ranks to {tp} joins quantised columns whose scales differ: {some(unlike, 2)}"
        raise Refusal(where, cause, f"{_FROM_FP16} Or choose a multiple of {layout.tp} as the degree.")


def _warn_of_drift(layout: Layout, where: Path) -> None:
    drifts = {}
    with Reader() as reader:
        for name in sat_model.replicated(layout):
            first, *others = layout.copies(name)
            if gaps := [found.largest for other in others if (found := gap(first, other, reader)).count]:
                drifts[name] = max(gaps)
    if drifts:
        worst = some(f"{name} (by {drifts[name]:.6g})" for name in sorted(drifts, key=lambda name: -drifts[name]))
        taken = "Each new rank takes the copy of the first rank that feeds it."
        log.warning("%s: ranks' copies of these tensors differ from rank 0's: %s. %s", where, worst, taken)


def _ranks(layout: Layout, tp: int, bits: int | None, where: Path) -> list[dict[str, Lazy]]:
    ranks: list[dict[str, Lazy]] = [{} for _ in range(tp)]
    for name in layout.names:
        for rank, shard in zip(ranks, layout.shards(name, tp), strict=True):
            rank[name] = shard
            if bits and in_layer(name) in LINEAR:
                rank[name], rank[name + SCALE] = quantized(shard, bits, f"{where}: {name}")
    return ranks


def plan(options: Options) -> Plan:
    save = runs.choose(options.input_folder, options.iteration, tracker=runs.SAT_TRACKER)
    source, where = save.source(), save.folder
    saved, layout = sat_model.read(save)
    tp, bits = options.target_tp, options.quantization_bit_width

    if bits:
        _require_quantizable(layout, where)
    stated = options.num_heads or sat_model.stated(saved, "num_attention_heads")
    heads = sat_degrees.head_count(layout, stated, "--num-heads" if options.num_heads else sat.CONFIG, where)
    sat_degrees.require_degree(layout, tp, heads, bits or layout.bits, where)
    _require_joinable_scales(layout, tp, where)
    _warn_of_drift(layout, where)
    if left_out := [*saved.training_keys, *(name for name in save.names if not sat.RANK_FILE.fullmatch(name))]:
        log.info("%s: only the model and its iteration are kept. Left out: %s", where, some(left_out, 30))

    files = saved.rank_files(_ranks(layout, tp, bits, where))
    sharing = tp // gcd(tp, layout.tp)  # so many neighbours are cut from the same saved ranks
    units = [unit for first in range(0, tp, sharing) for unit in together(files[first : first + sharing])]
    details = {"family": layout.family, "saved_tp": layout.tp, sat_model.WHOLE_VOCABULARY: layout.whole_vocabulary}
    return Plan(source, units + alone(saved.side_files(tp)), replaces=sat.FILES, details=details)
