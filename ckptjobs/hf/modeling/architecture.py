"""What only transformers knows of a model: its tensors, and how their names in memory and on disk differ.

Importing this takes seconds, so callers put that off.
"""

import json
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, some
from ckptjobs.hf import file_names
from ckptjobs.hf import folder as hf
from ckptjobs.hf.local_files import on_disk
from ckptjobs.hf.modeling.linear_layers import linear_layers
from ckptjobs.hf.modeling.plain import LinearLayers
from ckptjobs.storage.sources import read_json
from ckptjobs.tensors import dtypes, lazy
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy

IS_VERSION_4 = transformers.__version__.startswith("4.")
if IS_VERSION_4:
    from ckptjobs.hf.modeling.rules_4 import Rules
else:
    from ckptjobs.hf.modeling.rules_5 import Rules  # type: ignore[assignment]

_STACKED = re.compile(r"\.experts\.(gate_up_proj|up_proj|down_proj)$")


@contextmanager
def refusing(where: str, failure: str, fix: str) -> Iterator[None]:
    """Keep transformers quiet, and turn whatever it or a model's own code raises into a refusal."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # the machine's; transformers' own OSErrors have no number
            raise
        reason = " ".join(str(error).split())[:300]
        raise Refusal(where, f"{failure} ({type(error).__name__}: {reason})", fix) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _own_class(name: str, model: hf.ModelFolder) -> Any:
    with on_disk(model.folder) as folder:
        return get_class_from_dynamic_module(name, folder)


def model_class(origin: hf.ModelFolder, trust_remote_code: bool) -> Any:
    """The class that the config names. An `Auto` class would give a reward model the wrong head."""
    config = origin.config
    name = str((config.get("architectures") or [""])[0])
    own_code = [str(place) for key, place in (config.get("auto_map") or {}).items() if key.startswith("AutoModel")]
    own_code.sort(key=lambda place: not place.endswith(f".{name}"))
    known = str(config.get("model_type")) in transformers.CONFIG_MAPPING
    if own_code and trust_remote_code:
        return _own_class(own_code[0], origin)
    if known and name and hasattr(transformers, name):
        return getattr(transformers, name)
    if own_code:
        fix = "Read that code, then pass --trust-remote-code."
        raise Refusal(origin.name, "only the model's own Python code can say which tensors it has", fix)
    if not known:
        cause = f"transformers {transformers.__version__} knows no model of type {config.get('model_type')!r}"
        raise Refusal(origin.name, cause, "Upgrade transformers, or use an origin that holds weights.")
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (causal if kind in causal else transformers.MODEL_MAPPING)[kind]


def class_for_task(origin: hf.ModelFolder, suffix: str) -> str:
    """The name of the origin's class with another head, such as `ForSequenceClassification`."""
    own_code = (origin.config.get("auto_map") or {}).get(f"AutoModel{suffix}")
    if own_code:
        return str(own_code).rpartition(".")[2]
    table = f"MODEL{re.sub('(?=[A-Z])', '_', suffix).upper()}_MAPPING_NAMES"
    name = getattr(modeling_auto, table).get(str(origin.config.get("model_type")))
    if name is None:
        cause = f"the adapter is for a model {suffix}, and transformers has none of this type"
        raise Refusal(origin.name, cause, "Pass --origin-hf-dir: the model with the head that the run used.")
    return str(name)


def load_config(model: hf.ModelFolder, trust_remote_code: bool) -> Any:
    """transformers reads a config only from a file, and one that we worked out or edited has none."""
    path = model.folder / file_names.CONFIG
    if storage.is_file(path) and read_json(path) == model.config:
        with on_disk(model.folder) as stored:
            return transformers.AutoConfig.from_pretrained(stored, trust_remote_code=trust_remote_code)
    own_code = (model.config.get("auto_map") or {}).get("AutoConfig") if trust_remote_code else None
    kind: Any = _own_class(own_code, model) if own_code else transformers.AutoConfig
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file_names.CONFIG).write_text(json.dumps(model.config))
        return kind.from_pretrained(folder, trust_remote_code=False)


def meta_model(origin: hf.ModelFolder, trust_remote_code: bool, vocab_size: int | None = None) -> Any:
    """The origin's model without weights, and unquantised."""
    with refusing(origin.name, "transformers cannot build this model", f"Fix its {file_names.CONFIG}."):
        kind = model_class(origin, trust_remote_code)
        config = load_config(origin, trust_remote_code)
        for section in (config, config.get_text_config()):
            vars(section).pop("quantization_config", None)
        if vocab_size:
            config.get_text_config().vocab_size = vocab_size
        with torch.device("meta"):
            return kind._from_config(config, attn_implementation="eager")


class Architecture:
    """Names on disk are the origin's own where it has weights, and else those that `save_pretrained` writes."""

    def __init__(
        self,
        origin: hf.ModelFolder,
        trust_remote_code: bool,
        vocab_size: int | None = None,
        headers: Mapping[str, Lazy] | None = None,
    ) -> None:
        """`headers` stand in for those of an origin that is quantised."""
        self._origin, self._headers = origin, headers or origin.headers
        self._model = meta_model(origin, trust_remote_code, vocab_size)
        self._state = self._model.state_dict()
        unsaved = set(self._model._keys_to_ignore_on_save or ())
        self.in_memory: dict[str, Shape] = {n: tuple(t.shape) for n, t in self._state.items() if n not in unsaved}
        self.unsaved = self._state.keys() - self.in_memory.keys()
        self._rules = Rules(self._model, self._state)

    @cached_property
    def _origin_names(self) -> dict[str, str]:
        """Name in memory -> the origin's, for tensors that loading only renames. An old origin has old names."""
        pairs = ((name, *self._rules.loaded_as(name)) for name in self._headers)
        return {ours: name for name, ours, converter in pairs if converter is None}

    def _require_version_5_for_stacks(self, names: Iterable[str]) -> None:
        stacked = [name for name in names if _STACKED.search(name) and self.memory_name(name) not in self._state]
        if IS_VERSION_4 and stacked:
            cause = f"transformers {transformers.__version__} cannot take these stacked experts apart: {some(stacked)}"
            fix = "This conversion needs transformers 5. Run it in an environment of its own that has that."
            raise Refusal(self._origin.name, cause, fix)

    def to_disk(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """Tensors with names in memory as they are on disk. Others pass unchanged."""
        self._require_version_5_for_stacks(tensors)
        ours = {n: t for n, t in tensors.items() if n in self.in_memory and t.shape == self.in_memory[n]}
        result = {name: tensor for name, tensor in tensors.items() if name not in ours and name not in self.unsaved}
        named = self._origin_names
        with refusing(self._origin.name, "transformers cannot lay this model out for saving", "Check the origin."):
            rest = {name: tensor for name, tensor in ours.items() if name not in named}
            converted = self._rules.saved(rest, self._headers)
        converted |= {named[name]: tensor for name, tensor in ours.items() if name in named}
        if twice := sorted(converted.keys() & result.keys()):
            cause = f"the checkpoint holds {some(twice)} under both of transformers' names"
            raise Refusal(self._origin.name, cause, "Leave one of them out with --drop.")
        return result | converted

    def to_memory(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """Tensors with names on disk as the model holds them. Others pass unchanged."""
        self._require_version_5_for_stacks(tensors)
        with refusing(self._origin.name, "transformers cannot lay this model out for loading", "Check the folder."):
            return self._rules.loaded(tensors)

    @cached_property
    def on_disk(self) -> dict[str, Shape]:
        """Tied copies included."""
        blanks = {name: lazy.zeros(dtypes.FLOAT32, shape) for name, shape in self.in_memory.items()}
        return {name: tensor.shape for name, tensor in self.to_disk(blanks).items()}

    def disk_name(self, name: str) -> str:
        """Of a tensor that saving only renames."""
        return next(iter(self.disk_names(name)), name)

    def disk_names(self, name: str) -> list[str]:
        """Several, for stacked experts that are saved one by one."""
        return list(self.to_disk({name: lazy.zeros(dtypes.FLOAT32, self.in_memory.get(name, ()))}))

    def memory_name(self, name: str) -> str:
        return self._rules.loaded_as(name)[0]

    def _kept_in_float32(self, dtype: DType) -> list[str]:
        modules = list(getattr(self._model, "_keep_in_fp32_modules_strict", None) or ())  # 4.51 has none
        if dtype is dtypes.FLOAT16:
            modules += self._model._keep_in_fp32_modules or ()
        patterns = list(map(self._rules.pattern, modules))
        return [name for name in self.in_memory if any(re.search(pattern, name) for pattern in patterns)]

    def linear_layers(self) -> LinearLayers:
        """Without tied weights, and those that the model does not trust to 16 bits."""
        return linear_layers(self._model, {*self.tied, *self.tied.values(), *self._kept_in_float32(dtypes.FLOAT16)})

    def kept_in_float32(self, dtype: DType) -> set[str]:
        """On disk: what `from_pretrained` leaves in float32 when it is asked for this dtype."""
        kept = self._kept_in_float32(dtype)
        return set(self.to_disk({name: lazy.zeros(dtypes.FLOAT32, self.in_memory[name]) for name in kept}))

    @property
    def tied(self) -> dict[str, str]:
        """In memory: each tied copy -> the name that is kept."""
        return self._rules.tied()

    @property
    def parameters(self) -> set[str]:
        """In memory: the names that are no buffers, tied copies included."""
        return {name for name, _ in self._model.named_parameters(remove_duplicate=False)}

    def may_lack(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._model._keys_to_ignore_on_load_missing or ())

    def may_ignore(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._model._keys_to_ignore_on_load_unexpected or ())

    @cached_property
    def _modules(self) -> dict[str, torch.nn.Module]:
        return dict(self._model.named_modules())

    def parameters_of(self, module: str) -> list[str]:
        """The module's own, in its own order."""
        own = self._modules[module].named_parameters(recurse=False) if module in self._modules else ()
        return [f"{module}.{name}" for name, _ in own]

    def is_transposed(self, module: str) -> bool:
        """Whether the module's weight is [in, out], which a square one's shape cannot show."""
        return isinstance(self._modules.get(module), Conv1D | torch.nn.Embedding)

    def has_transposed_experts(self, module: str) -> bool:
        return bool(getattr(self._modules.get(module), "is_transposed", False))
