"""`--lora adapter`: an adapter alone, as peft saves it."""

import re
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.hf.weights.matching import TEXT_PART
from ckptjobs.models import lora
from ckptjobs.models.training.state import Tensors, without
from ckptjobs.pipeline.lora.adapter import Adapter

_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.[0-9]+")


def alone(adapter: Adapter) -> tuple[Tensors, dict[str, Any]]:
    """The adapter's own tensors and config, which peft loads over the origin."""
    _require_frozen_base(adapter)
    for module in adapter.parts.tokens:
        adapter.settings.tokens(module)
    ranks = {_as_trained(adapter, update.key): update.rank for update in adapter.updates}
    rank = Counter(ranks.values()).most_common(1)[0][0]
    parameters = [_as_trained(adapter, update.key) for update in adapter.updates if update.key == update.weight]
    modules = sorted(ranks.keys() - parameters, key=natural)
    is_conv1d = [one.transposed and not one.factors.embedding for one in adapter.updates if one.key != one.weight]
    config = {
        "fan_in_fan_out": any(is_conv1d),
        **adapter.settings.config,
        **_base_named(adapter),
        "r": rank,
        "rank_pattern": {f"^{re.escape(key)}": own for key, own in ranks.items() if own != rank},
        "target_modules": _target_modules(adapter, modules),
        "layers_to_transform": None,
        "layers_pattern": None,
        "exclude_modules": None,
        "modules_to_save": sorted(map(partial(_as_trained, adapter), adapter.parts.retrained_modules)) or None,
        "inference_mode": True,
    }
    if any(update.factors.magnitude is not None for update in adapter.updates):
        config["use_dora"] = True
    if parameters:
        config["target_parameters"] = parameters
    tensors = lora.adapter_tensors(adapter.parts)
    return {f"base_model.model.{_as_trained(adapter, name)}": tensor for name, tensor in tensors.items()}, config


def _require_frozen_base(adapter: Adapter) -> None:
    """An adapter over the origin is the trained model only if training left all else as the origin has it."""
    merge, name = "An adapter would lose that. Use --lora merge", adapter.origin.name
    if adapter.settings.base_changer:
        raise Refusal(adapter.where, f"{adapter.settings.base_changer} changed the base weights", f"{merge}.")
    if adapter.settings.config.get("bias") in ("all", "lora_only"):
        raise Refusal(adapter.where, "the base's biases were trained too", f"{merge}.")
    base = without({**adapter.base_beside, **adapter.parts.base}, adapter.parts.retrained)
    if base and not adapter.origin.model.tensors:
        cause = f"it holds base weights too, and {name} has none that would show whether training changed them"
        raise Refusal(adapter.where, cause, "Pass --origin-hf-dir with the base's weights, or use --lora merge.")
    if base and (changed := adapter.unlike_the_origin(base)):
        cause = f"these base weights are not those of {name}: {some(changed)}"
        raise Refusal(adapter.where, cause, f"{merge}, or name the right origin.")


def _base_named(adapter: Adapter) -> dict[str, str | None]:
    """Unless the trainer's config names it."""
    if adapter.settings.config.get("base_model_name_or_path"):
        return {}
    name, commit = adapter.origin.name, adapter.origin.model.commit
    return {"base_model_name_or_path": name.partition("@")[0] if commit else name, "revision": commit}


def _as_trained(adapter: Adapter, name: str) -> str:
    name = name.replace(TEXT_PART, "", 1) if adapter.text_only else name
    return name.removeprefix("model.") if adapter.is_headless else name


def _selects(targets: Collection[str], module: str) -> bool:
    """As peft reads a list of `target_modules`."""
    words = module.split(".")
    return any(".".join(words[first:]) in targets for first in range(len(words)))


def _target_modules(adapter: Adapter, modules: list[str]) -> list[str] | str:
    """A list, which every server reads, unless peft would take its names to mean other modules too."""
    others: set[str] = set()
    for name in adapter.model.in_memory:
        words = _as_trained(adapter, name).split(".")
        others.update(".".join(words[:count]) for count in range(1, len(words) + 1))
    # peft takes the names that experts have on disk for the stacks that they make in memory.
    others.update(name.removesuffix(".weight") for name in adapter.model.on_disk if ".experts." in name)
    others.difference_update(
        modules, (_as_trained(adapter, one.weight).removesuffix(".weight") for one in adapter.updates)
    )
    others.difference_update(_as_trained(adapter, adapter.model.memory_name(one.weight)) for one in adapter.updates)
    # It finds such a stack by an expert's name without the number.
    stacks = {_EXPERT_NUMBER.sub("", module) for module in modules}
    others -= stacks
    for targets in ({module.rpartition(".")[2] for module in modules}, {*modules, *stacks}):
        if not any(_selects(targets, other) for other in others):
            return sorted(targets, key=natural)
    return "|".join(map(re.escape, modules))
