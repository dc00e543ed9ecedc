"""What the jobs that write a Hugging Face folder share: fitting tensors to an origin, and laying out the folder."""

import copy
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ckptjobs.core import dtypes
from ckptjobs.core.errors import Difference, Refusal, log, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.options import Force, IterationOption, JobOptions, Size, Texts
from ckptjobs.core.plan import File, Plan, alone, json_file
from ckptjobs.core.reader import Reader
from ckptjobs.core.receipt import Source
from ckptjobs.core.stored import whole_file
from ckptjobs.core.values import cast, gap, same_bits
from ckptjobs.models import fp8
from ckptjobs.trainers.huggingface import config as hf_config
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.huggingface.expected import Expected, Target, is_derived

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")
RIGHT_ORIGIN = "Name the origin that this model was trained from."


def _dtype_name(value: object) -> str:
    name = str(value).removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)


class HfOutputOptions(JobOptions):
    iteration: IterationOption | None = None
    """Which iteration of a run to convert. The default is the tracker's."""
    force: Force = False
    """Replace the output, once the new one is whole."""
    dtype: Annotated[Literal["bfloat16", "float16", "float32", "origin"], BeforeValidator(_dtype_name)] | None = None
    """Cast to bfloat16, float16 or float32, or with `origin` to each tensor's dtype there. By default, no cast."""
    max_shard_size: Size = 5_000_000_000
    """The most bytes of tensors in one safetensors file, such as 2GB or 500MiB."""
    trust_remote_code: bool = False
    """Let the origin's own Python code run, where only that can say which tensors the model has."""
    fill_from_origin: Texts = ()
    """Take from the origin the tensors that the checkpoint lacks and that match this shell pattern. Repeatable."""
    drop: Texts = ()
    """Leave out the tensors, of the checkpoint or the origin, that match this shell pattern. Repeatable."""
    quantize_like_origin: bool = False
    """Write block FP8 with its scales wherever the origin has it."""

    def drops(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.drop)

    def fills(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.fill_from_origin)


@dataclass(frozen=True)
class Fitted:
    tensors: dict[str, Lazy]
    config: dict[str, Any]
    details: dict[str, object]


def as_flags(flag: str, names: Iterable[str], others: Iterable[str]) -> str:
    """The flags with the shortest patterns that match `names` and none of `others`."""
    shared = {name[: at + 1] for name in others for at, letter in enumerate(name) if letter == "."}

    def pattern(name: str) -> str:
        stems = (name[: at + 1] for at, letter in enumerate(name) if letter == ".")
        return next((f"{stem}*" for stem in stems if stem not in shared), name)

    patterns = sorted(set(map(pattern, names)), key=natural)
    return " ".join(f"{flag} {shlex.quote(text)}" for text in patterns[:8]) + " ..." * (len(patterns) > 8)


def _untied(tensors: Mapping[str, Lazy], expected: Expected, where: Path, compare: bool = True) -> dict[str, Lazy]:
    """Tied tensors under the names that the output keeps, whichever of them the checkpoint has."""
    result = dict(tensors)
    groups: dict[str, list[str]] = {}
    for name, kept in expected.tied.items():
        groups.setdefault(kept, [kept]).append(name)
    for group in groups.values():
        if held := [name for name in group if name in tensors]:
            if compare and (other := next((n for n in held[1:] if not same_bits(tensors[held[0]], tensors[n])), None)):
                cause = f"the origin ties {other} to {held[0]}, but here they differ, so neither can be left out"
                raise Refusal(where, cause, f'Use an origin whose {hf.CONFIG} says "tie_word_embeddings": false.')
            for name in group:
                result[name] = tensors[held[0]]
                if name in expected.optional:
                    del result[name]
    return result


def _missing(tensors: Mapping[str, Lazy], expected: Expected) -> list[str]:
    return sorted(expected.shapes.keys() - expected.optional - tensors.keys(), key=natural)


def _expected(tensors: Mapping[str, Lazy], target: Target, options: HfOutputOptions, where: Path) -> Expected:
    stored = target.by_headers(with_packed=not target.packed.isdisjoint(tensors))
    if stored.shapes and stored.admits(tensors):
        lacking = _missing(_untied(tensors, stored, where, compare=False), stored)
        if all(options.drops(name) or options.fills(name) for name in lacking):
            return stored
    return target.by_transformers()


def _require_places(tensors: Mapping[str, Lazy], shapes: Mapping[str, Any], target: Target, where: Path) -> None:
    origin = target.origin.name
    doubt = (
        f" transformers could not help: {target.undecided.cause}. {target.undecided.fix}" if target.undecided else ""
    )
    if wrong := sorted((name for name, t in tensors.items() if shapes.get(name, t.shape) != t.shape), key=natural):
        both = (f"{name} ({list(tensors[name].shape)}, not {list(shapes[name])})" for name in wrong)
        raise Refusal(where, f"these tensors have other shapes than in {origin}: {some(both)}", RIGHT_ORIGIN + doubt)
    if spare := sorted(tensors.keys() - shapes.keys(), key=natural):
        fix = f"{RIGHT_ORIGIN} To leave them out, add {as_flags('--drop', spare, shapes)}{doubt}"
        raise Refusal(where, f"{origin} has no place for these tensors: {some(spare)}", fix)


def with_dtype(tensors: dict[str, Lazy], origin: hf.Model, choice: str | None) -> dict[str, Lazy]:
    def dtype_for(name: str, tensor: Lazy) -> dtypes.DType:
        router_bias = tensor.dtype is dtypes.FLOAT32 and name.endswith(_ROUTER_BIASES)
        if (
            choice is None
            or router_bias
            or not tensor.dtype.floating
            or tensor.dtype.size == 1
            or name.endswith(fp8.SCALE)
        ):
            return tensor.dtype
        if choice != "origin":
            return dtypes.BY_NAME[choice]
        if (stored := origin.headers.get(name)) is not None and stored.dtype.floating and stored.dtype.size > 1:
            return stored.dtype
        if (stated := hf_config.stated_dtype(origin.config)) is None:
            raise Refusal(origin.name, f"it gives no dtype for {name}", "Name the dtype, as in --dtype bfloat16.")
        return stated

    return {name: cast(tensor, dtype_for(name, tensor), name) for name, tensor in tensors.items()}


def _quantized_like(tensors: dict[str, Lazy], origin: hf.Model) -> dict[str, Lazy]:
    block = fp8.block_of(origin.config, origin.name)
    scales = {name.removesuffix(fp8.SCALE): t for name, t in origin.headers.items() if name.endswith(fp8.SCALE)}
    if block is None or not scales:
        fix = "Leave out --quantize-like-origin, or name an FP8 origin with its weights."
        raise Refusal(origin.name, "it has no block-FP8 weights to take the layout from", fix)
    powers_of_two = origin.config["quantization_config"].get("scale_fmt") == "ue8m0"
    result = dict(tensors)
    for name in scales.keys() & tensors.keys():
        if tensors[name].dtype.size > 1 and tensors[name].ndim > 1:
            result[name], result[name + fp8.SCALE] = fp8.quantized(
                tensors[name], block, scales[name].dtype, powers_of_two
            )
    return result


def from_origin(names: Collection[str], origin: hf.Model, like: Mapping[str, Lazy], keep_fp8: bool) -> dict[str, Lazy]:
    """The origin's own tensors. FP8 ones keep their bits and scales, or take the dtype that the others have."""
    stored = origin.require_tensors("--fill-from-origin needs them")
    if absent := [name for name in names if name not in stored]:
        raise Refusal(origin.name, f"it cannot fill {some(absent)}, which it lacks too", "Leave them out with --drop.")
    found = {key: stored[key] for name in names for key in (name, name + fp8.SCALE) if key in stored}
    dtype = (hf_config.held_dtypes(like) or [dtypes.BFLOAT16])[0]
    return found if keep_fp8 else fp8.dequantized(found, origin.config, origin.name, dtype)


def fit(
    tensors: Mapping[str, Lazy],
    origin: hf.Model | Target,
    options: HfOutputOptions,
    where: Path,
    *,
    vocab_size: int | None = None,
    vouched: Collection[str] = frozenset(),
    dropped: Iterable[str] = (),
    filled: Iterable[str] = (),
) -> Fitted:
    """Check tensors that have their names on disk against the origin, and apply the options.

    `vouched` names may be written though neither the origin nor transformers has them, as MTP layers are. `dropped`
    and `filled` are what the caller has done already, for the receipt.
    """
    target = origin if isinstance(origin, Target) else Target(origin, options.trust_remote_code, vocab_size)
    origin = target.origin
    left_out = {*dropped, *filter(options.drops, tensors)}
    result = {name: tensor for name, tensor in tensors.items() if name not in left_out}
    checked = {name: tensor for name, tensor in result.items() if name not in vouched or name in origin.headers}
    expected = _expected(checked, target, options, where)
    for name in [name for name, tensor in checked.items() if name not in expected.shapes and is_derived(name, tensor)]:
        del checked[name], result[name]
    _require_places(checked, expected.shapes, target, where)

    lacking = _missing(_untied(result, expected, where, compare=False), expected)
    left_out.update(filter(options.drops, lacking))
    if missing := [name for name in lacking if name not in left_out and not options.fills(name)]:
        fill, drop = (as_flags(flag, missing, result) for flag in ("--fill-from-origin", "--drop"))
        fix = f"{RIGHT_ORIGIN} If they were frozen or never built, add {fill} to take the origin's, or {drop}"
        raise Refusal(where, f"it lacks these tensors of {origin.name}: {some(missing)}", fix)
    result = {name: t for name, t in _untied(result, expected, where).items() if not options.drops(name)}
    already_packed = not target.packed.isdisjoint(result)
    if to_fill := [name for name in lacking if name not in left_out]:
        taken = from_origin(to_fill, origin, result, already_packed or options.quantize_like_origin)
        _require_places({name: taken[name] for name in to_fill}, expected.shapes, target, Path(origin.name))
        result |= taken

    stated = hf_config.stated_dtype(origin.config) or next(iter(hf_config.held_dtypes(origin.headers)), None)
    result = with_dtype(result, origin, options.dtype)
    if not options.dtype and hf_config.held_dtypes(result)[:1] == [dtypes.FLOAT32] and stated and stated.size < 4:
        log.info(
            "the weights are float32 and stay so; the origin is %s, and --dtype %s would cast them", stated, stated
        )
    if options.quantize_like_origin:
        result = _quantized_like(result, origin)

    config = copy.deepcopy(origin.config)
    hf_config.set_dtype(config, hf_config.held_dtypes(result))
    hf_config.correct_mtp(config, result, left_out)
    if target.vocab_size:
        hf_config.set_vocab_size(config, target.vocab_size)
    if not (already_packed or options.quantize_like_origin):
        hf_config.remove_quantization(config)
    lists = {"filled_from_origin": sorted({*filled, *to_fill}, key=natural), "dropped": sorted(left_out, key=natural)}
    for pattern, names in [(p, lists["dropped"]) for p in options.drop] + [
        (p, lists["filled_from_origin"]) for p in options.fill_from_origin
    ]:
        if not any(fnmatchcase(name, pattern) for name in names):
            log.warning("the pattern %r changed nothing", pattern)
    return Fitted(result, config, {key: names for key, names in lists.items() if names})


def require_same(fitted: Fitted, origin: hf.Model) -> None:
    """Raise `Difference` unless each tensor has the values of the origin's."""
    stored = origin.require_tensors("--check-same needs them")
    if not fitted.config.get("quantization_config"):
        stored = fp8.dequantized(stored, origin.config, origin.name)
    lines = []
    with Reader() as reader:
        for name in sorted(fitted.tensors, key=natural):
            ours, theirs = fitted.tensors[name], stored.get(name)
            if theirs is None or theirs.shape != ours.shape:
                lines.append(f"{name}: {ours}, but the origin has {theirs or 'none'}")
            elif (found := gap(ours, theirs, reader)).count:
                lines.append(f"{name}: {found.count} values differ, by up to {found.largest:.3g}")
    if lines:
        heading = f"{len(lines)} of {len(fitted.tensors)} tensors differ from {origin.name}, so nothing was written:"
        raise Difference("\n  ".join([heading, *lines]))
    log.info("all %d tensors equal those of %s", len(fitted.tensors), origin.name)


def plan(fitted: Fitted, origin: hf.Model, options: HfOutputOptions, source: Source) -> Plan:
    unchanged = File(hf.CONFIG, [whole_file(origin.folder / hf.CONFIG)])
    config = unchanged if fitted.config == origin.config else json_file(hf.CONFIG, fitted.config)
    files = [*hf.weight_shards(fitted.tensors, options.max_shard_size), config, *origin.side_files()]
    return Plan(source, alone(files), hf.FILES, [origin.folder], {"origin": origin.address} | fitted.details)
