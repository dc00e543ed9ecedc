"""A model's tensors in a named scheme, or in those of its origin."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import groupby
from math import gcd

from ckptjobs.core.errors import Refusal, in_units, log, natural, some
from ckptjobs.core.patterns import Patterns
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.quantization import selection
from ckptjobs.hf.weights.precision import is_plain_float
from ckptjobs.models.quantization import experts
from ckptjobs.models.quantization.encoder import Encoder, encoders
from ckptjobs.models.quantization.fp8 import BlockFp8
from ckptjobs.models.quantization.fused_sets import experts_of, fused_sets
from ckptjobs.models.quantization.names import module_of
from ckptjobs.models.quantization.registry import LIKE_ORIGIN, SCHEMES, settings_of
from ckptjobs.models.quantization.scheme import WHOLE_ROW, Contents, Scheme, Settings
from ckptjobs.models.training.state import Tensors, without


@dataclass(frozen=True)
class Quantization:
    scheme: str
    """As `--quantize` takes it."""
    before: Tensors
    after: Tensors
    encoders: Mapping[str, Encoder]
    """Of each weight whose quantisation is computed."""
    settings: Settings | None
    """None if the origin's config says it all."""

    def overview(self) -> str:
        """For a dry run."""
        made = {part for encoder in self.encoders.values() for part in encoder.tensors}
        sizes = {name: encoder.bands.weight.nbytes for name, encoder in self.encoders.items()}
        left = {name: tensor.nbytes for name, tensor in self.after.items() if name not in made and tensor.ndim > 1}
        before, after = in_units(sum(sizes.values())), in_units(sum(self.after[name].nbytes for name in made))
        heading = f"--quantize {self.scheme} takes these {len(sizes)} weights from {before} to {after}:"
        rest = "These stay as they are, as do norms and biases:"
        return "\n".join([heading, *selection.overview(sizes), rest, *selection.overview(left)])


def encoded(
    tensors: Tensors, schemes: Mapping[str, Scheme], refuses_non_finite: bool = True
) -> tuple[Tensors, dict[str, Encoder]]:
    """The tensors with each of these weights in its scheme, and those weights' encoders."""
    made: dict[str, Encoder] = {}
    for fused in fused_sets(schemes):
        for scheme, names in groupby(fused, schemes.__getitem__):
            made |= encoders({name: tensors[name] for name in names}, scheme, refuses_non_finite)
    parts = {name: part for encoder in made.values() for name, part in encoder.tensors.items()}
    return {**without(tensors, made), **parts}, made


def with_experts_as_in(tensors: Tensors, contents: Contents) -> Tensors:
    """Stacks are taken apart where a quantised model has its experts so."""
    apart = {experts_of(name) for name, weight in contents.weights.items() if len(weight.shape) == 2}
    return experts.split(tensors, set(filter(None, apart)))


def _width_step(scheme: Scheme) -> int:
    """Blocks may be ragged below, but no kernel takes activations that a block's width does not divide."""
    return 1 if scheme.group[1] == WHOLE_ROW else scheme.group[1]


def _require_widths(tensors: Tensors, chosen: Collection[str], name: str, where: str) -> None:
    """A stack of experts may lie either way round, so both its sizes count."""
    step = _width_step(SCHEMES[name])
    widths = {weight: gcd(*tensors[weight].shape[1:]) for weight in chosen}
    if odd := [weight for weight in sorted(chosen, key=natural) if widths[weight] % step]:
        common = gcd(*widths.values())
        fitting = [key for key, scheme in SCHEMES.items() if common % _width_step(scheme) == 0]
        listed = some(f"{weight} ({widths[weight]})" for weight in odd)
        fix = f"Choose a scheme that fits: {', '.join(fitting)}."
        if len(odd) < len(chosen):
            fix += f" Or, to leave them unquantised, add {selection.keep_flags(odd, chosen)}"
        raise Refusal(where, f"{name} has groups of {step}, which do not divide the width of {listed}", fix)


def _require_matrices(tensors: Tensors, chosen: Collection[str], name: str, where: str) -> None:
    has_a_place = experts.stacks({weight: tensor.shape for weight, tensor in tensors.items()})
    stacks = [weight for weight in chosen if tensors[weight].ndim > 2 and weight.rpartition(".")[0] not in has_a_place]
    if stacks:
        fix = (
            f"If the model is also published quantised, name that as the origin and pass --quantize {LIKE_ORIGIN}. "
            f"Or, to leave them unquantised, add {selection.keep_flags(stacks, chosen)}"
        )
        raise Refusal(where, f"{name} has no layout for these stacked experts: {some(stacks)}", fix)


def _mention_ragged_blocks(tensors: Tensors, chosen: Collection[str], scheme: Scheme) -> None:
    height = scheme.group[0]
    if isinstance(scheme, BlockFp8) and (short := [name for name in chosen if tensors[name].shape[-2] % height]):
        log.warning("on a CPU, transformers 5.27 misreads the last, shorter blocks of %s", some(short))
    if ragged := [name for fused in fused_sets(chosen) for name in fused[:-1] if tensors[name].shape[-2] % height]:
        flags = selection.keep_flags(ragged, chosen)
        log.warning(
            "vLLM refuses to fuse %s, whose rows are no multiple of %d. For vLLM, add %s", some(ragged), height, flags
        )


def _is_llama4(origin: Origin) -> bool:
    """For compressed-tensors, transformers builds this model's experts as linear layers."""
    return str(origin.config.get("model_type")).startswith("llama4")


def _stacks_to_split(tensors: Tensors, chosen: Collection[str], scheme: Scheme, origin: Origin) -> set[str]:
    """A format that could hold stacks has them apart too, where transformers can join them again."""
    modules = {name.rpartition(".")[0] for name in chosen if tensors[name].ndim > 2}
    if not modules:
        return modules
    model = origin.require_architecture()
    joined = {name for name in modules if model.memory_name(experts.names_apart(name, 1)[0]) in model.in_memory}
    if joined != modules and (scheme.stacks_experts or not _is_llama4(origin)):
        log.warning("this output is for a server: transformers 5.27 does not load this model's experts quantised")
    return joined if scheme.stacks_experts else modules


def in_scheme(tensors: Tensors, origin: Origin, name: str, keep: Patterns, where: str) -> Quantization:
    scheme, layers = SCHEMES[name], selection.layers_of(tensors, origin)
    weights = selection.without_broken_sets(layers.weights, tensors)
    chosen = sorted(set(weights) - selection.kept_by(keep, weights, tensors), key=natural)
    if not chosen:
        if weights:
            raise Refusal("--keep-precision", "it leaves nothing to quantise", "Keep less, or leave out --quantize.")
        raise Refusal(where, "it has no language model with linear layers to quantise", "Leave out --quantize.")
    _require_matrices(tensors, chosen, name, where)
    left = without(tensors, set(chosen))
    ignored = selection.ignored_modules(left, left.keys() & layers.weights, layers, origin)
    settings = scheme.ignoring(scheme.settings(), ignored)
    if layers.in_memory.transposed and settings:
        log.warning(
            "its linear layers are Conv1D, so transformers will dequantise it on loading, and vLLM cannot load it"
        )
        settings["dequantize"] = True

    apart = experts.split(tensors, _stacks_to_split(tensors, chosen, scheme, origin))
    if scheme.has_global_scale and any(map(experts_of, chosen)) and not _is_llama4(origin):
        log.warning("this output is for a server: transformers 5.27 loads NVFP4 experts without their global scale")
    chosen = [weight for weight in apart if weight not in left]
    _require_widths(apart, chosen, name, where)
    _mention_ragged_blocks(apart, chosen, scheme)
    return Quantization(name, tensors, *encoded(apart, dict.fromkeys(chosen, scheme)), settings)


def like_origin(tensors: Tensors, origin: Origin, keep: Patterns, untouched: Collection[str]) -> Quantization:
    """The `untouched` weights came from the origin, and get its own bits again."""
    contents = origin.quantized_weights
    if not contents.weights:
        fix = f"Name a scheme ({', '.join(SCHEMES)}), or an origin in one of them, with its weights."
        raise Refusal(origin.name, "it has no quantised weights whose layout we can write", fix)
    apart = with_experts_as_in(tensors, contents)
    weights = [name for name in contents.weights if name in apart and is_plain_float(apart[name])]
    kept = selection.kept_by(keep, weights, apart)
    schemes = {name: contents.weights[name].scheme for name in weights if name not in kept}

    unchanged = with_experts_as_in({name: tensors[name] for name in untouched if name in tensors}, contents)
    carried = {}
    for fused in fused_sets(list(schemes)):
        for name in filter(unchanged.__contains__, fused):
            if all(map(unchanged.__contains__, fused)) or not schemes[name].has_global_scale:
                carried[name] = schemes.pop(name)
    after, made = encoded(without(apart, carried), schemes)
    own_bits = {part: origin.model.tensors[part] for name, scheme in carried.items() for part in scheme.names(name)}
    after = {**after, **own_bits}

    modules = set(map(module_of, after)) - set(map(module_of, kept))
    if lacking := sorted((name for name in origin.packed - after.keys() if module_of(name) in modules), key=natural):
        cause = f"these of its tensors cannot be computed from the weights: {some(lacking)}"
        raise Refusal(origin.name, cause, f"Name a scheme ({', '.join(SCHEMES)}), or use the origin's own quantiser.")
    settings = _settings_without(kept, apart, schemes.keys() | carried.keys(), origin) if kept else None
    return Quantization(LIKE_ORIGIN, tensors, after, made, settings)


def _settings_without(kept: Collection[str], tensors: Tensors, quantized: Collection[str], origin: Origin) -> Settings:
    left, layers = without(tensors, quantized), selection.layers_of(tensors, origin)
    scheme = origin.quantized_weights.weights[next(iter(kept))].scheme
    ignored = selection.ignored_modules(left, kept, layers._replace(weights=list(quantized)), origin)
    settings = scheme.ignoring(settings_of(origin.config), ignored)
    if settings is None:
        raise Refusal("--keep-precision", f"the format of {origin.name} cannot leave weights out", "Leave it out.")
    return settings
