"""A Megatron checkpoint as a model: its tensors under Megatron's names, or under a Hugging Face config's."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.values import same_bits
from ckptjobs.models.config import Config
from ckptjobs.models.families import family_of
from ckptjobs.models.family import Family
from ckptjobs.models.megatron_args import Args, beyond_flags, model_args
from ckptjobs.models.megatron_shapes import model_shapes, require_shapes
from ckptjobs.trainers.huggingface.expected import is_derived
from ckptjobs.trainers.huggingface.fitting import as_flags
from ckptjobs.trainers.megatron import checks as megatron_checks
from ckptjobs.trainers.megatron import names
from ckptjobs.trainers.megatron.checkpoint import Checkpoint, Skip, count_in

# Megatron compares these with its own on loading, or reads them, whatever the model.
ALWAYS_SAVED = {
    "add_position_embedding": True,
    "make_vocab_size_divisible_by": 128,
    "tokenizer_type": "HuggingFaceTokenizer",
    "data_parallel_random_init": False,
}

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


def _canonical(stored: Mapping[str, Lazy], family: Family, config: Config, args: Args) -> dict[str, Lazy]:
    """Exactly the tensors that Megatron will build from `args`."""
    where = config.where
    tensors, left = family.to_megatron(stored, config, where)
    mtp_layers = names.layer_count(tensors, "mtp")
    for name, source in family.copies(config, mtp_layers).items():
        original = stored.get(source, tensors.get(names.EMBEDDING))
        if name in left and original and same_bits(left[name], original):
            del left[name]
    refuse_strangers([name for name, t in left.items() if not is_derived(name, t)], stored, family, where)
    tied = None if args["untie_embeddings_and_output_weights"] else tensors.pop(names.OUTPUT, None)
    if tied and not same_bits(tensors.setdefault(names.EMBEDDING, tied), tied):
        raise config.refuse("tie_word_embeddings is true, but lm_head.weight differs from the embeddings")

    shapes = model_shapes(family, config, args, mtp_layers)
    require_shapes(tensors, shapes, where, config)
    if missing := sorted(shapes.keys() - tensors.keys(), key=natural):
        cause = f"its config calls for tensors that it lacks, in Megatron's names {some(missing)}"
        raise Refusal(where, cause, "Use the whole model, with its own config.")
    if spare := [name for name in tensors if name not in shapes and not name.startswith(names.TOWERS)]:
        raise Refusal(where, f"no Megatron model of this config has {some(spare)}", "Use the model's own config.")
    return tensors


def _precision(tensors: Mapping[str, Lazy]) -> dict[str, Any]:
    dtype = tensors[names.EMBEDDING].dtype.name
    return {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}


@dataclass(frozen=True)
class Imported:
    tensors: dict[str, Lazy]
    """Under Megatron's canonical names."""
    args: Args
    """The arguments that make Megatron build this model."""
    prefix: str
    """What stands before the language model's names in the files."""


def from_hf(stored: Mapping[str, Lazy], hf_config: Mapping[str, Any], where: str) -> Imported:
    """`stored` have Hugging Face's names on disk, and must be exactly the tensors that the config describes."""
    family, config = family_of(hf_config, where)
    args = model_args(family, config)
    tensors = _canonical(stored, family, config, args)
    args |= {"mtp_num_layers": names.layer_count(tensors, "mtp") or None, **_precision(tensors)}
    for what in beyond_flags(family, config):
        log.warning("the printed flags do not describe the model's %s", what)
    if any(name.startswith(names.TOWERS) for name in tensors):
        return Imported(tensors, args | dict(family.tower_args), names.LANGUAGE_MODEL)
    return Imported(tensors, args, "")
