"""Compare two checkpoints tensor by tensor, across formats and parallel degrees. Exit status 1 if they differ."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Annotated

from ckptjobs.core import engine, exits, options
from ckptjobs.core.errors import Corrupt, Refusal, natural
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.progress import progress
from ckptjobs.core.reader import Reader
from ckptjobs.core.values import gap
from ckptjobs.models import fp8
from ckptjobs.trainers import runs
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.huggingface.export import as_found
from ckptjobs.trainers.huggingface.origin import Origin, is_derived, open_model
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.trainer import Checkpoint


class Options(options.Options):
    example = "runs/dense/iter_0002000 hf/dense"

    a: Annotated[options.Folder, options.Positional]
    """A checkpoint in any format. Name an iteration's folder for another than the tracker's."""
    b: Annotated[options.Folder, options.Positional]
    """The checkpoint to compare it with."""
    origin_hf_dir: options.ModelName | None = None
    """The model whose names both are compared under. Needed where their formats differ and neither has a config."""
    prefix: str | None = None
    """What the model's names begin with in an FSDP checkpoint that holds several models."""
    trust_remote_code: bool = False
    """Let the origin's own Python code run, where only that can say which tensors the model has."""
    json_: bool = False
    """Print JSON."""


@dataclass(frozen=True)
class Finding:
    name: str
    kind: str
    """`corrupt`, `only_in_a`, `only_in_b`, `shape`, `values`, `dtype` or `copies`."""
    detail: str
    largest: float | None = None

    def badness(self) -> tuple[float, object]:
        return -(math.inf if self.largest is None else self.largest), natural(self.name)


def _own_model(checkpoint: Checkpoint) -> hf.Model | None:
    return hf.Model(checkpoint.save.folder) if hf.CONFIG in checkpoint.save.names else None


def _under_origins_names(sides: Sequence[Checkpoint], origin: Origin, prefix: str | None) -> list[dict[str, Lazy]]:
    """Block FP8 is dequantised if only one side has it."""
    named = [dict(as_found(side, origin, prefix)) for side in sides]
    scaled = [any(name.endswith(fp8.SCALE) for name in tensors) for tensors in named]
    for index, model in enumerate(map(_own_model, sides)):
        if model and scaled[index] and not all(scaled):
            named[index] = fp8.dequantized(named[index], model.config, model.name)
    return named


def _even_out(tensors: dict[str, Lazy], uneven: set[str], tied: Mapping[str, str]) -> None:
    """Of the names that one side lacks, supply the tied ones and forget the tables that a model computes."""
    for copy, kept in tied.items():
        for name, other in ((copy, kept), (kept, copy)):
            if name in uneven and other in tensors:
                tensors.setdefault(name, tensors[other])
    for name in uneven & tensors.keys():
        if is_derived(name, tensors[name]):
            del tensors[name]


def _under_one_naming(chosen: Options) -> tuple[list[Checkpoint], list[dict[str, Lazy]]]:
    (trainer, one), (other_trainer, other) = runs.open_any(chosen.a), runs.open_any(chosen.b)
    sides, alike = [one, other], trainer is other_trainer
    if chosen.origin_hf_dir:
        model: hf.Model | None = open_model(chosen.origin_hf_dir)
    else:
        model = None if alike and trainer is not HUGGING_FACE else _own_model(one) or _own_model(other)
    if model is None:
        if one.state.weights.keys().isdisjoint(other.state.weights):
            cause = f"its tensors ({one.format}) are named otherwise than those of {chosen.b} ({other.format})"
            raise Refusal(chosen.a, cause, "Pass --origin-hf-dir, to compare both under Hugging Face's names.")
        return sides, [dict(side.state.weights) for side in sides]
    origin = Origin(model, chosen.trust_remote_code)
    named = _under_origins_names(sides, origin, chosen.prefix)
    uneven = named[0].keys() ^ named[1].keys()
    tied = origin.by_headers(with_packed=True).tied
    if not uneven <= tied.keys() and not alike:
        tied = origin.by_transformers().tied
    for tensors in named:
        _even_out(tensors, uneven, tied)
    return sides, named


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


def _findings(chosen: Options) -> tuple[int, list[Finding]]:
    sides, (ours, theirs) = _under_one_naming(chosen)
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
    with Reader() as reader, progress("diff", total) as advance, ThreadPoolExecutor(engine.default_workers()) as pool:
        found = [*filter(None, pool.map(compare, pairs)), *_unfinished_checks(reader)]
    return count, sorted(found, key=Finding.badness)


def main(chosen: Options) -> int:
    try:
        count, found = _findings(chosen)
    except Corrupt as error:  # found on opening, so nothing can be compared
        count, found = 0, [Finding(error.where, "corrupt", error.cause)]
    if chosen.json_:
        rows = [asdict(one) | ({"largest": None} if one.largest == math.inf else {}) for one in found]
        print(json.dumps({"equal": not found, "tensors": count, "differences": rows}, indent=2))
    else:
        for one in found:
            print(f"{one.name}: {one.detail}")
        print(f"{len(found)} differences in {count} tensors" if found else f"all {count} tensors are equal")
    return exits.FAILED if found else exits.DONE
