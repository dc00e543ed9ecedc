"""How transformers 4 moves a model's tensors between disk and memory. It only ever renames them."""

import re
from collections.abc import Mapping
from typing import Any

from ckptjobs.tensors.lazy import Lazy

_OLD_NORMS = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}


def _renamed(name: str, renamings: Mapping[str, str]) -> str:
    """By the first pattern that matches."""
    for pattern, replacement in renamings.items():
        if re.search(pattern, name):
            return re.sub(pattern, replacement, name)
    return name


class Rules:
    def __init__(self, model: Any, state: dict[str, Any]) -> None:
        self._model, self._state = model, state
        self._renamings = getattr(model, "_checkpoint_conversion_mapping", None) or {}  # of towers, from 4.52 on

    def loaded_as(self, name: str) -> tuple[str, None]:
        """A base model's weights load into a model with a head, and the reverse."""
        renamed = _renamed(_renamed(name, _OLD_NORMS), self._renamings)
        prefix = f"{self._model.base_model_prefix}."
        candidates = (renamed, name, prefix + renamed, renamed.removeprefix(prefix))
        return next(filter(self._state.__contains__, candidates), renamed), None

    def saved(self, tensors: Mapping[str, Lazy], origin: Mapping[str, Lazy]) -> dict[str, Lazy]:
        back = {ours: re.sub(r"^\^|\(.*\)", "", pattern) for pattern, ours in self._renamings.items()}
        return {_renamed(name, back): tensor for name, tensor in tensors.items()}

    def loaded(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        names = {name: self.loaded_as(name)[0] for name in tensors}
        return {ours if ours in self._state else name: tensors[name] for name, ours in names.items()}

    def pattern(self, module: str) -> str:
        """For the tensors that an entry of `_keep_in_fp32_modules` means."""
        return rf"(^|\.){module}($|\.)"

    def tied(self) -> dict[str, str]:
        groups: dict[int, list[str]] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            groups.setdefault(id(parameter), []).append(name)
        ordered = (sorted(names, key=self._is_left_unsaved) for names in groups.values())
        return {copy: kept for kept, *copies in ordered for copy in copies}

    def _is_left_unsaved(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._model._tied_weights_keys or ())
