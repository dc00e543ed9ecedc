"""peft's LoRA weights: told apart from the base model's, merged into them, or named as an adapter's file has them."""

import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import numpy as np

from ckptjobs.core.errors import Refusal, some
from ckptjobs.storage.location import Location
from ckptjobs.tensors import casts, fused
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import FLOAT32, Array, DType
from ckptjobs.tensors.lazy import Computed, Lazy, join, stack
from ckptjobs.tensors.reader import BLOCK, Reader
from ckptjobs.tensors.values import cast

_FACTOR = re.compile(
    r"(?P<module>.+)\.(?P<kind>lora_(?:embedding_)?)(?P<side>[AB])(?:\.(?P<adapter>(?!bias$)[^.]+))??(?:\.weight)?"
)
_RETRAINED = re.compile(r"(?P<module>.+)\.modules_to_save(?:\.(?P<adapter>[^.]+))?\.(?P<rest>.+)")
_MAGNITUDE = re.compile(r"(?P<module>.+)\.lora_magnitude_vector(?:\.(?P<adapter>[^.]+))??(?:\.weight)?")
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_(?P<kind>delta|original)(?:\.[^.]+)?")
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Factors:
    a: Lazy
    b: Lazy
    embedding: bool
    magnitude: Lazy | None = None
    """DoRA's: the length that each output's weights have in the end."""


@dataclass
class Adapted:
    base: dict[str, Lazy] = field(default_factory=dict)
    factors: dict[str, list[Factors]] = field(default_factory=dict)
    """By the module that they adapt. It has several, innermost first, where each adapts one of its parameters."""
    tokens: dict[str, Lazy] = field(default_factory=dict)
    """By embedding: the new values of the rows that were trained singly."""
    retrained: dict[str, Lazy] = field(default_factory=dict)
    """Tensors of the modules that were trained whole beside the adapter, under the base model's names."""
    retrained_modules: set[str] = field(default_factory=set)


def found_in(names: Iterable[str]) -> list[str]:
    return [name for name in names if re.search(r"(^|\.)lora_", name)]


def has_factors(names: Iterable[str]) -> bool:
    return any(map(_FACTOR.fullmatch, found_in(names)))


def adapter_names(names: Iterable[str]) -> set[str]:
    """Empty for a file of peft's, whose names leave the adapter's out."""
    factors = filter(None, map(_FACTOR.fullmatch, found_in(names)))
    return {factor["adapter"] for factor in factors if factor["adapter"]}


def lacks_base(names: Collection[str]) -> bool:
    """Whether some factors were saved without the module that they adapt."""
    own = found_in(names)
    adapted = {_WRAPPER.sub("", factor["module"]) for factor in filter(None, map(_FACTOR.fullmatch, own))}
    return not adapted <= {_WRAPPER.sub("", name).rpartition(".")[0] for name in set(names).difference(own)}


def saved_module(name: str, modules_to_save: Sequence[str]) -> str | None:
    """The module around this tensor that `modules_to_save` names, if there is one."""
    words = name.split(".")
    modules = (".".join(words[:count]) for count in range(1, len(words)))
    return next((module for module in modules if module.endswith(tuple(modules_to_save))), None)


def split(tensors: Mapping[str, Lazy], modules_to_save: Sequence[str], where: Location) -> Adapted:
    result = Adapted()
    sides: dict[tuple[str, str], dict[str, Lazy]] = {}
    magnitudes: dict[str, Lazy] = {}
    adapters, unknown = set(), []
    for name, tensor in tensors.items():
        if factor := _FACTOR.fullmatch(name):
            adapters.add(factor["adapter"])
            sides.setdefault((factor["module"], factor["kind"]), {})[factor["side"]] = tensor
        elif magnitude := _MAGNITUDE.fullmatch(name):
            adapters.add(magnitude["adapter"])
            magnitudes[magnitude["module"]] = tensor
        elif whole := _RETRAINED.fullmatch(name):
            adapters.add(whole["adapter"])
            result.retrained[f"{whole['module']}.{whole['rest']}"] = tensor
            result.retrained_modules.add(whole["module"])
        elif tokens := _TOKENS.fullmatch(name):
            if tokens["kind"] == "delta":  # despite its name, it holds the new values
                result.tokens[tokens["module"]] = tensor
        elif found_in([name]):
            unknown.append(name)
        elif not _WRAPPER.search(name) and (module := saved_module(name, modules_to_save)):
            result.retrained.setdefault(name, tensor)  # peft leaves `modules_to_save` out of the names that it saves
            result.retrained_modules.add(module)
        else:
            result.base[_WRAPPER.sub("", name)] = tensor
    fix = "Merge or save the adapter with peft."
    if len(adapters) > 1:
        raise Refusal(where, f"it holds several LoRA adapters: {some(sorted(map(str, adapters)))}", fix)
    for (module, kind), pair in sorted(sides.items(), key=lambda item: -item[0][0].count(".base_layer")):
        if len(pair) == 2 and pair["A"].ndim == pair["B"].ndim == 2 and pair["A"].shape[0] == pair["B"].shape[1] > 0:
            factors = Factors(pair["A"], pair["B"], "embedding" in kind, magnitudes.pop(module, None))
            result.factors.setdefault(_WRAPPER.sub("", module), []).append(factors)
        else:
            unknown.append(module)
    if unknown or magnitudes:
        raise Refusal(where, f"this is not LoRA or DoRA on matrices: {some([*unknown, *magnitudes])}", fix)
    return result


def is_transposed(shape: Shape, factors: Factors, if_square: bool) -> bool:
    """Whether a parameter's last axes are [in, out] to its factors. Releases of peft differ, so shapes come first."""
    if len(shape) == 3 and shape[1] == shape[2]:
        return if_square
    return len(shape) == 3 and shape[1] == factors.a.shape[1]


def merged(weight: Lazy, factors: Factors, scale: float, transposed: bool, dtype: DType, where: str) -> Lazy:
    """weight + scale * B A, summed in float64 and rounded to `dtype`. `transposed` weights are [in, out]."""
    if factors.magnitude is not None:
        summed = merged(weight, replace(factors, magnitude=None), scale, transposed, FLOAT32, where)
        return _with_lengths(summed, factors.magnitude, transposed, dtype, where)
    if weight.ndim == 3 and weight.nbytes and factors.a.shape[0] % weight.shape[0] == 0:
        experts = [_of_expert(factors, expert, weight.shape[0]) for expert in range(weight.shape[0])]
        return stack([merged(weight.select(n), own, scale, transposed, dtype, where) for n, own in enumerate(experts)])
    left, right = (factors.a.permute(1, 0), factors.b.permute(1, 0)) if transposed else (factors.b, factors.a)
    if weight.shape != (left.shape[0], right.shape[1]) or not weight.dtype.floating or weight.dtype.size < 2:
        cause = f"LoRA factors of {factors.a} and {factors.b} cannot be added to {weight}"
        raise Refusal(where, cause, "Use --lora adapter.")

    def widened_factors(reader: Reader) -> tuple[Array, Array]:
        return left.values(reader).astype(np.float64) * scale, right.values(reader).astype(np.float64)

    def compute(start: Shape, out: Array, reader: Reader) -> None:
        size, share = 8 * (prod(left.shape) + prod(right.shape)), out.size / prod(weight.shape)
        rows, columns = reader.cache.value(compute, size, partial(widened_factors, reader), share)
        rows, columns = rows[start[0] : start[0] + len(out)], columns[:, start[1] : start[1] + out.shape[1]]
        fused.add_product(weight.crop(start, out.shape).read(reader), weight.dtype, out, dtype, rows, columns)

    return Computed(dtype, weight.shape, compute, widens=False)


def _with_lengths(matrix: Lazy, lengths: Lazy, by_column: bool, dtype: DType, where: str) -> Lazy:
    """DoRA's last step: each row, or each column, is scaled to its trained length. Columns cost a second read."""
    if matrix.ndim != 2 or lengths.shape != (matrix.shape[1 if by_column else 0],):
        raise Refusal(where, f"DoRA's magnitudes, {lengths}, do not fit {matrix}", "Use --lora adapter.")
    height, width = matrix.shape
    column_factors: list[Array] = []
    lock = threading.Lock()

    def bands(first: int, stop: int, reader: Reader) -> Iterator[tuple[int, Array]]:
        step = max(1, BLOCK // FLOAT32.size // width)
        for low in range(first, stop, step):
            yield low, matrix.narrow(0, low, min(step, stop - low)).values(reader)

    def ratios(wanted: Lazy, squares: Array, reader: Reader) -> Array:
        with np.errstate(all="ignore"):
            found: Array = (wanted.values(reader).astype(np.float64) / np.sqrt(squares)).astype(np.float32)
        return found

    def by_rows(start: Shape, out: Array, reader: Reader) -> None:
        for low, rows in bands(start[0], start[0] + len(out), reader):
            squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
            factors = ratios(lengths.narrow(0, low, len(rows)), squares, reader)
            scaled = rows[:, start[1] : start[1] + out.shape[1]] * factors[:, None]
            casts.convert(scaled, FLOAT32, dtype, out[low - start[0] :][: len(rows)])

    def by_columns(start: Shape, out: Array, reader: Reader) -> None:
        with lock:
            if not column_factors:
                squares = np.zeros(width)
                for _, rows in bands(0, height, reader):
                    squares += np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
                column_factors.append(ratios(lengths, squares, reader))
        factors = column_factors[0][start[1] : start[1] + out.shape[1]]
        casts.convert(matrix.crop(start, out.shape).values(reader) * factors, FLOAT32, dtype, out)

    return Computed(dtype, matrix.shape, by_columns if by_column else by_rows)


def share_rounded_away(pairs: Iterable[tuple[Lazy, Lazy]], dtype: DType) -> float:
    """The size of the rounding error beside that of the update, from the first rows of each base and exact sum."""
    error = update = 0.0
    with Reader() as reader, np.errstate(all="ignore"):
        for base, exact in pairs:
            shape = (*[1] * (base.ndim - 2), min(base.shape[-2], _SAMPLED_ROWS), base.shape[-1])
            before, after = (one.crop((0,) * base.ndim, shape).values(reader) for one in (base, exact))
            error += float(np.square(after.astype(dtype.numeric).astype(np.float64) - after).sum())
            update += float(np.square(after - before.astype(np.float64)).sum())
    return min((error / update) ** 0.5, 1) if update > 0 else 0


def _of_expert(factors: Factors, expert: int, experts: int) -> Factors:
    """A has each expert's rows together, while B's columns take the experts in turn."""
    rank = factors.a.shape[0] // experts
    columns = np.arange(rank) * experts + expert
    return Factors(factors.a.narrow(0, expert * rank, rank), factors.b.take(columns, 1), embedding=False)


def with_rows(table: Lazy, indices: Sequence[int], rows: Lazy, where: str) -> Lazy:
    """The table with these rows replaced."""
    fits = table.ndim == 2 and rows.shape == (len(indices), table.shape[1])
    if not fits or len(set(indices)) < len(indices) or not all(0 <= index < table.shape[0] for index in indices):
        cause = f"the trained rows, {rows}, do not fit {table} at the trainable_token_indices {some(indices)}"
        raise Refusal(where, cause, "Name the right file with --lora-config.")
    order = np.arange(table.shape[0])
    order[list(indices)] = table.shape[0] + np.arange(len(indices))
    return join([table, cast(rows, table.dtype, where)]).take(order)


def adapter_tensors(adapted: Adapted) -> dict[str, Lazy]:
    """As peft names them in its file, after its prefix."""
    tensors = dict(adapted.retrained)
    tensors |= {f"{module}.token_adapter.trainable_tokens_delta": rows for module, rows in adapted.tokens.items()}
    for module, nested in adapted.factors.items():
        for depth, factors in enumerate(reversed(nested)):
            wrapper = module + ".base_layer" * depth
            form = "{}.lora_embedding_{}" if factors.embedding else "{}.lora_{}.weight"
            tensors |= {form.format(wrapper, "A"): factors.a, form.format(wrapper, "B"): factors.b}
            if factors.magnitude is not None:
                tensors[f"{wrapper}.lora_magnitude_vector"] = factors.magnitude
    return tensors
