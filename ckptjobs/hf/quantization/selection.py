"""Which weights a scheme quantises, and what the config must list as left alone."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ckptjobs.core.errors import Refusal, in_units, log, natural, some
from ckptjobs.core.patterns import Patterns
from ckptjobs.hf.config import is_mtp
from ckptjobs.hf.modeling.plain import LinearLayers, linear_layers_by_name
from ckptjobs.hf.origin import Origin
from ckptjobs.models.quantization import experts
from ckptjobs.models.quantization.fused_sets import all_or_none, experts_of
from ckptjobs.models.training.state import Tensors


class Layers(NamedTuple):
    weights: list[str]
    """On disk: the language model's linear layers."""
    in_memory: LinearLayers


def layers_of(tensors: Tensors, origin: Origin) -> Layers:
    """Multi-token-prediction layers are not among them, as transformers builds none."""
    matrices = [name for name, tensor in tensors.items() if tensor.ndim > 1]
    if origin.is_named_as_llama:
        found = linear_layers_by_name(name for name in matrices if not is_mtp(name, origin.config))
        return Layers(list(filter(found.weights.__contains__, matrices)), found)
    model = origin.require_architecture()
    found = model.linear_layers()
    return Layers([name for name in matrices if model.memory_name(name) in found.weights], found)


def kept_by(keep: Patterns, weights: Collection[str], tensors: Tensors) -> set[str]:
    """Those of the weights that match, by their own name or their module's. Half of a fused set is refused."""
    for pattern in keep.unused([*tensors, *map(_module, tensors)]):
        log.warning("the pattern %r changed nothing", pattern)
    kept = {name for name in weights if keep.match(name) or keep.match(_module(name))}
    broken = [names for names in all_or_none(weights) if not kept.isdisjoint(names) and not kept.issuperset(names)]
    if broken:
        half = [name for names in broken for name in names if name in kept]
        rest = [name for names in broken for name in names if name not in kept]
        cause = f"it keeps {some(half)}, but not {some(rest)}, and a server fuses these into one layer"
        raise Refusal("--keep-precision", cause, f"To keep them all, add {keep_flags(rest, set(weights) - kept)}")
    return kept


def without_broken_sets(weights: Collection[str], tensors: Tensors) -> list[str]:
    """A weight is left if one that is fused with it must be."""
    wanted = set(weights)
    sets = all_or_none(name for name, tensor in tensors.items() if tensor.ndim == 2 or name in wanted)
    return [name for names in sets if wanted.issuperset(names) for name in names]


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _any_number(name: str) -> str:
    return re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "*", name)


def keep_flags(names: Iterable[str], weights: Collection[str]) -> str:
    """The flags that keep these of the weights, with all that is fused with them, and no others."""
    wanted = set(names)
    wanted.update(*(fused for fused in all_or_none(weights) if not wanted.isdisjoint(fused)))

    def exact(name: str) -> str:
        return f"{experts_of(name)}.*" if experts_of(name) else name.removesuffix(".weight")

    too_wide = {_any_number(exact(name)) for name in weights if name not in wanted}
    patterns = {one if _any_number(one) in too_wide else _any_number(one) for one in map(exact, wanted)}
    return " ".join(f"--keep-precision {shlex.quote(pattern)}" for pattern in sorted(patterns, key=natural))


def ignored_modules(left: Tensors, kept: Collection[str], layers: Layers, origin: Origin) -> list[str]:
    """`left` is all that stays unquantised, and `kept` what of it is among the layers.

    transformers goes by the modules' names in memory, and vLLM by those on disk, with each expert apart.
    """
    modules = {*layers.in_memory.other_modules, *(_module(name) for name, tensor in left.items() if tensor.ndim > 1)}
    modules.update(filter(None, map(experts_of, left)))
    for name, tensor in left.items():
        if tensor.ndim == 3 and name.endswith(experts.DOWN):
            modules.update(map(_module, experts.names_apart(_module(name), tensor.shape[0])))
    if kept and not origin.is_named_as_llama:
        modules.update(map(_module, origin.require_architecture().to_memory({name: left[name] for name in kept})))
    quantized = {_module(name) for name in layers.weights if name not in left}
    holders = {module[:at] for module in quantized for at, letter in enumerate(module) if letter == "."}
    # To transformers' FP8 loader, a module's name also means all inside it.
    return sorted(modules - quantized - holders - {""}, key=natural)


def overview(before: Mapping[str, int]) -> list[str]:
    """A line for each kind of weight, from their sizes in bytes."""
    kinds: dict[str, list[int]] = {}
    for name in sorted(before, key=natural):
        kinds.setdefault(_any_number(name), []).append(before[name])
    return [f"{in_units(sum(sizes)):>10}  {kind} ({len(sizes)})" for kind, sizes in kinds.items()]
