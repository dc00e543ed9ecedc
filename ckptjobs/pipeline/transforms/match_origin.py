"""Matching a checkpoint's tensors with an origin's: each must have a place there, and each place must get a tensor."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, filterfalse

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.core.patterns import Patterns, as_flags
from ckptjobs.hf.config import is_mtp
from ckptjobs.hf.file_names import CONFIG
from ckptjobs.hf.origin import RIGHT_ORIGIN, Expected, Origin, is_derived
from ckptjobs.hf.quantization import dequantizing
from ckptjobs.hf.weights import precision
from ckptjobs.hf.weights.matching import unknown_names
from ckptjobs.hf.weights.vocabulary import stated_size
from ckptjobs.models.outline import pattern_of
from ckptjobs.models.training.state import Tensors, without
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.storage.location import Location, located
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.values import same_bits

UNTIE = f'Use an origin whose {CONFIG} says "tie_word_embeddings": false.'


@dataclass(frozen=True)
class Fit:
    """Which tensor goes where. It depends on names and shapes alone, once ties are checked."""

    names: Sequence[str]
    """Those of the output that the checkpoint provides."""
    tied: Mapping[str, str]
    """Tied tensors go under the names that the output keeps. Each of those -> the name that the checkpoint has."""
    to_fill: Mapping[str, Shape]
    """What is to be taken from the origin."""
    dropped: Collection[str]
    """What the origin has, the checkpoint lacks, and the user has let go."""

    def apply(self, tensors: Tensors) -> Tensors:
        sources = map(self.tied.get, self.names, self.names)
        return {name: tensors[source] for name, source in zip(self.names, sources, strict=True) if source in tensors}


def _tied_groups(expected: Expected) -> Iterable[list[str]]:
    groups: dict[str, list[str]] = {}
    for name, kept in expected.tied.items():
        groups.setdefault(kept, [kept]).append(name)
    return groups.values()


def _by_ties(names: Collection[str], expected: Expected) -> dict[str, str]:
    """Each name of a tied group that the checkpoint has one of -> the first that it has."""
    found: dict[str, str] = {}
    for group in _tied_groups(expected):
        if held := [name for name in group if name in names]:
            found |= dict.fromkeys(group, held[0])
    return found


def _require_ties_hold(tensors: Tensors, expected: Expected, where: Location) -> None:
    for group in _tied_groups(expected):
        held = [name for name in group if name in tensors]
        for other in held[1:]:
            if not same_bits(tensors[held[0]], tensors[other]):
                cause = f"the origin ties {other} to {held[0]}, but here they differ, so neither can be left out"
                raise Refusal(where, cause, UNTIE)


def _lacking(names: Collection[str], expected: Expected) -> list[str]:
    excused = _by_ties(names, expected).keys() | expected.optional
    return sorted((name for name in expected.shapes if name not in names and name not in excused), key=natural)


def _expected(tensors: Tensors, origin: Origin, excused: Patterns) -> Expected:
    """transformers is slow to start, so it is asked only what the origin's headers leave open."""
    is_packed = not origin.packed.isdisjoint(tensors)
    stored = origin.by_headers(with_packed=is_packed)
    if origin.packed_modules and not is_packed:
        return origin.by_transformers()
    if not (stored.shapes and stored.admits(tensors) and all(map(excused.match, _lacking(tensors, stored)))):
        return origin.by_transformers()
    if origin.may_hide_a_tie:
        ties = (origin.tied_by_transformers() if origin.architecture else origin.ties_by_values()).items()
        tied = {copy: kept for copy, kept in ties if copy in stored.shapes and kept in stored.shapes}
        return replace(stored, tied=stored.tied | tied)
    return stored


def _vocabulary_advice(held: Mapping[str, Shape], shapes: Mapping[str, Shape], origin: Origin) -> str | None:
    size, rows = origin.vocab_size or stated_size(origin.model), {shape[0] for shape in held.values() if shape}
    if len(rows) != 1 or any(shapes[name] != (size, *shape[1:]) for name, shape in held.items()):
        return None
    return f"If the run changed the vocabulary, pass --vocab-size {rows.pop()}, and its tokenizer as --tokenizer."


def require_places(tensors: Tensors, shapes: Mapping[str, Shape], origin: Origin, where: Location) -> None:
    if wrong := sorted((name for name, t in tensors.items() if shapes.get(name, t.shape) != t.shape), key=natural):
        both = some(f"{name} ({list(tensors[name].shape)}, not {list(shapes[name])})" for name in wrong)
        fix = _vocabulary_advice({name: tensors[name].shape for name in wrong}, shapes, origin) or RIGHT_ORIGIN
        raise Refusal(where, f"these tensors have other shapes than in {origin.name}: {both}", fix + origin.doubt)
    if spare := sorted((name for name in tensors if name not in shapes), key=natural):
        fix = f"{RIGHT_ORIGIN} To leave them out, add {as_flags('--drop', spare, shapes)}{origin.doubt}"
        raise Refusal(where, f"{origin.name} has no place for these tensors: {some(spare)}", fix)


def _require_known_names(names: Collection[str], expected: Expected, origin: Origin, where: Location) -> None:
    """Layers with tensors that the origin never has, and without some that it has, are in another trainer's names."""
    spare = [name for name in names if name not in expected.shapes and not is_mtp(name, origin.config)]
    known = set(map(pattern_of, expected.shapes)) if spare else set()
    unknown = [name for name in spare if pattern_of(name) != name and pattern_of(name) not in known]
    lacking = (name for name in _lacking(names, expected) if not is_mtp(name, origin.config))
    if unknown and any(pattern_of(name) != name for name in lacking):
        raise unknown_names(where, unknown, f"those of {origin.name}")


def fit(
    tensors: Tensors, origin: Origin, where: Location, *, drop: Patterns, fill: Patterns, unbuilt: Collection[str]
) -> Fit:
    """`tensors` have their names on disk. `unbuilt` names pass though neither the origin nor transformers has them."""
    unchecked = {name for name in unbuilt if name not in origin.headers and name not in origin.plain_headers}
    derived = {name for name, tensor in tensors.items() if is_derived(name, tensor)} - unchecked
    expected = _expected(without(tensors, unchecked | derived), origin, Patterns(drop + fill))
    present = without(tensors, {name for name in derived if name not in expected.shapes})
    checked = without(present, unchecked)
    _require_known_names(checked, expected, origin, where)
    require_places(checked, expected.shapes, origin, where)

    lacking = _lacking(present, expected)
    if missing := [name for name in lacking if not drop.match(name) and not fill.match(name)]:
        filling, dropping = (as_flags(flag, missing, tensors) for flag in ("--fill-from-origin", "--drop"))
        fix = f"{RIGHT_ORIGIN} If they were frozen or never built, add {filling} to take the origin's"
        if all(is_mtp(name, origin.config) for name in missing):
            fix += f", or {dropping}"
        raise Refusal(where, f"it lacks these tensors of {origin.name}: {some(missing)}", fix)
    _require_ties_hold(checked, expected, where)
    tied = _by_ties(present, expected)
    names = chain(filterfalse(tied.__contains__, present), tied.keys() - expected.optional)
    return Fit(
        names=sorted(filterfalse(drop.match, names), key=natural),
        tied=tied,
        to_fill={name: expected.shapes[name] for name in lacking if not drop.match(name)},
        dropped=[name for name in lacking if drop.match(name)],
    )


def match_and_fill(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    if model.is_adapter:
        return model
    origin, where = model.origin, model.where
    found = fit(model.state.weights, origin, where, drop=model.selection.drop, fill=model.fill, unbuilt=model.unbuilt)
    state = model.state.rearranged(found.apply)
    is_quantized = not origin.packed.isdisjoint(state.weights)
    if not is_quantized:
        dequantizing.require_scales(state.weights, model.dropped, origin, where)
    if found.to_fill:
        dequantizing.require_own_scales(found.to_fill, state.weights, origin, where)
        dtype = None if is_quantized else precision.plain_dtype(state.weights, conversion.dtype)
        filled = dequantizing.from_origin(found.to_fill, origin, dtype)
        require_places({name: filled[name] for name in found.to_fill}, found.to_fill, origin, located(origin.name))
        state = replace(state, weights={**state.weights, **filled})
    dropped, filled_names = [*model.dropped, *found.dropped], [*model.filled, *found.to_fill]
    model = replace(model, state=state, dropped=dropped, filled=filled_names, untouched=found.to_fill.keys())
    return replace(model, is_quantized=is_quantized)
