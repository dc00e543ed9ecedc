"""How transformers 5 moves a model's tensors between disk and memory. All calls into its private parts are here."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ckptjobs.hf.modeling.tracing import Traced
from ckptjobs.tensors.lazy import Lazy


class Rules:
    def __init__(self, model: Any, state: dict[str, Any]) -> None:
        self._model, self._state = model, state
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._turns_by_shape = any(getattr(rule.operations[0], "check_dims", False) for rule in self._converters)

    def loaded_as(self, name: str) -> tuple[str, Any]:
        """The tensor in memory that a name on disk goes into, and the pattern of the converter that takes it there."""
        found = loading.rename_source_key(
            name, self._renamings, self._converters, self._model.base_model_prefix, self._state
        )
        return (name, None) if found[0] not in self._state and name in self._state else found

    def saved(self, tensors: Mapping[str, Lazy], origin: Mapping[str, Lazy]) -> dict[str, Lazy]:
        traced: dict[str, Any] = {name: Traced(tensor) for name, tensor in tensors.items()}
        saved: dict[str, Any] = loading.revert_weight_conversion(self._model, traced)
        return {name: self._as_it_lies(name, tensor.source, origin.get(name)) for name, tensor in saved.items()}

    def _as_it_lies(self, name: str, tensor: Lazy, stored: Lazy | None) -> Lazy:
        """Some stacked experts load either way round, and `save_pretrained` does not turn them back.

        They lie as in the origin, and else as they are published, which is the only way that servers read.
        """
        is_turned = stored.shape != tensor.shape if stored is not None else tensor.ndim == 3
        pattern = self.loaded_as(name)[1] if is_turned and self._turns_by_shape else None
        if pattern:
            steps = next(rule.operations for rule in self._converters if pattern in rule.source_patterns)
            if getattr(steps[0], "check_dims", False) and tensor.shape[1] != tensor.shape[2]:
                return Traced(tensor).transpose(steps[0].dim0, steps[0].dim1).source  # type: ignore[attr-defined,no-any-return]
        return tensor

    def loaded(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        result: dict[str, Lazy] = {}
        groups: dict[str, Any] = {}
        by_pattern = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        for name in sorted(tensors, key=loading.dot_natural_key):
            ours, pattern = self.loaded_as(name)
            if pattern is None or ours not in self._state:
                result[ours if ours in self._state else name] = tensors[name]
                continue
            group = groups.get(ours) or groups.setdefault(ours, deepcopy(by_pattern[pattern]))
            group.add_tensor(ours, name, pattern, Traced(tensors[name]))
        for first, group in groups.items():
            converted = group.convert(first, model=self._model, config=self._model.config)
            if isinstance(converted, tuple):  # 5.0 gives its list of errors too
                converted = converted[0]
            for name, value in converted.items():
                result[name] = (value[0] if isinstance(value, list) else value).source
        return result

    def pattern(self, module: str) -> str:
        """For the tensors that an entry of `_keep_in_fp32_modules` means."""
        return module.replace("*", ".*")

    def tied(self) -> dict[str, str]:
        return dict(self._model.all_tied_weights_keys or {})
