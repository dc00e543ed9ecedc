"""`--lora`: an adapter's true settings, and the two things that can be made of it."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.plan import File, json_file
from ckptjobs.core.reader import Reader
from ckptjobs.core.sources import read_json
from ckptjobs.core.values import cast, gap
from ckptjobs.formats import safetensors_file
from ckptjobs.models import lora
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.huggingface.expected import Target, is_derived
from ckptjobs.trainers.runs import Save

CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Settings:
    """peft's config of the adapter, of which alpha at least is known. The weights show all else but `use_rslora`."""

    config: Mapping[str, Any]

    def alpha(self, module: str) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(own, self.config["lora_alpha"]))

    def scale(self, module: str, rank: int) -> float:
        return self.alpha(module) / (float(rank**0.5) if self.config.get("use_rslora") else rank)


def settings(save: Save, alpha: float | None, given: Path | None, adapted: lora.Adapted) -> Settings:
    near = (folder / CONFIG for folder in (save.folder, save.folder / "lora_adapter", save.home))
    path = given or next(filter(Path.exists, near), None)
    if path is None:
        if alpha is None:
            cause = f"LoRA's alpha is not in the weights, and there is no {CONFIG} beside them"
            raise Refusal(save.folder, cause, f"Pass --lora-alpha, or the trainer's {CONFIG} as --lora-config.")
        return Settings({"peft_type": "LORA", "lora_alpha": int(alpha) if alpha.is_integer() else alpha})
    found = Settings(read_json(path))
    try:
        for module in adapted.factors:
            found.alpha(module)
    except (KeyError, TypeError, ValueError, AttributeError, re.error):
        raise Refusal(
            path, "it gives no usable lora_alpha or alpha_pattern", f"Use the {CONFIG} that peft wrote."
        ) from None
    if alpha not in (None, found.config.get("lora_alpha")):
        cause = f"it says lora_alpha is {found.config.get('lora_alpha')}, but --lora-alpha says {alpha}"
        raise Refusal(path, cause, "Leave out --lora-alpha, or name the right file with --lora-config.")
    if not found.config.get("rank_pattern") and (
        ranks := {f.rank for f in adapted.factors.values()} - {found.config.get("r")}
    ):
        cause = f"it says r is {found.config.get('r')}, but the weights have rank {some(sorted(ranks))}"
        raise Refusal(path, cause, "Name the right file with --lora-config.")
    return found


def merge(
    adapted: lora.Adapted, config: Settings, target: Target, frozen: Callable[[str], Lazy], where: Path
) -> dict[str, Lazy]:
    """`frozen(name)` gives a base weight that the checkpoint lacks."""
    model = target.require_architecture()
    tensors = adapted.base | adapted.retrained
    tied = {*model.tied, *model.tied.values()}
    for module, factors in adapted.factors.items():
        name = f"{module}.weight"
        if name in tied or (name not in model.in_memory and name not in tensors):
            cause = f"{name} is {'tied to another weight' if name in tied else 'no weight of the origin'}"
            raise Refusal(where, f"{cause}, so its LoRA factors cannot be merged", "Use --lora adapter.")
        weight = tensors[name] if name in tensors else frozen(name)
        scale = config.scale(module, factors.rank)
        tensors[name] = lora.merged(weight, factors, scale, model.is_transposed(module), f"{where}: {name}")
    return tensors


def require_frozen_base(base: Mapping[str, Lazy], target: Target, where: Path) -> None:
    """An adapter over the origin is the trained model only if training left all else as the origin has it."""
    if not base:
        return
    if not (stored := target.origin.tensors):
        log.warning(
            "%s has no weights, so nothing shows that training left the base model as it was", target.origin.name
        )
        return
    tied = target.by_transformers().tied
    changed = []
    with Reader() as reader:
        for name, ours in base.items():
            theirs = stored.get(name, stored.get(tied.get(name, "")))
            if is_derived(name, ours):
                continue
            if theirs is None or theirs.shape != ours.shape or gap(ours, cast(theirs, ours.dtype, name), reader).count:
                changed.append(name)
    if changed:
        cause = f"these base weights are not those of {target.origin.name}: {some(sorted(changed, key=natural))}"
        raise Refusal(where, cause, "An adapter would lose that. Use --lora merge, or name the right origin.")


def adapter_files(adapted: lora.Adapted, tensors: Mapping[str, Lazy], config: Settings, target: Target) -> list[File]:
    model = target.require_architecture()
    ranks = {module: factors.rank for module, factors in adapted.factors.items()}
    rank = Counter(ranks.values()).most_common(1)[0][0]
    written = {
        "base_model_name_or_path": target.origin.name,
        "fan_in_fan_out": any(model.is_transposed(m) and not f.embedding for m, f in adapted.factors.items()),
        **config.config,
        "r": rank,
        "rank_pattern": {f"^{re.escape(module)}": own for module, own in ranks.items() if own != rank},
        "target_modules": "|".join(map(re.escape, sorted(ranks, key=natural))),
        "layers_to_transform": None,
        "layers_pattern": None,
        "exclude_modules": None,
        "modules_to_save": sorted(adapted.retrained_modules) or None,
        "inference_mode": True,
    }
    return [safetensors_file.file(hf.ADAPTER_WEIGHTS, tensors), json_file(CONFIG, written)]
