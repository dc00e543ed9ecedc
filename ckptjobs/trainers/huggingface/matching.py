"""The model in an FSDP trainer's checkpoint, under the names that its Hugging Face origin has on disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ckptjobs.core.errors import Refusal
from ckptjobs.core.lazy import Lazy
from ckptjobs.trainers.fsdp import titan
from ckptjobs.trainers.huggingface import prefixes as wrappers
from ckptjobs.trainers.huggingface.expected import Target


@dataclass(frozen=True)
class Found:
    match: wrappers.Match
    tensors: dict[str, Lazy]
    on_disk: bool
    """The names are those on disk already. Otherwise `to_disk` has yet to be applied."""


def find(saved: Mapping[str, Lazy], target: Target, prefix: str | None, where: Path) -> Found:
    def under(wanted: set[str]) -> tuple[wrappers.Match, dict[str, Lazy]]:
        match = wrappers.match(saved, wanted, prefix, where)
        return match, {name: saved[key] for name, key in match.names.items()}

    config = target.origin.config
    if titan.applies(saved, config):
        match, tensors = under(titan.own_names(saved))
        return Found(match, titan.to_hf(tensors, config, str(where)), on_disk=True)
    stored = target.by_headers(with_packed=True)
    if stored.shapes:
        try:
            match, tensors = under(set(stored.shapes))
            if stored.admits(tensors) and not match.beside:
                return Found(match, tensors, on_disk=True)
        except Refusal:
            pass  # with transformers' names it may fit, and if not, the refusal below is the better informed
    if (model := target.architecture) is None:
        return Found(*under(set(stored.shapes)), on_disk=True)
    return Found(*under({*model.in_memory, *(stored.shapes or model.on_disk)}), on_disk=False)


def to_disk(found: Found, tensors: Mapping[str, Lazy], target: Target) -> dict[str, Lazy]:
    """`tensors` are those that were found, or what the caller has made of them."""
    return dict(tensors) if found.on_disk else target.require_architecture().to_disk(tensors)
