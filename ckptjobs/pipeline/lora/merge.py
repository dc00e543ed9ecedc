"""`--lora merge`: an adapter added to its base."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.core.patterns import Patterns
from ckptjobs.hf.config import text_section
from ckptjobs.hf.edited import EditedModel
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.quantization import dequantizing
from ckptjobs.hf.weights import precision
from ckptjobs.hf.weights.adapter_config import UNMERGEABLE
from ckptjobs.models import lora
from ckptjobs.models.training.state import Tensors
from ckptjobs.pipeline.lora.adapter import Adapter, Update
from ckptjobs.tensors.dtypes import FLOAT32, DType
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import cast, same_bits

_NO_TIED_MODEL = "A tied model cannot hold that. Use --lora adapter."
_SAMPLED_WEIGHTS = 8
_MUCH_ROUNDED_AWAY = 0.1


@dataclass(frozen=True)
class Merged:
    weights: Tensors
    """Under their names in memory. Frozen weights that the save lacks, and that no factor changes, are not here."""
    filled: list[str]
    """The names on disk that were taken from the origin."""
    fill: Patterns
    """What else may be taken from it."""
    origin: Origin
    """Untied, if training has made the two sides of a tie differ."""
    details: dict[str, object]


def merged(adapter: Adapter, fill: Patterns, dtype: str | None) -> Merged:
    """With a `dtype` the sums stay float32 until the cast: the base's dtype might lose a small update."""
    adapter.settings.require_none_of(UNMERGEABLE, "Use --lora adapter.")
    origin = _untied(adapter) or adapter.origin
    if adapter.is_saved_alone and not adapter.base_beside:
        fill = Patterns(["*"])
    saved = {**adapter.base_beside, **adapter.parts.base}
    tensors, filled = saved | adapter.parts.retrained, list[str]()
    ties = {**{kept: name for name, kept in adapter.model.tied.items()}, **adapter.model.tied}

    def base(name: str) -> tuple[Lazy, DType]:
        """The weight before the merge, and its dtype after it."""
        weight = adapter.parts.retrained.get(name, saved.get(name, saved.get(ties.get(name, ""))))
        if weight is None:
            weight, own_dtype, stored = _frozen(adapter, name, ties.get(name), fill)
            filled.extend(stored)
        else:
            own_dtype = weight.dtype
        return weight, FLOAT32 if dtype and own_dtype.size < 4 else own_dtype

    samples, rounded_to = [], None
    for number, update in enumerate(adapter.updates):
        if update.weight not in adapter.parts.base and adapter.settings.base_changer:
            cause = f"{adapter.settings.base_changer} changed the base weights, and it lacks them, as {update.weight}"
            raise Refusal(adapter.where, cause, "The factors do not fit the origin's weights. Merge them with peft.")
        weight, own_dtype = base(update.weight)
        tensors[update.weight] = _sum(adapter, update, weight, own_dtype)
        if number % -(-len(adapter.updates) // _SAMPLED_WEIGHTS) == 0:
            if update.transposed:  # DoRA would read all of it
                update = update._replace(factors=replace(update.factors, magnitude=None))
            samples.append((weight, _sum(adapter, update, weight, FLOAT32)))
            rounded_to = precision.named_dtype(dtype, origin) if dtype else own_dtype
    for module, rows in adapter.parts.tokens.items():
        name = f"{module}.weight"
        table = cast(*base(name), name)
        tensors[name] = lora.with_rows(table, adapter.settings.tokens(module), rows, f"{adapter.where}: {name}")
        tensors |= {tied: tensors[name] for tied, kept in adapter.model.tied.items() if kept == name}  # as peft does
    return Merged(tensors, filled, fill, origin, _rounding(samples, rounded_to))


def _sum(adapter: Adapter, update: Update, weight: Lazy, dtype: DType) -> Lazy:
    scale, where = adapter.scales[update.weight], f"{adapter.where}: {update.weight}"
    return lora.merged(weight, update.factors, scale, update.transposed, dtype, where)


def _rounding(samples: Sequence[tuple[Lazy, Lazy]], dtype: DType | None) -> dict[str, object]:
    """Say so if 16 bits lose much of the update. peft's own merge loses as much."""
    share = lora.share_rounded_away(samples, dtype) if dtype and dtype.size == 2 else 0
    if share < _MUCH_ROUNDED_AWAY:
        return {}
    log.warning("%s rounds away about %.0f%% of the LoRA update; --dtype float32 would keep it", dtype, 100 * share)
    return {"lora_update_rounded_away": round(share, 2)}


def _untied(adapter: Adapter) -> Origin | None:
    """The origin without its tie, if the run trained both sides apart. Training only one side is refused."""
    parts = adapter.parts
    adapted = {update.weight for update in adapter.updates}
    saved = parts.base | parts.retrained
    apart: list[str] = []
    for pair in adapter.model.tied.items():
        changed = [name for name in pair if name in adapted or name in parts.retrained]
        if not changed and adapter.is_saved_alone and not adapter.settings.config.get("ensure_weight_tying"):
            changed = _unmarked_copies(adapter, pair)
        if len(changed) == 1:
            cause = f"the origin ties {changed[0]} to another weight, but training changed only this one"
            raise Refusal(adapter.where, cause, _NO_TIED_MODEL)
        if changed and not (adapted.isdisjoint(pair) and same_bits(saved[pair[0]], saved[pair[1]])):
            apart += pair
    if not apart:
        return None
    config = deepcopy(adapter.origin.config)
    config["tie_word_embeddings"] = text_section(config)["tie_word_embeddings"] = False
    origin = adapter.origin.with_model(EditedModel(adapter.origin.model, config))
    # To T5 and its kind, that key also says how the outputs are scaled.
    if config.get("is_encoder_decoder") or not origin.require_architecture().tied.keys().isdisjoint(apart):
        raise Refusal(adapter.where, f"this model ties {some(apart)}, but they were trained apart", _NO_TIED_MODEL)
    log.info("%s were trained apart, so the output's config unties them", " and ".join(apart))
    return origin


def _unmarked_copies(adapter: Adapter, pair: Sequence[str]) -> list[str]:
    """A save of the adapter alone has `modules_to_save` under plain names, and only a config says so."""
    held = {name: adapter.parts.base[name] for name in pair if name in adapter.parts.base}
    return list(held) if len(held) == 2 or (held and adapter.unlike_the_origin(held)) else []


def _frozen(adapter: Adapter, name: str, tied_to: str | None, fill: Patterns) -> tuple[Lazy, DType, list[str]]:
    """The origin's weight, the dtype that stands for its own, and its names on disk."""
    if name not in adapter.model.in_memory and name not in adapter.origin.plain_headers:
        cause = f"{name} is no weight of the origin, so its LoRA factors cannot be merged"
        raise Refusal(adapter.where, cause, "Use --lora adapter.")
    stored = adapter.model.disk_names(name) if name in adapter.model.in_memory else [name]
    if not all(map(fill.match, stored)):
        fix = "If it was frozen, add --fill-from-origin '*'"
        raise Refusal(adapter.where, f"it lacks {name}, which LoRA factors are to be merged into", fix)
    available = adapter.origin.model.require_tensors("the adapter was saved without its base")
    if tied_to and stored[0] not in adapter.origin.values(FLOAT32):
        return _frozen(adapter, tied_to, None, fill)
    tensors = dequantizing.from_origin(stored, adapter.origin, FLOAT32)
    weight = adapter.model.to_memory(tensors)[name] if name in adapter.model.in_memory else tensors[name]
    is_quantized = available.get(stored[0]) is not tensors[stored[0]]
    return weight, precision.plain_dtype(available, None) if is_quantized else weight.dtype, stored
