"""A Megatron checkpoint as a model: its tensors under Megatron's names, or under a Hugging Face config's."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.formats.megatron import names
from ckptjobs.formats.megatron.checkpoint import Checkpoint, Skip, count_in
from ckptjobs.jobs.shared.hf_output import as_flags
from ckptjobs.layouts import megatron_checks
from ckptjobs.layouts.families import family_of
from ckptjobs.layouts.family import Family
from ckptjobs.layouts.megatron_args import model_args
from ckptjobs.layouts.megatron_shapes import model_shapes, require_shapes

# The first row whose marks all occur in the names is the guess.
_GUESSES = (
    ("deepseek_v32", ".wq_b."),
    ("deepseek_v3", ".linear_kv_up_proj."),
    ("qwen3_next", ".in_proj_qkvz."),
    ("qwen3_5_moe", ".linear_attn.", ".router."),
    ("qwen3_5", ".linear_attn."),
    ("gpt_oss", ".softmax_offset"),
    ("minimax_m2", ".self_attention.q_norm."),
    ("glm4", ".post_mlp_layernorm."),
    ("glm4_moe", ".expert_bias"),
    ("qwen2_moe", ".shared_experts.gate_weight"),
    ("qwen3_moe", ".router.", ".q_layernorm."),
    ("mixtral", ".router."),
    ("qwen3_vl", "vision_model."),
    ("qwen3", ".q_layernorm."),
    ("mimo", ".eh_proj.", ".linear_qkv.bias"),
    ("qwen2", ".linear_qkv.bias"),
    ("llama", ".linear_qkv."),
)


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    """From headers alone. A degree is None where the checkpoint does not say, and the family is a guess."""
    saved = "\n".join(checkpoint.saved_names())
    return {
        "format": checkpoint.format,
        **{name: getattr(checkpoint.degrees, name, None) for name in ("tp", "pp", "ep")},
        "family": next((family for family, *marks in _GUESSES if all(mark in saved for mark in marks)), None),
        "optimizer_bytes": checkpoint.optimizer_bytes(),
    }


def tensors(checkpoint: Checkpoint) -> dict[str, Lazy]:
    """Whole tensors under the canonical names, the same for all formats and degrees."""
    weights = checkpoint.weights()
    words = count_in(checkpoint.args, "vocab_size", checkpoint.folder)
    for name in weights.keys() & {names.EMBEDDING, names.OUTPUT}:
        if words and weights[name].shape[:1] > (words,):
            weights[name] = weights[name].narrow(0, 0, words)
    return weights


@dataclass(frozen=True)
class Converted:
    tensors: dict[str, Lazy]
    mtp: set[str]
    """The names of multi-token-prediction layers' tensors, which transformers does not build."""


def _trimmed(weights: Mapping[str, Lazy], words: int, asker: str, where: Path) -> dict[str, Lazy]:
    result = dict(weights)
    for name in sorted(weights.keys() & {names.EMBEDDING, names.OUTPUT}):
        if weights[name].shape[:1] < (words,):
            cause = f"{name} is {weights[name]}, too few rows for the vocabulary of {words} that {asker} asks for"
            raise Refusal(where, cause, "Rows are never invented. Pass --vocab-size with the size that was trained.")
        result[name] = weights[name].narrow(0, 0, words)
    return result


def refuse_strangers(left: Collection[str], given: Collection[str], family: Family, where: str) -> None:
    """No tensor is dropped unasked. `left` are those of `given` that no rule took."""
    if strangers := sorted(left, key=natural):
        flags = as_flags("--drop", strangers, set(given).difference(left))
        cause = f"a {family.name} model with this config has no place for {some(strangers)}"
        raise Refusal(where, cause, f"Check that the config is this model's. To leave them out, add {flags}")


def convert(
    checkpoint: Checkpoint,
    hf_config: Mapping[str, Any],
    origin: str,
    *,
    on_disk: Container[str] = (),
    flags: Mapping[str, Any] | None = None,
    vocab_size: int | None = None,
    skip: Skip = lambda name: False,
) -> Converted:
    """`on_disk` are the origin's names, which choose between ways of storing a tensor, such as stacked experts."""
    family, config = family_of(hf_config, origin)
    expected, where = model_args(family, config), str(checkpoint.folder)
    weights = checkpoint.weights(skip)
    compared = dict(expected)
    if names.OUTPUT in weights and not expected["untie_embeddings_and_output_weights"]:
        del compared["untie_embeddings_and_output_weights"]  # its bits will tell whether it is a copy
    megatron_checks.check(checkpoint.args, compared, where, origin)
    megatron_checks.check(flags or {}, compared, "the command line", origin)
    if (layers := names.layer_count(weights)) != config.layers:
        cause = f"it has {layers} layers, but {origin} has {config.layers}"
        raise Refusal(where, cause, "Name the origin that this model was trained from.")

    words = expected["vocab_size"] = vocab_size or config.vocabulary
    weights = _trimmed(weights, words, "--vocab-size" if vocab_size else origin, checkpoint.folder)
    if not vocab_size and (trained := count_in(checkpoint.args, "vocab_size", checkpoint.folder) or 0) > words:
        log.warning("keeping %s's %d words, of %d in args; --vocab-size would keep more", origin, words, trained)
    mtp_layers = names.layer_count(weights, "mtp") if family.mtp else 0
    shapes = model_shapes(family, config, expected, min(mtp_layers, config.layers))
    require_shapes(weights, shapes, where, config)

    extra = {name: weights.pop(name) for name in list(weights) if name.startswith("mtp.")}
    (main, left), (mtp, left_of_mtp) = (family.to_hf(part, config, where, on_disk) for part in (weights, extra))
    refuse_strangers(left | left_of_mtp, weights | extra, family, where)
    lacking = [name for name in shapes if name.startswith("mtp.") and name not in extra]
    if lacking and not any(name in on_disk for name in mtp):  # else the origin's names will show what is missing
        raise Refusal(where, f"its MTP layers lack {some(lacking)}", "To leave the layers out, add --drop 'mtp.*'.")
    embedding = main.get(f"{family.root}embed_tokens.weight")
    for name, source in family.copies(config, mtp_layers).items():
        if name in on_disk and (tensor := main.get(source, embedding)):
            mtp[name] = tensor
    return Converted(main | mtp, set(mtp))
