"""The flags that make Megatron build an imported model, or a refusal where they would build another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptjobs.core.errors import Refusal, log
from ckptjobs.trainers.megatron import flags, names
from ckptjobs.trainers.megatron.huggingface import Imported


@dataclass(frozen=True)
class ModelFlags:
    args: Mapping[str, Any]
    trainer: str
    """What builds the model, and how it ends the sentence "Train it with"."""
    details: dict[str, object]
    """For the receipt."""


def _gives_mtp_experts(imported: Imported) -> bool:
    """The command line builds a multi-token-prediction layer like the last layer."""
    last = f"decoder.layers.{names.layer_count(imported.tensors) - 1}."
    routed = [name for name in imported.tensors if names.is_routed(name)]
    sparse = {prefix for prefix in (last, "mtp.") for name in routed if name.startswith(prefix)}
    return bool(imported.args.get("mtp_num_layers")) and sparse == {last}


def _gaps(imported: Imported, by_flags: bool) -> list[str]:
    gaps = [f"no flag describes its {what}" for what in imported.model.beyond_flags()]
    if imported.model.family.caveat:
        gaps.append(imported.model.family.caveat)
    if by_flags:
        gaps += flags.gaps(imported.args)
    if by_flags and _gives_mtp_experts(imported):
        gaps.append("--mtp-num-layers builds a layer with experts, and this model's has none")
    return gaps


def _trainer(imported: Imported, by_flags: bool) -> str:
    if not by_flags:
        return "Megatron-Bridge, which alone builds its layers, at this layout"
    if own := imported.model.built_by_trainer():
        return f"a trainer that builds its {' and '.join(own)}, and these flags"
    if imported.args.get("multi_latent_attention") and not imported.args.get("q_lora_rank"):
        return (
            "Megatron-Bridge, or with Megatron up to 0.18. A later command line puts a norm into linear_q_proj, "
            "and cannot load it. The flags are"
        )
    return "these flags"


def of(imported: Imported, allow_incomplete: bool) -> ModelFlags:
    """There are none for a model that only Bridge builds: the parser would reject them, or build another model."""
    by_flags = not any("Megatron-Bridge" in what for what in imported.model.built_by_trainer())
    gaps, where = _gaps(imported, by_flags), imported.model.config.where
    if gaps and not allow_incomplete:
        fix = (
            "If your trainer sets that itself, in its model's config or code, pass --allow-incomplete-flags to "
            "hf-to-megatron or migrate."
        )
        raise Refusal(where, f"Megatron's flags would not build this model: {'; '.join(gaps)}", fix)
    if gaps:
        log.warning("the printed flags alone do not build this model: %s", "; ".join(gaps))
    details: dict[str, object] = {"incomplete_flags": gaps} if gaps else {}
    return ModelFlags(imported.args if by_flags else {}, _trainer(imported, by_flags), details)
