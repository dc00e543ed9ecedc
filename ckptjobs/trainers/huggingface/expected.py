"""Which tensors a Hugging Face output must have: by the origin's headers if they suffice, else by transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Lazy, Shape, replaced
from ckptjobs.models import fp8
from ckptjobs.trainers.huggingface import folder as hf

if TYPE_CHECKING:
    from ckptjobs.trainers.huggingface.architecture import Architecture

_TABLE = re.compile(r"(^|\.)(\w*inv_freq|position_ids|freqs_cis|masked_bias|causal_mask|(cos|sin)_cached)$")
_PACKED = re.compile(
    rf"({fp8.SCALE}|[._](qweight|qzeros|g_idx|scales|blocks)|\.(weight|input|activation|[kv])_(scale|packed|shape|zero_point)\w*"
    r"|\.(SCB|weight_format)|\.weight\.\w+(\.\w+)?)$"
)
_HEAD = "lm_head.weight"


def is_derived(name: str, tensor: Lazy) -> bool:
    """A table that the model computes from its config. Old releases of transformers saved these."""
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


class Target:
    def __init__(self, origin: hf.Model, trust_remote_code: bool, vocab_size: int | None = None) -> None:
        self.origin, self.vocab_size, self._trust_remote_code = origin, vocab_size, trust_remote_code
        self.undecided: Refusal | None = None
        """Why transformers could not be asked, where the origin's headers had to do."""

    @cached_property
    def packed(self) -> set[str]:
        """The origin's tensors that exist only because it is quantised."""
        return {name for name in self.origin.headers if self.origin.quantized and _PACKED.search(name)}

    def by_headers(self, with_packed: bool) -> Expected:
        left_out = set() if with_packed else self.packed
        shapes = {n: t.shape for n, t in self.origin.headers.items() if n not in left_out and not is_derived(n, t)}
        embeddings = [name for name in shapes if name.endswith("embed_tokens.weight")]
        if self.vocab_size:
            for name in (n for n in shapes if shapes[n] and n.endswith(("embed_tokens.weight", "head.weight"))):
                shapes[name] = replaced(shapes[name], 0, self.vocab_size)
        if self.origin.config.get("tie_word_embeddings") is True and len(embeddings) == 1:
            absent = frozenset({_HEAD} - shapes.keys())
            return Expected({_HEAD: shapes[embeddings[0]]} | shapes, {_HEAD: embeddings[0]}, absent)
        return Expected(shapes)

    def require_architecture(self) -> "Architecture":
        if self.architecture is None:
            assert self.undecided
            raise self.undecided
        return self.architecture

    @cached_property
    def architecture(self) -> "Architecture | None":
        """None where transformers cannot build the model, but the origin has headers to go by."""
        from ckptjobs.trainers.huggingface.architecture import Architecture

        try:
            return Architecture(self.origin, self._trust_remote_code, self.vocab_size)
        except Refusal as refusal:
            if not self.origin.headers:
                raise
            self.undecided = refusal
            return None

    def by_transformers(self) -> Expected:
        stored = self.by_headers(with_packed=False)
        if (model := self.architecture) is None:
            return stored
        tied = {model.disk_name(copy): model.disk_name(kept) for copy, kept in model.tied.items()}
        own = stored.shapes.keys() - stored.optional
        # Of tensors that are tied, write those that the origin has, and else the one that transformers keeps.
        kept_by_origin = {kept for copy, kept in tied.items() if copy in own}
        optional = {*tied, *kept_by_origin, *filter(model.may_lack, model.on_disk)} - own
        return Expected({name: stored.shapes[name] for name in own} | model.on_disk, tied, frozenset(optional))
