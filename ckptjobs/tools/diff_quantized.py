"""What `diff` compares where a side is quantised."""

from collections.abc import Sequence

from ckptjobs.core.errors import log
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.quantization import comparing
from ckptjobs.models.quantization import registry
from ckptjobs.models.quantization.names import packed_names
from ckptjobs.tensors.lazy import Lazy

Sides = Sequence[dict[str, Lazy]]


def by_bits(named: Sides, models: Sequence[ModelFolder | None], casts: bool) -> list[dict[str, Lazy]]:
    """The two sides' tensors, equal if one side is exactly the other's quantisation, or its dequantisation."""
    sides = list(named)
    for index, model in enumerate(models):
        other = 1 - index
        contents = registry.contents(named[index], model.config) if model else None
        if model and contents and contents.weights and not packed_names(named[other]):
            log.info("only %s is quantised, so the other is quantised in the same way to be compared", model.name)
            sides[other], sides[index] = map(dict, comparing.aligned(named[other], named[index], contents, casts))
    return sides


def by_values(named: Sides, models: Sequence[ModelFolder | None]) -> list[dict[str, Lazy]]:
    """The two sides' tensors, dequantised."""
    sides = list(named)
    for index, model in enumerate(models):
        if model and registry.contents(named[index], model.config).weights:
            sides[index] = dict(comparing.dequantized_like(named[1 - index], Origin(model)))
    return sides
