"""The commonest model classes, of which we know all that `Architecture` would take seconds and 350 MiB to find out."""

from collections.abc import Mapping

from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.dtypes import DType
from ckptjobs.tensors.lazy import Lazy

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"

PLAIN_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
"""These have the same names on disk and in memory, save no buffer, keep nothing in float32, and tie nothing unless
their config says so."""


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
