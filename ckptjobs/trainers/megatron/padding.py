"""The rows that pad Megatron's vocabulary. Added tokens may take some of them, and most runs' args do not say so."""

import numpy as np

from ckptjobs.core.errors import Refusal
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.values import cast
from ckptjobs.trainers.megatron.checkpoint import MegatronFiles, count_in

_BAND = 128
_LAST_ROWS = 8
_RATIO = 3
"""Padding is zeros, copies of one row, or draws from one distribution, so its rows have nearly one length."""


def _lengths(rows: Lazy) -> list[float]:
    lengths: list[float] = []
    with Reader(finishing=False) as reader, np.errstate(all="ignore"):
        for start in range(0, rows.shape[0], _BAND):
            band = rows.narrow(0, start, min(_BAND, rows.shape[0] - start))
            lengths += np.linalg.norm(cast(band, FLOAT32, "", check=False).values(reader), axis=1).tolist()
    return lengths


def require_untrained(embedding: Lazy, words: int, checkpoint: MegatronFiles, origin: str) -> None:
    """Refuse to cut the vocabulary to `words` if rows after those are far longer than the last ones."""
    if count_in(checkpoint.args, "vocab_size", checkpoint.folder) == words:
        return
    if embedding.ndim != 2 or not embedding.dtype.floating or not embedding.nbytes or embedding.shape[0] <= words:
        return
    lengths = _lengths(embedding.narrow(0, words, embedding.shape[0] - words))
    usual = sorted(lengths[-_LAST_ROWS:])[len(lengths[-_LAST_ROWS:]) // 2]
    trained = max((words + row + 1 for row, length in enumerate(lengths) if length > _RATIO * usual), default=0)
    multiple = count_in(checkpoint.args, "make_vocab_size_divisible_by", checkpoint.folder) or 128
    if trained % multiple:  # else it is where the padding of an earlier, lower TP ended
        cause = (
            f"{origin} has {words} words, but the embeddings up to row {trained} are unlike the padding after them, "
            "as those of added tokens are"
        )
        fix = f"Pass --vocab-size {trained}, or the size of the run's tokenizer. --vocab-size {words} cuts them off."
        raise Refusal(checkpoint.folder, cause, fix)
