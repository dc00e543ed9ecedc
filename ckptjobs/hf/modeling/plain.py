"""The commonest model classes, of which we know all that `Architecture` would take seconds and 350 MiB to find out."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"

PLAIN_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
"""These have the same names on disk and in memory, save no buffer, keep nothing in float32, and tie nothing unless
their config says so."""

NAMED_AS_LLAMA = (*PLAIN_CLASSES, "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM", "Glm4MoeForCausalLM")
"""These save each expert apart, and each matrix in their layers is a linear layer or the router `mlp.gate`."""


class LinearLayers(NamedTuple):
    """Under their names in memory."""

    weights: Collection[str]
    """Of the language model's linear layers and experts."""
    other_modules: Collection[str]
    """The other modules of those kinds, such as the head."""
    transposed: Collection[str] = ()
    """The `weights` that are [in, out], as GPT-2's are."""


def linear_layers_by_name(matrices: Iterable[str]) -> LinearLayers:
    """For a class that is `NAMED_AS_LLAMA`. Experts keep their names on disk."""
    in_layers = (name for name in matrices if re.match(r"(model\.)?layers\.", name))
    return LinearLayers({name for name in in_layers if not name.endswith(".mlp.gate.weight")}, ["lm_head"])


class PlainArchitecture:
    """Answers as `Architecture` does. `shapes` are those that the config calls for, without a tied head."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.tied = {} if HEAD in shapes else {HEAD: EMBEDDING}
        self.in_memory = self.on_disk = {HEAD: shapes[EMBEDDING], **shapes}
        self.parameters = set(self.in_memory)

    def to_disk(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        return dict(tensors)

    def to_memory(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        return {self.memory_name(name): tensor for name, tensor in tensors.items()}

    def disk_name(self, name: str) -> str:
        return name

    def disk_names(self, name: str) -> list[str]:
        return [name]

    def memory_name(self, name: str) -> str:
        """transformers loads a save of the model without its head, too."""
        return f"model.{name}" if f"model.{name}" in self.in_memory else name

    def kept_in_float32(self, dtype: DType) -> set[str]:
        return set()

    def linear_layers(self) -> LinearLayers:
        return linear_layers_by_name(name for name, shape in self.in_memory.items() if len(shape) > 1)

    def may_lack(self, name: str) -> bool:
        return False

    def may_ignore(self, name: str) -> bool:
        return False

    def parameters_of(self, module: str) -> list[str]:
        return [name for name in (f"{module}.weight", f"{module}.bias") if name in self.in_memory]

    def is_transposed(self, module: str) -> bool:
        return f"{module}.weight" == EMBEDDING

    def has_transposed_experts(self, module: str) -> bool:
        return False
