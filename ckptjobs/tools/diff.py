"""Compare two checkpoints tensor by tensor, across formats and parallel degrees. Exit status 1 if they differ."""

import json
import math
from collections.abc import Iterator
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
from ckptjobs.tools import opening
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.huggingface import origins
from ckptjobs.trainers.huggingface.expected import Target, is_derived


class Options(options.Options):
    a: Annotated[options.Folder, options.Positional]
    """A checkpoint in any format. Name an iteration's folder for another than the tracker's."""
    b: Annotated[options.Folder, options.Positional]
    """The checkpoint to compare it with."""
    origin_hf_dir: options.Origin | None = None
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


def _under_one_naming(one: opening.Checkpoint, other: opening.Checkpoint, chosen: Options) -> list[dict[str, Lazy]]:
    sides = (one, other)
    models = [hf.Model(side.save.folder) if hf.CONFIG in side.save.names else None for side in sides]
    origin = origins.open_model(chosen.origin_hf_dir) if chosen.origin_hf_dir else models[0] or models[1]
    if origin is None or (one.kind == other.kind != "hf" and not chosen.origin_hf_dir):
        if one.kind != other.kind or one.tensors.keys().isdisjoint(other.tensors):
            cause = f"its tensors ({one.kind}) are named otherwise than those of {chosen.b} ({other.kind})"
            raise Refusal(chosen.a, cause, "Pass --origin-hf-dir, to compare both under Hugging Face's names.")
        return [dict(side.tensors) for side in sides]
    target = Target(origin, chosen.trust_remote_code)
    named = [dict(side.as_hf(target, chosen.prefix)) for side in sides]
    scaled = [any(name.endswith(fp8.SCALE) for name in tensors) for tensors in named]
    for index, model in enumerate(models):
        if model and scaled[index] and not all(scaled):
            named[index] = fp8.dequantized(named[index], model.config, model.name)
    if uneven := named[0].keys() ^ named[1].keys():
        tied = target.by_headers(with_packed=True).tied
        if not uneven <= tied.keys() and one.kind != other.kind:
            tied = target.by_transformers().tied
        for tensors in named:
            for pair in tied.items():
                for copy, kept in (pair, pair[::-1]):
                    if copy in uneven and kept in tensors:
                        tensors.setdefault(copy, tensors[kept])
            for name in [name for name in uneven & tensors.keys() if is_derived(name, tensors[name])]:
                del tensors[name]
    return named


def _compare(name: str, one: Lazy | None, other: Lazy | None, reader: Reader, kind: str = "values") -> Finding | None:
    if one is None or other is None:
        return Finding(name, "only_in_a" if one else "only_in_b", f"{one or other} only in {'A' if one else 'B'}")
    if one.shape != other.shape:
        return Finding(name, "shape", f"{one} against {other}")
    try:
        found = gap(one, other, reader)
    except Corrupt as error:
        return Finding(name, "corrupt", f"{error.where}: {error.cause}")
    types = f" ({one.dtype} against {other.dtype})" * (one.dtype is not other.dtype)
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
    sides = opening.read(chosen.a), opening.read(chosen.b)
    ours, theirs = _under_one_naming(*sides, chosen)
    pairs = [(name, ours.get(name), theirs.get(name), "values") for name in ours | theirs]
    count = len(pairs)
    for letter, side in zip("AB", sides, strict=True):
        for name, copies in side.copies().items():
            pairs += [
                (f"{name} (copy {n} in {letter})", side.tensors[name], t, "copies") for n, t in enumerate(copies, 1)
            ]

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
