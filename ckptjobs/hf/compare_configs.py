"""Comparing the config that a trainer saved beside its weights with the origin's.

The output gets the origin's settings. Where the run's differ, the output would compute what the run did not.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, log
from ckptjobs.hf.config import text_section
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile

# Keys that do not change what a loaded model computes, and the ids of special tokens, which the output takes.
_INERT = re.compile(
    r"_.*|.*_version|(torch_)?dtype|name_or_path|architectures|auto_map|use_cache|return_dict|output_.*|problem_type"
    r"|.*(dropout|pdrop|layerdrop|drop_path|initializer|init_std|loss_coef|aux_loss|jitter|attn_implementation).*"
    r"|gradient_checkpointing|quantization_config|pretraining_tp|\w+_token_(id|index)|label2id|chunk_size_feed_forward"
    r"|num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_modules|use_mtp|task_specific_params"
)
_ABSENT = "not set"
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_ROPE_KEYS_AT_THE_TOP = ("rope_theta", "partial_rotary_factor")


def saved_model(surroundings: Sequence[Location]) -> ModelFolder | None:
    """The folder in which the trainer described its model, if it did."""
    return RunFiles(surroundings).model


def model_type(surroundings: Sequence[Location]) -> str | None:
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


def differences(saved: ModelFolder | None, origin: Origin) -> list[str]:
    """Meanings are compared, not bytes. Where the keys that matter are equal, transformers is not needed."""
    if saved is None or (saved.folder == origin.folder and saved.config == origin.config):
        return []

    def compared(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        run, base = _comparable(ours, theirs)
        keys = (key for key in run | base if not (origin.vocab_size and key.rpartition(".")[2] == "vocab_size"))
        pairs = {key: (run.get(key, _ABSENT), base.get(key, _ABSENT)) for key in keys}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    if not compared(saved.config, origin.config):
        return []
    from ckptjobs.hf.modeling.loaded_settings import model_source, with_defaults

    found = compared(*with_defaults([saved, origin.model], origin.trust_remote_code))
    if any(_ABSENT in pair for pair in found.values()):
        own_code = [path for name, path in origin.model.side_files().items() if name.endswith(".py")]
        paths = [*own_code, *model_source(origin.config)]
        source = "\n".join(SourceFile(path).whole(limits.JSON_BYTES).decode(errors="replace") for path in paths)
        found = {key: pair for key, pair in found.items() if _matters(key, pair, source)}
    return [f"{key} is {ours!s:.80} in the run and {theirs!s:.80} there" for key, (ours, theirs) in found.items()]


def _matters(key: str, pair: tuple[Any, Any], source: str) -> bool:
    """A key that one side lacks matters unless the model's `source` ignores it, or gives it this very default."""
    if _ABSENT not in pair or "rope_parameters." in key:
        return True
    name, value = key.rpartition(".")[2], pair[pair[0] == _ABSENT]
    if name == "head_dim":  # the tensors' shapes show it
        return False
    defaults = []
    for text in re.findall(rf"""\b{re.escape(name)}(?:: [^=\n]+ =|=|["'],) ?([^,\n)]+)""", source):
        with suppress(ValueError, SyntaxError):
            defaults.append(ast.literal_eval(text))
    if defaults:
        return any(default != value for default in defaults)
    return value is not None and (not source or bool(re.search(rf"\b{re.escape(name)}\b", source)))


def require_none(found: Sequence[str], origin: Origin, where: Location, *, allowed: bool) -> None:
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
