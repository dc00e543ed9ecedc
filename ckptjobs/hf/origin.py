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
from ckptjobs.hf.modeling.plain import HEAD, PLAIN_CLASSES, PlainArchitecture
from ckptjobs.models.model import shapes_on_disk
from ckptjobs.models.quantization import fp8
from ckptjobs.storage.location import Location, located
from ckptjobs.tensors.boxes import Shape, replaced
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import same_bits

if TYPE_CHECKING:
    from ckptjobs.hf.modeling.architecture import Architecture

RIGHT_ORIGIN = "Name the origin that this model was trained from."

UNTIED_BY_DEFAULT = ("deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")
"""Common model types whose weights are not tied unless the config says so, which spares us starting transformers."""

_TABLE = re.compile(r"(^|\.)(\w*inv_freq|position_ids|freqs_cis|masked_bias|causal_mask|(cos|sin)_cached)$")
_EMBEDDING = re.compile(r"(emb\w*|wte|shared)\.weight$")
_PACKED = re.compile(
    rf"({fp8.SCALE}|[._](qweight|qzeros|g_idx|scales|blocks)|\.(weight|input|activation|[kv])_(scale|packed|shape|zero_point)\w*"
    r"|\.(SCB|weight_format|qscale_\w+)|\.weight\.\w+(\.\w+)?)$"
)


def open_model(name: str | Location, revision: str | None = None) -> ModelFolder:
    """A folder, or else a Hub id. `revision` is for an id that names none."""
    folder = located(name)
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


def is_packed(name: str) -> bool:
    """Whether quantisers give this name to their scales or packed values."""
    return bool(_PACKED.search(name))


def module_of(name: str) -> str:
    """`a.b` for `a.b.weight`, `a.b.weight_scale` and `a.b.weight.absmax` alike."""
    return name.rpartition(".weight")[0] or name.rpartition(".")[0]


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

    @cached_property
    def packed(self) -> set[str]:
        """The origin's tensors that exist only because it is quantised."""
        if not self.model.quantized:
            return set()
        return {*filter(is_packed, self.headers), *self.block_scales.values()}

    @cached_property
    def block_scales(self) -> dict[str, str]:
        """Each weight that has block scales -> their name."""
        return fp8.scale_names(self.headers)

    @cached_property
    def packed_modules(self) -> set[str]:
        """The modules that the origin holds in packed form alone, with no `weight`, as GPTQ and AWQ do."""
        modules = {module_of(name) for name in self.packed if not re.search(r"\.[kv]_scale$", name)}
        plain = self.headers.keys() - self.packed if modules else ()
        return modules - {module_of(name) for name in plain if not name.endswith("bias")}

    def by_headers(self, with_packed: bool) -> Expected:
        left_out = set() if with_packed else self.packed
        shapes = {n: t.shape for n, t in self.headers.items() if n not in left_out and not is_derived(n, t)}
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
            shapes = {name: tensor.shape for name, tensor in self.headers.items()}
            if shapes == shapes_on_disk(self.config):
                return PlainArchitecture(shapes)
        from ckptjobs.hf.modeling.architecture import Architecture

        try:
            return Architecture(self.model, self.trust_remote_code, self.vocab_size)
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
        own = stored.shapes.keys() - stored.optional
        # Of tensors that are tied, write those that the origin has, and else the one that transformers keeps.
        kept_by_origin = {kept for copy, kept in tied.items() if copy in own}
        optional = {*tied, *kept_by_origin, *filter(model.may_lack, model.on_disk)} - own
        return Expected({name: stored.shapes[name] for name in own} | model.on_disk, tied, frozenset(optional))


def _states_tie(section: Mapping[str, Any]) -> bool:
    return isinstance(section.get("tie_word_embeddings"), bool)
