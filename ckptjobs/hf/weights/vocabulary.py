"""How many rows of the vocabulary the output has, where that is not the origin's number."""

import re

from ckptjobs.hf.config import text_section
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.models.training.state import State, Tensors
from ckptjobs.tensors.lazy import Lazy

_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|(word|tok)_embeddings|shared)(\.\w+)*\.weight")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|output(_layer)?|head|predictions|decoder)(\.\w+)*\.(weight|bias)")
_MOST_PADDING = 256


def stated_size(model: ModelFolder) -> int | None:
    size = text_section(model.config).get("vocab_size")
    return size if type(size) is int else None


def rows_in(tensors: Tensors) -> int | None:
    """Of the embedding that a checkpoint holds."""
    shapes = (tensors[name].shape for name in tensors if "lora_" not in name and _EMBEDDING.fullmatch(name))
    return max((shape[0] for shape in shapes if len(shape) == 2), default=None)


def trained_size(run: RunFiles, tensors: Tensors, origin_size: int) -> int | None:
    """For a trainer that saves no padding of its own: the size that the run's config or its tokenizer accounts for."""
    if run.model:
        return stated_size(run.model)
    rows = rows_in(tensors) if run.tokenizer else None
    if rows is None or rows == origin_size or run.tokenizer is None:
        return None
    return rows if 0 <= rows - run.tokenizer.least_size < _MOST_PADDING else None


def trimmed(state: State, size: int) -> State:
    """With only the first `size` rows of the vocabulary."""
    rows = rows_in(state.weights) or 0

    def has_rows(name: str, tensor: Lazy) -> bool:
        return tensor.shape[:1] == (rows,) and bool(_EMBEDDING.fullmatch(name) or _HEAD.fullmatch(name))

    def trim(tensors: Tensors) -> Tensors:
        return {name: t.narrow(0, 0, size) if has_rows(name, t) else t for name, t in tensors.items()}

    return state.rearranged(trim) if rows > size else state
