"""The config and tokenizer that a trainer saved beside its weights, held against the origin's.

The output gets the origin's. Where the run's mean something else, the output would compute what the run did not.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ckptjobs.core import limits, storage
from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.sources import SourceFile
from ckptjobs.trainers.huggingface.config import text_section
from ckptjobs.trainers.huggingface.folder import CONFIG, Model
from ckptjobs.trainers.huggingface.origin import Origin

_SUBFOLDERS = ("huggingface", ".hf_metadata", "tokenizer")  # verl, NeMo Automodel, Megatron-Bridge
_VOCABULARY_FILE = re.compile(r"tokenizer\.(json|model)|vocab\.(json|txt)|spiece\.model|.*\.tiktoken|tiktoken\.model")
_TOKENIZER_FILE = re.compile(
    rf"{_VOCABULARY_FILE.pattern}|(tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json"
    r"|merges\.txt|chat_template\.jinja"
)
# Keys that do not change what a loaded model computes. Trainers set the ids of special tokens from the tokenizer.
_INERT = re.compile(
    r"_.*|.*_version|(torch_)?dtype|name_or_path|architectures|auto_map|use_cache|return_dict|output_.*|problem_type"
    r"|.*(dropout|pdrop|layerdrop|drop_path|initializer|init_std|loss_coef|aux_loss|jitter|attn_implementation).*"
    r"|gradient_checkpointing|quantization_config|pretraining_tp|(bos|eos|pad)_token_id|label2id|chunk_size_feed_forward"
    r"|num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_modules|use_mtp|task_specific_params"
)
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_ROPE_KEYS_AT_THE_TOP = ("rope_theta", "partial_rotary_factor")


def _folders(surroundings: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    for outer in surroundings:
        names = storage.names(outer)
        yield outer, names
        for name in _SUBFOLDERS:
            if name in names:
                yield outer / name, storage.names(outer / name)


def saved_model(surroundings: Sequence[Path]) -> Model | None:
    """The folder in which the trainer described its model, if it did."""
    for folder, names in _folders(surroundings):
        model = Model(folder, is_saved_by_trainer=True)
        if CONFIG in names and isinstance(model.config.get("model_type"), str):
            return model
    return None


def model_type(surroundings: Sequence[Path]) -> str | None:
    model = saved_model(surroundings)
    return model.config["model_type"] if model else None


def _flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The keys that matter, by their dotted paths, with rotary settings spelt as transformers 5 spells them."""
    rope: dict[str, Any] = next((config[key] for key in _ROPE_KEYS if isinstance(config.get(key), dict)), {})
    rope = {key: config[key] for key in _ROPE_KEYS_AT_THE_TOP if config.get(key) is not None} | rope
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type") or "default"
    flat = {f"{prefix}rope_parameters.{key}": value for key, value in rope.items()}
    for key, value in config.items():
        if _INERT.fullmatch(str(key)) or key in (*_ROPE_KEYS, *_ROPE_KEYS_AT_THE_TOP):
            continue
        if isinstance(value, dict) and key.endswith("_config") and prefix.count(".") < limits.NESTING:
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _comparable(run: dict[str, Any], origin: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run that trained only the text part of a multimodal origin saved that part's config."""
    if "text_config" in origin and "text_config" not in run and run["model_type"] != origin.get("model_type"):
        ties = {key: origin[key] for key in ("tie_word_embeddings",) if key in origin}
        origin = text_section(origin) | ties
    return _flat(run), _flat(origin)


def _config_differences(saved: Model, origin: Origin) -> list[str]:
    run, theirs = _comparable(saved.config, origin.config)
    if run == theirs:
        return []
    from ckptjobs.trainers.huggingface.meanings import with_defaults

    run, theirs = _comparable(*with_defaults([saved, origin.model], origin.trust_remote_code))
    # A key that one side lacks even now is one that the model's class does not read.
    keys = [key for key in run | theirs if (key in run and key in theirs) or "rope_parameters." in key]
    if origin.vocab_size:
        theirs |= {key: origin.vocab_size for key in ("vocab_size", "text_config.vocab_size") if key in theirs}
    differing = [key for key in keys if run.get(key) != theirs.get(key)]
    return [f"{key} is {run.get(key)!s:.80} in the run and {theirs.get(key)!s:.80} there" for key in differing]


def tokenizer_names(folder: Path) -> list[str]:
    return list(filter(_TOKENIZER_FILE.fullmatch, storage.names(folder)))


def has_vocabulary(names: Sequence[str]) -> bool:
    return any(map(_VOCABULARY_FILE.fullmatch, names))


def saved_tokenizer(surroundings: Sequence[Path]) -> Path | None:
    return next((folder for folder, names in _folders(surroundings) if has_vocabulary(names)), None)


def _tokenizer_files(folder: Path) -> dict[str, bytes]:
    return {name: SourceFile(folder / name).whole(limits.JSON_BYTES) for name in tokenizer_names(folder)}


def _tokenizer_differences(surroundings: Sequence[Path], origin: Origin) -> list[str]:
    saved = saved_tokenizer(surroundings)
    if saved is None or saved == origin.folder:
        return []
    if not has_vocabulary(storage.names(origin.folder)):
        log.warning("%s has no tokenizer, so the output has none. The run's is in %s", origin.name, saved)
        return []
    if _tokenizer_files(saved) == _tokenizer_files(origin.folder):
        return []
    from ckptjobs.trainers.huggingface.meanings import tokenizer_differences

    return tokenizer_differences(saved, origin.folder, origin.trust_remote_code)


def differences(surroundings: Sequence[Path], origin: Origin) -> list[str]:
    """Meanings are compared, not bytes. Where the bytes are equal, transformers is not needed."""
    saved = saved_model(surroundings)
    in_config = _config_differences(saved, origin) if saved and saved.folder != origin.folder else []
    return in_config + _tokenizer_differences(surroundings, origin)


def require_none(found: Sequence[str], origin: Origin, where: Path, *, allowed: bool) -> None:
    if not found:
        return
    listed = "; ".join(found[:5]) + (f"; and {len(found) - 5} more" if found[5:] else "")
    if allowed:
        log.warning("the run disagrees with %s, whose settings the output gets: %s", origin.name, listed)
        return
    fix = (
        "The output would not compute what the run did. Name an origin with the run's settings, such as the folder in "
        "which the trainer saved them, or pass --allow-origin-mismatch to keep the origin's."
    )
    raise Refusal(where, f"the run disagrees with {origin.name}: {listed}", fix)
