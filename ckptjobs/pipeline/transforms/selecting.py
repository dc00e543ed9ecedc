"""Which of a checkpoint's tensors go on, under which names: `--drop`, `--vocab-size`, and the names on disk."""

from dataclasses import replace

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.hf.origin import RIGHT_ORIGIN
from ckptjobs.hf.weights import vocabulary
from ckptjobs.models.training.state import without
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion


def drop(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    patterns = model.selection.drop
    if beside := [name for name in model.beside if not patterns.match(name)]:
        cause = f"the model is under {model.prefix!r}, but these weights are outside that: {some(beside)}"
        fix = f"{RIGHT_ORIGIN} If they are no part of the model, pass --prefix {model.prefix!r}."
        raise Refusal(model.where, cause, fix)
    dropped = set(filter(patterns.match, model.state.weights))
    state = model.state.rearranged(lambda tensors: without(tensors, dropped))
    return replace(model, state=state, beside=(), dropped=[*model.dropped, *model.beside, *dropped])


def trim_vocabulary(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    if conversion.vocab_size is None:
        return model
    return replace(model, state=vocabulary.trimmed(model.state, conversion.vocab_size))


def rename_for_disk(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    """Patterns may be written for the names in memory or for those on disk, so this drops again."""
    if model.is_adapter:
        return model
    return drop(replace(model, state=model.to_disk(model.state, model.origin), on_disk=True), conversion)


def account(model: TrainedModel, conversion: Conversion) -> TrainedModel:
    """List in the receipt what was dropped and filled."""
    unused_fills = conversion.fill_patterns().unused(model.filled)
    if unused_fills and not model.opened_origin.headers:
        model.opened_origin.model.require_tensors("only they can show what --fill-from-origin is to take")
    for pattern in model.selection.drop.unused(model.dropped) + unused_fills:
        log.warning("the pattern %r changed nothing", pattern)
    filled, dropped = (sorted(set(names), key=natural) for names in (model.filled, model.dropped))
    return model.with_details({"filled_from_origin": filled, "dropped": dropped})
