"""An adapter's true settings. Each field of peft's `LoraConfig` is honoured or refused, and so is an unknown one."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, some
from ckptjobs.hf.file_names import ADAPTER_CONFIG
from ckptjobs.hf.weights.matching import TEXT_PART
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import read_json

_VERL_META = "lora_train_meta.json"

HONOURED = {
    *("peft_type", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights", "bias"),
    *("modules_to_save", "trainable_token_indices", "target_parameters", "ensure_weight_tying", "use_dora"),
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision"),
}
INERT = {
    # The weights and the origin's modules show these.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # These matter only during training, or only beside another field.
    *("lora_dropout", "inference_mode", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    "peft_version",
}
REFUSED = {
    "use_qalora": "QA-LoRA pools its inputs",
    "use_bdlora": "BD-LoRA's factors are block-diagonal",
    "lora_bias": "the adapter has biases of its own",
    "arrow_config": "Arrow routes between several adapters",
    "kasa_config": "KaSA changes the base and scales each rank",
    "monteclora_config": "MonteCLoRA has a sampler",
    "velora_config": "VeLoRA has a projection of its own",
    "megatron_config": "the factors are cut over Megatron's ranks",
}
UNMERGEABLE = {
    "alora_invocation_tokens": "activated LoRA applies only to some tokens",
    "layer_replication": "the adapter repeats layers that the origin has once",
}
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_BASE_CHANGING_STARTS = re.compile(r"pissa(_niter_[0-9]+)?|olora|corda|astra|loftq|lora_ga", re.IGNORECASE)
_BY_PEFT = "Merge or save the adapter with peft."
_AS_WRITTEN = f"Use the {ADAPTER_CONFIG} that peft wrote during training."


@dataclass(frozen=True)
class LoraChoice:
    mode: Literal["adapter", "merge"] | None = None
    alpha: float | None = None
    config: Location | None = None

    def require_mode(self, factors: Sequence[str], where: Location) -> None:
        if factors and not self.mode:
            cause = f"it holds unmerged LoRA weights, and the base alone is not the trained model: {some(factors, 2)}"
            raise Refusal(where, cause, "Pass --lora merge or --lora adapter to `ckptjobs convert`.")


@dataclass(frozen=True)
class Settings:
    """peft's config of the adapter, of which alpha at least is known."""

    config: Mapping[str, Any]
    where: Location

    def _for(self, name: str, pattern_key: str, key: str) -> Any:
        """The first pattern that matches decides, as in peft."""
        for pattern, value in (self.config.get(pattern_key) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", spelt) for spelt in (name, name.replace(TEXT_PART, "", 1))):
                return value
        return self.config.get(key)

    def alpha(self, name: str) -> float:
        alpha = self._for(name, "alpha_pattern", "lora_alpha")
        if type(alpha) not in (int, float) or not 0 < alpha < 1e30:
            cause = f"its alpha for {name} is {alpha!s:.50}, and only a positive number gives the trained model"
            raise Refusal(self.where, cause, f"{_AS_WRITTEN} Or pass --lora-alpha, without this file.")
        return float(alpha)

    def scale(self, name: str, rank: int) -> float:
        stated = self._for(name, "rank_pattern", "r")
        if stated not in (None, rank):
            cause = f"it says r is {stated!s:.50} for {name}, but the weights have rank {rank}"
            raise Refusal(self.where, cause, "Name the right file with --lora-config.")
        return self.alpha(name) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def names(self, key: str) -> list[str]:
        value = self.config.get(key) or []
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise Refusal(self.where, f"its {key} is not a list of names", _AS_WRITTEN)
        return value

    def tokens(self, module: str) -> list[int]:
        """The rows of this embedding that were trained singly."""
        listed = self.config.get("trainable_token_indices")
        if isinstance(listed, dict):
            listed = next((rows for name, rows in listed.items() if module.endswith(name)), None)
        if not isinstance(listed, list) or not all(type(row) is int for row in listed):
            cause = f"single tokens of {module} were trained, and no trainable_token_indices say which"
            raise Refusal(self.where, cause, f"Pass the trainer's {ADAPTER_CONFIG} as --lora-config.")
        return listed

    @property
    def base_changer(self) -> str | None:
        """The initialisation that took its first factors out of the base, as PiSSA does."""
        start = self.config.get("init_lora_weights")
        return start if isinstance(start, str) and _BASE_CHANGING_STARTS.fullmatch(start) else None

    def require_none_of(self, fields: Mapping[str, str], fix: str) -> None:
        for field, why in fields.items():
            if self.config.get(field):
                raise Refusal(self.where, f"it sets {field}: {why}, so this is not plain LoRA", fix)


def _require_lora(config: Mapping[str, Any], path: Location) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise Refusal(path, f"its peft_type is {config['peft_type']!s:.50}, not LORA", _BY_PEFT)


def require_lora_in(folder: Location) -> None:
    """peft's other methods save files of the same names."""
    if storage.exists(folder / ADAPTER_CONFIG):
        _require_lora(read_json(folder / ADAPTER_CONFIG), folder / ADAPTER_CONFIG)


def _checked(config: Mapping[str, Any], path: Location) -> Settings:
    settings = Settings(config, path)
    _require_lora(config, path)
    known = {*HONOURED, *INERT, *REFUSED, *UNMERGEABLE}
    if unknown := [field for field, value in config.items() if field not in known and value is not None]:
        cause = f"we do not know what these fields do to the model: {some(unknown)}"
        raise Refusal(path, cause, f"{_BY_PEFT} If they change nothing, pass a copy without them as --lora-config.")
    settings.require_none_of(REFUSED, _BY_PEFT)
    if config.get("init_lora_weights") not in _PLAIN_STARTS and not settings.base_changer:
        cause = f"we do not know whether init_lora_weights {config['init_lora_weights']!s:.50} changes the base"
        raise Refusal(path, cause, _BY_PEFT)
    try:
        for key in ("alpha_pattern", "rank_pattern"):
            for pattern in (config.get(key) or {}).keys():  # noqa: SIM118 (it must be a dict)
                re.compile(rf"(.*\.)?({pattern})")
    except (AttributeError, re.error):
        raise Refusal(path, f"its {key} is no table of regular expressions", _AS_WRITTEN) from None
    return settings


def _first(paths: Sequence[Location]) -> Location | None:
    return next(filter(storage.exists, paths), None)


def locate(surroundings: Sequence[Location], adapters: Iterable[str]) -> Location | None:
    """peft saves an adapter that has a name in a subfolder of that name, and verl in `lora_adapter`."""
    subfolders = [*sorted(name for name in adapters if "/" not in name), "", "lora_adapter"]
    return _first([folder / inner / ADAPTER_CONFIG for folder in surroundings for inner in subfolders])


def read(surroundings: Sequence[Location], choice: LoraChoice, adapters: Iterable[str]) -> Settings:
    """From the file that was named or is beside the weights, verl's note, and `--lora-alpha`. All must agree."""
    given, alpha = choice.config, choice.alpha
    path = given or locate(surroundings, adapters)
    meta_path = _first([folder / _VERL_META for folder in surroundings])
    config, meta = (read_json(file) if file else {} for file in (path, meta_path))
    stated = {str(path): config.get("lora_alpha"), str(meta_path): meta.get("lora_alpha"), "--lora-alpha": alpha}
    # verl's merger writes an alpha of 0 where it does not know the true one.
    alphas = {who: value for who, value in stated.items() if value or (value is not None and who == str(given))}
    if not alphas and not path:
        cause = f"LoRA's alpha is not in the weights, and there is no {ADAPTER_CONFIG} beside them"
        raise Refusal(surroundings[0], cause, f"Pass --lora-alpha, or the trainer's {ADAPTER_CONFIG} as --lora-config.")
    agreed = next(iter(alphas.values()), config.get("lora_alpha"))
    where = path or meta_path or surroundings[0]
    if any(value != agreed for value in alphas.values()):
        cause = f"LoRA's alpha is {' and '.join(f'{value!s:.50} by {who}' for who, value in alphas.items())}"
        raise Refusal(where, cause, "Leave out the one that is wrong.")
    if isinstance(agreed, float) and agreed.is_integer():
        agreed = int(agreed)
    from_meta = {key: meta[key] for key in ("r", "task_type") if meta.get(key)}
    return _checked({"peft_type": "LORA", **from_meta, **config, "lora_alpha": agreed}, where)


def of_trainer(stated: Mapping[str, Any], choice: LoraChoice, where: Location) -> Settings:
    """From a trainer's own settings, and `--lora-alpha`. They must agree."""
    alpha = stated.get("lora_alpha", choice.alpha)
    if alpha is None:
        raise Refusal(where, "LoRA's alpha is not in the weights, and the save does not state it", "Pass --lora-alpha.")
    if choice.alpha not in (None, alpha):
        cause = f"LoRA's alpha is {alpha!s:.50} by the run's settings and {choice.alpha} by --lora-alpha"
        raise Refusal(where, cause, "Leave out --lora-alpha.")
    whole = int(alpha) if isinstance(alpha, float) and alpha.is_integer() else alpha
    return _checked({"peft_type": "LORA", **stated, "lora_alpha": whole}, where)
