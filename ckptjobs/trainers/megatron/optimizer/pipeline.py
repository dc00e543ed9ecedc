"""Which layers each pipeline stage held. torch_dist does not say, so it follows from the run's args."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.models.model import MOST_LAYERS
from ckptjobs.models.training.masters import mismatch
from ckptjobs.storage.location import Location
from ckptjobs.trainers.megatron.checkpoint import count_in

_REPEAT = re.compile(r"(?:\(([^()]*)\)|([^()0-9*]))\*([0-9]{1,5})")
_FIRST, _LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_IN_BRIDGE = {_FIRST: "num_layers_in_first_pipeline_stage", _LAST: "num_layers_in_last_pipeline_stage"}


@dataclass(frozen=True)
class Part:
    """What one stage holds of the model in one turn of a virtual pipeline."""

    layers: range
    first: bool
    last: bool
    has_mtp: bool


def parts(args: Mapping[str, Any], layers: int, pp: int, where: Location) -> list[Part]:
    """In the model's order, so stage `s` has every `pp`-th from `s` on."""
    layout = args.get("pipeline_model_parallel_layout")
    if layout:
        letters = _expanded(layout, where).split("|")
        counts = [stage.count("t") for stage in letters]
        with_mtp = next((index for index, stage in enumerate(letters) if "m" in stage), len(letters) - 1)
    else:
        counts = _counts(args, layers, pp, where)
        with_mtp = len(counts) - 1
    if sum(counts) != layers or min(counts) < 0 or len(counts) % pp:
        raise mismatch(where, f"its args do not deal its {layers} layers to {pp} pipeline stages")
    made, start = [], 0
    for index, count in enumerate(counts):
        made.append(Part(range(start, start + count), index == 0, index == len(counts) - 1, index == with_mtp))
        start += count
    return made


def _expanded(layout: object, where: Location) -> str:
    """`Et*2|(tt|)*2mL` is `Ett|tt|tt|mL`."""
    text = layout.replace(",", "").replace(" ", "") if isinstance(layout, str) else "?"
    while repeat := _REPEAT.search(text):
        part, times = repeat[2] or repeat[1], int(repeat[3])
        if len(text) + len(part) * times > 4 * MOST_LAYERS:
            break
        text = text[: repeat.start()] + part * times + text[repeat.end() :]
    if not re.fullmatch(r"[EtmL|]+", text):
        fix = "Save it with --dist-ckpt-optim-fully-reshardable, which needs no layout."
        raise Refusal(where, "we cannot follow its pipeline_model_parallel_layout, which orders its buckets", fix)
    return text


def _counts(args: Mapping[str, Any], layers: int, pp: int, where: Location) -> list[int]:
    turns = min(count_in(args, "virtual_pipeline_model_parallel_size", where) or 1, MOST_LAYERS)
    stated = {}
    for stage, name in ((0, _FIRST), (pp - 1, _LAST)):
        count = args.get(name, args.get(_IN_BRIDGE[name]))
        if type(count) is int:
            stated[stage] = count
    if stated:
        each = (layers - sum(stated.values())) // max(pp - len(stated), 1)
        return [stated.get(stage, each) // turns for stage in range(pp)] * turns
    ends = {0: "account_for_embedding_in_pipeline_split", -1: "account_for_loss_in_pipeline_split"}
    counted_as_layers = [index for index, name in ends.items() if args.get(name)]
    counts = [(layers + len(counted_as_layers)) // (pp * turns)] * (pp * turns)
    for index in counted_as_layers:
        counts[index] -= 1
    return counts
