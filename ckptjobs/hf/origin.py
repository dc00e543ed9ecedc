"""The origin, and the tensors that it calls for: by its headers where they suffice, else by transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from ckptjobs import storage
from ckptjobs.core.errors import Refusal
from ckptjobs.hf.config import sections
from ckptjobs.hf.file_names import CONFIG
from ckptjobs.hf.folder import ModelFolder, unfetched, weight_files
from ckptjobs.hf.modeling.plain import HEAD, NAMED_AS_LLAMA, PLAIN_CLASSES, PlainArchitecture
from ckptjobs.models.model import shapes_on_disk
from ckptjobs.models.quantization import decoder, experts, registry
from ckptjobs.models.quantization.fused_sets import experts_of
from ckptjobs.models.quantization.names import module_of, packed_names
from ckptjobs.models.quantization.scheme import Contents
from ckptjobs.storage.location import Location, located
from ckptjobs.tensors.boxes import Shape, replaced
from ckptjobs.tensors.dtypes import FLOAT32, DType
from ckptjobs.tensors.lazy import Lazy, zeros
from ckptjobs.tensors.values import same_bits

if TYPE_CHECKING:
    from ckptjobs.hf.modeling.architecture import Architecture

RIGHT_ORIGIN = "Name the origin that this model was trained from."

UNTIED_BY_DEFAULT = ("deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")
"""Common model types whose weights are not tied unless the config says so, which spares us starting transformers."""

_TABLE = re.compile(r"(^|\.)(\w*inv_freq|position_ids|freqs_cis|masked_bias|causal_mask|(cos|sin)_cached)$")
_EMBEDDING = re.compile(r"(emb\w*|wte|shared)\.weight$")


def open_model(name: str | Location, revision: str | None = None) -> ModelFolder:
    """A folder, or else a Hub id. `revision` is for an id that names none."""
    folder = storage.followed(located(name))
    if storage.is_dir(folder):
        return ModelFolder(folder)
    if storage.exists(folder):
        raise Refusal(name, "this is a file", f"Name the folder that holds the model's {CONFIG}.")
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./+-]*)?", name):
        from ckptjobs.hf.hub import HubModel

        return HubModel(f"{name}@{revision}" if revision and "@" not in name else name)
    raise Refusal(name, "there is no such folder", f"Name the folder that holds the model's {CONFIG}.")


def is_derived(name: str, tensor: Lazy) -> bool:
    """A table that the model computes from its config. Old releases of transformers saved these."""
    if name.endswith(".weight"):  # as nearly all do, and the pattern is slow
        return False
    return bool(_TABLE.search(name)) or (tensor.ndim == 4 and name.endswith(("attn.bias", "attention.bias")))


@dataclass(frozen=True)
class Expected:
    shapes: dict[str, Shape]
    """Every tensor that the output may have."""
    tied: dict[str, str] = field(default_factory=dict)
    """Each tied copy -> the name that is kept."""
    optional: frozenset[str] = frozenset()

    def admits(self, tensors: Mapping[str, Lazy]) -> bool:
        return all(self.shapes.get(name) == tensor.shape for name, tensor in tensors.items())


class Origin:
    """The Hugging Face model that training began from. It gives an output its names, its config and its side files."""

    def __init__(self, model: ModelFolder, trust_remote_code: bool = False, vocab_size: int | None = None) -> None:
        self.model, self.name, self.folder = model, model.name, model.folder
        self.trust_remote_code, self.vocab_size = trust_remote_code, vocab_size
        self.undecided: Refusal | None = None
        """Why transformers could not be asked, where the origin's headers had to do."""
        self.unchecked: set[str] = set()
        """The questions that the job had for transformers, and that stay open for that reason."""
        self._values: dict[DType, Mapping[str, Lazy]] = {}

    def with_model(self, model: ModelFolder) -> "Origin":
        return Origin(model, self.trust_remote_code, self.vocab_size)

    @property
    def config(self) -> dict[str, Any]:
        return self.model.config

    @property
    def headers(self) -> Mapping[str, Lazy]:
        return self.model.headers

    @property
    def is_plain(self) -> bool:
        return self.config.get("architectures") in [[name] for name in PLAIN_CLASSES] and "auto_map" not in self.config

    @property
    def is_named_as_llama(self) -> bool:
        return self.config.get("architectures") in [[name] for name in NAMED_AS_LLAMA]

    @cached_property
    def packed(self) -> set[str]:
        """The origin's tensors that exist only because it is quantised."""
        return packed_names(self.headers) if self.model.quantized else set()

    @cached_property
    def quantized_weights(self) -> Contents:
        return registry.contents(self.headers, self.config) if self.model.quantized else Contents()

    @cached_property
    def packed_modules(self) -> set[str]:
        """The modules that have no `weight`, but only a packed form that we cannot read, as in GPTQ and AWQ."""
        unread = self.packed - self.quantized_weights.tensor_names()
        modules = {module_of(name) for name in unread if not re.search(r"\.[kv]_scale$", name)}
        return modules - {module_of(name) for name in self._unpacked_headers if not name.endswith("bias")}

    @cached_property
    def _unpacked_headers(self) -> Mapping[str, Lazy]:
        if not self.packed:
            return self.headers
        weights = {name: zeros(FLOAT32, weight.shape) for name, weight in self.quantized_weights.weights.items()}
        return {name: tensor for name, tensor in self.headers.items() if name not in self.packed} | weights

    @cached_property
    def plain_headers(self) -> Mapping[str, Lazy]:
        """The names and shapes that the origin would have unquantised."""
        return self.with_experts_stacked(self._unpacked_headers)

    def values(self, dtype: DType) -> Mapping[str, Lazy]:
        """The origin's tensors, with each quantised weight that we can read in this dtype."""
        if dtype not in self._values:
            stored = self.model.require_tensors("their values are needed")
            self._values[dtype] = self.with_experts_stacked(decoder.dequantized(stored, self.quantized_weights, dtype))
        return self._values[dtype]

    def with_experts_stacked(self, tensors: Mapping[str, Lazy]) -> Mapping[str, Lazy]:
        """Of dequantised tensors. A quantiser may have taken apart experts that the model itself saves stacked."""
        weights = self.quantized_weights.weights.items()
        if self.is_named_as_llama or not any(
            experts_of(name) and not own.scheme.stacks_experts for name, own in weights
        ):
            return tensors
        return experts.stacked(tensors, self.architecture.on_disk) if self.architecture else tensors

    @cached_property
    def _shapes_by_family(self) -> Mapping[str, Shape]:
        """For an origin without weights. Empty unless it is of a class that we know as well as transformers does."""
        is_known = self.is_named_as_llama and "auto_map" not in self.config and not self.model.quantized
        return (shapes_on_disk(self.config) if is_known else None) or {}

    def by_headers(self, with_packed: bool) -> Expected:
        headers = self.headers if with_packed else self.plain_headers
        shapes = {name: tensor.shape for name, tensor in headers.items() if not is_derived(name, tensor)}
        shapes = shapes or dict(self._shapes_by_family)
        if self.vocab_size:
            for name, shape in shapes.items():
                if shape and name.endswith(("embed_tokens.weight", "head.weight")):
                    shapes[name] = replaced(shape, 0, self.vocab_size)
        embeddings = [name for name in shapes if name.endswith(("embed_tokens.weight", "transformer.wte.weight"))]
        if self.config.get("tie_word_embeddings") is True and len(embeddings) == 1:
            absent = frozenset({HEAD} - shapes.keys())
            return Expected({HEAD: shapes[embeddings[0]]} | shapes, {HEAD: embeddings[0]}, absent)
        return Expected(shapes)

    @cached_property
    def may_hide_a_tie(self) -> bool:
        """Whether the origin may hold both of two tied tensors, in a way that `by_headers` does not see.

        A config that says nothing leaves it to the class, and Gemma's ties. `save_pretrained` writes a tied tensor once
        to safetensors, but older files and other writers have both.
        """
        stated = {section["tie_word_embeddings"] for section in sections(self.config) if _states_tie(section)}
        if not stated and self.config.get("model_type") in UNTIED_BY_DEFAULT and "auto_map" not in self.config:
            return False
        if self.is_plain or (stated == {False} and not self.config.get("is_encoder_decoder")):
            return False
        words = [section["vocab_size"] for section in sections(self.config) if section.get("vocab_size")]
        tables = {name for name, tensor in self.headers.items() if tensor.ndim == 2 and tensor.shape[0] in words}
        return not words or len(tables - self.by_headers(with_packed=True).tied.keys()) > 1

    @cached_property
    def architecture(self) -> "Architecture | PlainArchitecture | None":
        """None where transformers cannot build the model, but the origin has headers to go by."""
        if self.is_plain and not self.vocab_size:
            shapes = {name: tensor.shape for name, tensor in self._unpacked_headers.items()}
            if shapes == shapes_on_disk(self.config):
                return PlainArchitecture(shapes)
        from ckptjobs.hf.modeling.architecture import Architecture

        try:
            return Architecture(self.model, self.trust_remote_code, self.vocab_size, self._unpacked_headers)
        except Refusal as refusal:
            if not self.headers:
                raise
            self.undecided = refusal
            return None

    def require_architecture(self) -> "Architecture | PlainArchitecture":
        if self.architecture is None:
            assert self.undecided
            raise self.undecided
        return self.architecture

    def ties_by_values(self) -> dict[str, str]:
        """Where `architecture` is None. An origin that holds both sides of a tie has the same bits in both."""
        if not weight_files(self.folder) or unfetched(self.folder):
            self.unchecked.add("whether it ties any weights")
            return {}
        stored = self.model.tensors
        embeddings = [name for name in stored if stored[name].ndim == 2 and _EMBEDDING.search(name)]
        tied: dict[str, str] = {}
        for kept in embeddings:
            if kept not in tied:
                alike = (name for name in stored if stored[name].shape == stored[kept].shape and name != kept)
                tied |= {name: kept for name in alike if same_bits(stored[name], stored[kept])}
        return tied

    def require_checked(self) -> None:
        if self.unchecked:
            assert self.undecided
            cause = f"nothing shows {' or '.join(sorted(self.unchecked))}, as {self.undecided.cause}"
            raise Refusal(self.name, cause, f"{self.undecided.fix} Or pass --allow-unchecked to go on without knowing.")

    @property
    def doubt(self) -> str:
        """For a refusal of tensors that do not fit: why transformers may be to blame."""
        if self.undecided:
            return f" transformers could not help: {self.undecided.cause}. {self.undecided.fix}"
        if version("transformers").startswith("4."):
            return " A run that was trained with a later transformers than this version 4 may need version 5 here."
        return ""

    def tied_by_transformers(self) -> dict[str, str]:
        """On disk: each tied copy -> the name that is kept."""
        model = self.architecture
        return {model.disk_name(copy): model.disk_name(kept) for copy, kept in model.tied.items()} if model else {}

    def by_transformers(self) -> Expected:
        stored, model = self.by_headers(with_packed=False), self.architecture
        if model is None:
            return stored
        tied = self.tied_by_transformers()
        own = stored.shapes.keys() - stored.optional if self.headers else set()
        # Of tensors that are tied, write those that the origin has, and else the one that transformers keeps.
        kept_by_origin = {kept for copy, kept in tied.items() if copy in own}
        optional = {*tied, *kept_by_origin, *filter(model.may_lack, model.on_disk)} - own
        return Expected({name: stored.shapes[name] for name in own} | model.on_disk, tied, frozenset(optional))


def _states_tie(section: Mapping[str, Any]) -> bool:
    return isinstance(section.get("tie_word_embeddings"), bool)
