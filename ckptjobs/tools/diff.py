"""Compare two checkpoints tensor by tensor, across formats and parallel degrees. Exit status 1 if they differ."""

import json
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from ckptjobs import storage
from ckptjobs.core import exits, options
from ckptjobs.core.errors import Corrupt, Refusal, natural, some
from ckptjobs.engine import copier, receipt
from ckptjobs.engine.progress import progress
from ckptjobs.hf import file_names
from ckptjobs.hf import folder as hf
from ckptjobs.hf.origin import Origin, is_derived
from ckptjobs.hf.weights import prefixes
from ckptjobs.models.training.adam import SLOTS, Optimizer
from ckptjobs.pipeline.sources import as_found, named_origin, open_any
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import cast, gap
from ckptjobs.tools import diff_quantized, heat_map, summary
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.trainer import Checkpoint, Selection, Trainer


class Options(options.Options):
    example = "runs/dense/iter_0002000 hf/dense"

    a: Annotated[options.Folder, options.Positional]
    """A checkpoint in any format, or a Hub id. Name an iteration's folder for another than the tracker's."""
    b: Annotated[options.Folder, options.Positional]
    """The checkpoint to compare it with."""
    origin_hf_dir: options.ModelName | None = None
    """The model whose names both are compared under. Needed where their formats differ and neither has a config."""
    prefix: str | None = None
    """What the model's names begin with in an FSDP checkpoint that holds several models."""
    cast: bool = False
    """First cast A's floating-point tensors to B's dtypes, as a conversion would. If only A has a receipt, it is the
    output, and B is cast."""
    optimizer: bool = False
    """Compare Adam's masters, moments, step and hyperparameters, in place of the weights that were trained."""
    summary: bool = False
    """Give the relative change by layer and by kind of module, and name what did not move."""
    plot: options.LocalPath | None = None
    """Draw the summary into this file as a heat map, such as change.png. It needs the extra `ckptjobs[plot]`."""
    trust_remote_code: bool = False
    """Let the origin's own Python code run, where only that can say which tensors the model has."""
    json_: bool = False
    """Print JSON."""


@dataclass(frozen=True)
class Finding:
    name: str
    kind: str
    """`corrupt`, `only_in_a`, `only_in_b`, `shape`, `values`, `dtype`, `copies` or `settings`."""
    detail: str
    largest: float | None = None

    def badness(self) -> tuple[float, object]:
        return -(math.inf if self.largest is None else self.largest), natural(self.name)


def _own_model(checkpoint: Checkpoint) -> hf.ModelFolder | None:
    return hf.ModelFolder(checkpoint.save.folder) if file_names.CONFIG in checkpoint.save.names else None


def _even_out(tensors: dict[str, Lazy], uneven: set[str], tied: Mapping[str, str]) -> None:
    """Of the names that one side lacks, supply the tied ones and forget the tables that a model computes."""
    for copy, kept in tied.items():
        for name, other in ((copy, kept), (kept, copy)):
            if name in uneven and other in tensors:
                tensors.setdefault(name, tensors[other])
    for name in uneven & tensors.keys():
        if is_derived(name, tensors[name]):
            del tensors[name]


def _origin(chosen: Options, sides: Sequence[Checkpoint], trainers: Sequence[Trainer]) -> Origin | None:
    """None where the two are compared under their own names."""
    one, other = sides
    if chosen.origin_hf_dir:
        return named_origin(one, chosen.origin_hf_dir, chosen.trust_remote_code)
    has_own_names = trainers[0] is trainers[1] and trainers[0] is not HUGGING_FACE
    model = None if has_own_names else _own_model(one) or _own_model(other)
    if model is None and one.state.weights.keys().isdisjoint(other.state.weights):
        cause = f"its tensors ({one.format}) are named otherwise than those of {chosen.b} ({other.format})"
        raise Refusal(chosen.a, cause, "Pass --origin-hf-dir, to compare both under Hugging Face's names.")
    return Origin(model, chosen.trust_remote_code) if model else None


def _ties(origin: Origin, uneven: set[str], alike: bool) -> Mapping[str, str]:
    tied = origin.by_headers(with_packed=True).tied
    return tied if alike or uneven <= tied.keys() else origin.by_transformers().tied


def _weights(sides: Sequence[Checkpoint], origin: Origin | None, chosen: Options, alike: bool) -> list[dict[str, Lazy]]:
    if origin is None:
        return [dict(side.state.weights) for side in sides]
    named = [dict(as_found(side, origin, chosen.prefix)) for side in sides]
    models = [_own_model(side) for side in sides]
    if chosen.summary or chosen.plot:
        named = diff_quantized.by_values(named, models)
    else:
        named = diff_quantized.by_bits(named, models, chosen.cast)
    uneven = named[0].keys() ^ named[1].keys()
    tied = _ties(origin, uneven, alike)
    for tensors in named:
        _even_out(tensors, uneven, tied)
    return named


def _optimizer(side: Checkpoint, origin: Origin | None, prefix: str | None) -> Optimizer:
    if origin is None:
        return side.read_optimizer()
    found = side.find_model(origin, Selection(prefix, optimizer=True))
    optimizer = found.to_disk(found.state, origin).optimizer
    return optimizer or side.read_optimizer()  # which refuses


def _slots(optimizer: Optimizer, copies: Container[str]) -> dict[str, Lazy]:
    """As `NAME:exp_avg`. What is not trained has its own name, and is in float32."""
    tensors: dict[str, Lazy] = {}
    for name, master in optimizer.slots["master"].items():
        if name in copies or is_derived(name, master):
            continue
        if any(optimizer.groups_of(name)):
            tensors |= {f"{name}:{slot}": optimizer.slots[slot][name] for slot in SLOTS}
        else:
            tensors[name] = master
    return tensors


def _settings(one: Optimizer, other: Optimizer, copies: Container[str]) -> Iterator[Finding]:
    if one.step != other.step:
        yield Finding("step", "settings", f"{one.step} against {other.step}")
    for name in one.membership.keys() & other.membership.keys():
        if name in copies:
            continue
        ours, theirs = ([group.settings for group in side.groups_of(name) if group] for side in (one, other))
        for key in ours[0] if ours and theirs else ():
            a, b = (some(dict.fromkeys(settings[key] for settings in side)) for side in (ours, theirs))
            if a != b:
                yield Finding(f"{name}:{key}", "settings", f"{a} against {b}")


def _under_one_naming(chosen: Options) -> tuple[list[Checkpoint], list[dict[str, Lazy]], list[Finding]]:
    """The two checkpoints, their tensors, and what differs besides tensors."""
    (trainer, one), (other_trainer, other) = open_any(chosen.a), open_any(chosen.b)
    sides, alike = [one, other], trainer is other_trainer
    origin = _origin(chosen, sides, [trainer, other_trainer])
    if not chosen.optimizer:
        return sides, _weights(sides, origin, chosen, alike), []
    ours, theirs = (_optimizer(side, origin, chosen.prefix) for side in sides)
    copies = _ties(origin, ours.membership.keys() ^ theirs.membership.keys(), alike) if origin else {}
    return sides, [_slots(ours, copies), _slots(theirs, copies)], list(_settings(ours, theirs, copies))


def _compare(name: str, one: Lazy | None, other: Lazy | None, reader: Reader, kind: str = "values") -> Finding | None:
    if one is None or other is None:
        return Finding(name, "only_in_a" if one else "only_in_b", f"{one or other} only in {'A' if one else 'B'}")
    if one.shape != other.shape:
        return Finding(name, "shape", f"{one} against {other}")
    try:
        found = gap(one, other, reader)
    except Corrupt as error:
        return Finding(name, "corrupt", f"{error.where}: {error.cause}")
    types = "" if one.dtype is other.dtype else f" ({one.dtype} against {other.dtype})"
    if found.count:
        detail = f"{found.count:,} of {math.prod(one.shape):,} values differ, by up to {found.largest:.3g}{types}"
        return Finding(name, kind, detail, found.largest)
    return Finding(name, "dtype", f"the values are equal{types}", 0.0) if types else None


def _unfinished_checks(reader: Reader) -> Iterator[Finding]:
    """Records that were read in part, such as a padded vocabulary."""
    while True:
        try:
            return reader.settle()
        except Corrupt as error:
            yield Finding(error.where, "corrupt", error.cause)


def _cast_like(source: dict[str, Lazy], output: Mapping[str, Lazy]) -> None:
    for name in source.keys() & output.keys():
        if source[name].dtype.floating and output[name].dtype.floating:
            source[name] = cast(source[name], output[name].dtype, name, check=False)


def _comparable(chosen: Options) -> tuple[list[Checkpoint], list[dict[str, Lazy]], list[Finding]]:
    sides, (ours, theirs), besides = _under_one_naming(chosen)
    if chosen.cast:
        a_is_ours, b_is_ours = (storage.is_file(path / receipt.NAME) for path in (chosen.a, chosen.b))
        source, output = (theirs, ours) if a_is_ours and not b_is_ours else (ours, theirs)
        _cast_like(source, output)
    return sides, [ours, theirs], besides


def _summarised(chosen: Options) -> dict[str, Any]:
    if chosen.plot:
        heat_map.require_drawable(chosen.plot)
    _, (ours, theirs), found = _comparable(chosen)
    names = [name for name in ours | theirs if chosen.optimizer or not prefixes.is_trainer_state(name)]
    paired = [name for name in names if name in ours and name in theirs and ours[name].shape == theirs[name].shape]

    def measure(name: str) -> summary.Change:
        change = summary.measure(name, ours[name], theirs[name], reader)
        advance(ours[name].nbytes)
        return change

    with Reader() as reader, progress("diff", sum(ours[name].nbytes for name in paired)) as advance:
        found += filter(
            None, (_compare(name, ours.get(name), theirs.get(name), reader) for name in {*names} - {*paired})
        )
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(copier.default_workers()) as pool:
            changes = list(pool.map(measure, sorted(paired, key=natural)))
    if chosen.plot:
        heat_map.draw(changes, chosen.plot, f"{chosen.a} to {chosen.b}")
    is_equal = not found and all(change.difference == 0 for change in changes)
    rows = [asdict(one) for one in sorted(found, key=Finding.badness)]
    return {"equal": is_equal, "tensors": len(names), "differences": rows, **summary.figures(changes)}


def _findings(chosen: Options) -> tuple[int, list[Finding]]:
    sides, (ours, theirs), besides = _comparable(chosen)
    pairs = [(name, ours.get(name), theirs.get(name), "values") for name in ours | theirs]
    count = len(pairs)
    for letter, side in zip("AB", sides, strict=True):
        numbers: Counter[str] = Counter()
        for name, used, copy in side.state.replicas:
            numbers[name] += 1
            pairs.append((f"{name} (copy {numbers[name]} in {letter})", used, copy, "copies"))

    def compare(pair: tuple[str, Lazy | None, Lazy | None, str]) -> Finding | None:
        finding = _compare(*pair[:3], reader, pair[3])
        advance(pair[1].nbytes if pair[1] else 0)
        return finding

    total = sum(tensor.nbytes for _, tensor, _, _ in pairs if tensor)
    with Reader() as reader, progress("diff", total) as advance, ThreadPoolExecutor(copier.default_workers()) as pool:
        found = [*besides, *filter(None, pool.map(compare, pairs)), *_unfinished_checks(reader)]
    return count, sorted(found, key=Finding.badness)


def compared(chosen: Options) -> dict[str, Any]:
    if chosen.summary or chosen.plot:
        return _summarised(chosen)
    try:
        count, found = _findings(chosen)
    except Corrupt as error:  # found on opening, so nothing can be compared
        count, found = 0, [Finding(error.where, "corrupt", error.cause)]
    rows = [asdict(one) | ({"largest": None} if one.largest == math.inf else {}) for one in found]
    return {"equal": not found, "tensors": count, "differences": rows}


def main(chosen: Options) -> int:
    result = compared(chosen)
    count, found = result["tensors"], result["differences"]
    if chosen.json_:
        print(json.dumps(result, indent=2))
    elif "by_tensor" in result:
        print(*summary.lines(result), sep="\n")
        if found:
            print("not compared:", some(f"{one['name']} ({one['detail']})" for one in found))
    else:
        for one in found:
            print(f"{one['name']}: {one['detail']}")
        print(f"{len(found)} differences in {count} tensors" if found else f"all {count} tensors are equal")
    return exits.DONE if result["equal"] else exits.FAILED
