"""A `model_states.pt`: the run's facts, the state dict in the training dtype, and the order of the flat buffers."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.formats import torch_file
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.stored import checked_shape
from ckptjobs.trainers.agreement import brief, section
from ckptjobs.trainers.deepspeed.tags import Tag

Shapes = dict[str, Shape]

_WRAPPER = "_checkpoint_wrapped_module."  # `named_parameters` has it, and `state_dict` does not
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_OF_RANKS = re.compile(
    r"module|optimizer|buffer_names|shared_params|(frozen_)?param_(shapes|fragments)|sparse_tensor_module_names"
    r"|[dm]p_world_size|checkpoint_parallel_dimensions|universal_checkpoint_info|ds_(config|version)"
)
_PARALLELISM_BY_FILE = {
    "expert": re.compile(r"(.*_)?(expert_[0-9]+|expp_rank_[0-9]+)_mp_rank_.*\.pt"),
    "pipeline": re.compile(r"layer_[0-9]+.*-model_states\.pt"),
    "tensor": re.compile(r"(.*_)?mp_rank_(?!00_)[0-9]+_(model|optim)_states\.pt"),
}


def is_deepspeeds(tree: object) -> bool:
    return isinstance(tree, dict) and "module" in tree and ("ds_version" in tree or "buffer_names" in tree)


def unsupported(where: Location, what: str, sign: str) -> Refusal:
    fix = "Load it in DeepSpeed as it was trained, and save the whole model's state dict."
    return Refusal(where, f"it was saved with {what} ({sign}), which we do not read", fix)


def parallelism(where: Location, kind: str, sign: str) -> Refusal:
    return unsupported(where, f"DeepSpeed's {kind} parallelism", sign)


def _left_out_prefix(keys: Collection[str], names: Collection[str]) -> str:
    """What the `names` of parameters begin with, and their `keys` in the state dict do not."""
    unknown = set(keys).difference(names)
    prefixes = Counter(
        name[: dot + 1]
        for name in sorted(set(names).difference(keys))
        for dot, letter in enumerate(name)
        if letter == "." and name[dot + 1 :] in unknown
    )
    return max(prefixes, key=prefixes.__getitem__, default="")


class ModelFile:
    def __init__(self, path: Location) -> None:
        self.path, self._file = path, SourceFile(path)
        self.tree = torch_file.read(path).tree
        if not is_deepspeeds(self.tree):
            raise Refusal(path, "it is not a model file that DeepSpeed saved", "Name a DeepSpeed checkpoint.")

    @classmethod
    def first_of(cls, tag: Tag) -> "ModelFile":
        """Refused unless each rank trained the whole model."""
        by_ulysses = set(tag.sequence_parallel_names.values())
        names = [name for name in tag.names if name not in by_ulysses]
        for kind, pattern in _PARALLELISM_BY_FILE.items():
            if found := list(filter(pattern.fullmatch, names)):
                raise parallelism(tag.folder, kind, f"it has {some(found, 2)}")
        first = cls(tag.first_model_file)
        first._require_data_parallelism_alone()
        return first

    def _require_data_parallelism_alone(self) -> None:
        tree = self.tree
        if tree.get("ds_autoep_layers") or tree.get("autoep_layers"):
            raise parallelism(self.path, "expert", "it lists AutoEP's layers")
        if tree["module"] is None or section(tree, "checkpoint_parallel_dimensions").get("pp_degree", 1) != 1:
            raise parallelism(self.path, "pipeline", "the layers are not in this file")
        if tree.get("mp_world_size", 1) != 1:
            raise parallelism(self.path, "tensor", "mp_world_size is not 1")
        shard_size = self.zero_config.get("mics_shard_size")
        if isinstance(shard_size, int) and shard_size > 0:
            raise unsupported(self.path, "MiCS", "its config has mics_shard_size")

    def count(self, key: str) -> int | None:
        value = self.tree.get(key)
        return value if type(value) is int and 0 <= value < 10**18 else None

    @property
    def ranks(self) -> int:
        ranks = self.count("dp_world_size")
        if not ranks or ranks > limits.RANKS:
            raise self._file.damaged(f"its dp_world_size is no count of ranks from 1 to {limits.RANKS}")
        return ranks

    @property
    def zero_config(self) -> Mapping[Any, Any]:
        return section(self.tree, "ds_config", "zero_optimization")

    @property
    def has_masters(self) -> bool:
        """Whether DeepSpeed wrote optimizer files with it."""
        return self.tree.get("param_shapes") is not None

    def _by_name(self, value: object, key: str) -> dict[str, Any]:
        if not isinstance(value, dict | None) or not all(type(name) is str for name in value or ()):
            raise self._file.damaged(f"its {key} is not a dict by parameters' names")
        return {name.replace(_WRAPPER, ""): item for name, item in (value or {}).items()}

    def _shapes(self, value: object, key: str) -> Shapes:
        return {name: checked_shape(shape, self._file, "shape") for name, shape in self._by_name(value, key).items()}

    def tensors(self, key: str) -> dict[str, Lazy]:
        """Those of `module` or of `frozen_param_fragments`."""
        saved = self._by_name(self.tree.get(key), key)
        for name, value in saved.items():
            if torch_file.subclass_of(value):
                raise torch_file.unknown_class(self.path, name, value)
        return {name: value for name, value in saved.items() if isinstance(value, Lazy)}

    def module(self) -> dict[str, Lazy]:
        """The state dict under the parameters' own names. A wrapper, as for a value head, may shorten its keys."""
        saved = self.tensors("module")
        trained = [name for group in self.groups() for name in group] if self.has_masters else []
        if not trained:
            return saved
        names = {*trained, *self.frozen(), *self.buffers()}
        prefix = _left_out_prefix(saved, names)
        return {key if key in names else prefix + key: tensor for key, tensor in saved.items()}

    def groups(self) -> list[Shapes]:
        """The parameters of each flat buffer, in its order."""
        groups = self.tree.get("param_shapes")
        if not isinstance(groups, list):
            raise self._file.damaged("it has no param_shapes, which name the optimizer's values")
        return [self._shapes(group, "param_shapes") for group in groups]

    def saved_names(self) -> dict[str, str]:
        """Each name in `groups` and `buffers` -> that name as DeepSpeed spelt it."""
        groups = [*self.tree["param_shapes"], self._buffer_names()]
        return {name.replace(_WRAPPER, ""): name for group in groups for name in group or ()}

    def run_state(self) -> dict[str, Any]:
        """The counters, the schedule and the script's `client_state`, none of which depends on the ranks."""
        kept = {key: value for key, value in self.tree.items() if type(key) is str and not _OF_RANKS.fullmatch(key)}
        return {key: value for key, value in kept.items() if key not in _COUNTERS or self.count(key) is not None}

    def facts(self) -> dict[str, str]:
        """What all ranks of one save have alike."""
        return {key: brief(self.tree.get(key)) for key in ("global_steps", "dp_world_size", "ds_version")}

    def frozen(self) -> Shapes:
        return self._shapes(self.tree.get("frozen_param_shapes"), "frozen_param_shapes")

    def _buffer_names(self) -> list[str]:
        names = self.tree.get("buffer_names")
        return [name for name in names if type(name) is str] if isinstance(names, list) else []

    def buffers(self) -> set[str]:
        return {name.replace(_WRAPPER, "") for name in self._buffer_names()}

    def ties(self) -> dict[str, str]:
        """Each further name of a parameter -> the name that the optimizer knows it by."""
        shared = self._by_name(self.tree.get("shared_params"), "shared_params")
        ties = {name: kept.replace(_WRAPPER, "") for name, kept in shared.items() if type(kept) is str}
        first_names: dict[Lazy, str] = {}
        for name, tensor in self.module().items():  # DeepSpeed misses a module that has two names
            if tensor.nbytes and first_names.setdefault(tensor, name) != name:
                ties.setdefault(name, first_names[tensor])
        return ties
