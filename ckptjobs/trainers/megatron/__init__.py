"""Megatron's checkpoints. All formats and degrees read into, and write from, whole tensors under one set of names."""

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.sources import SourceFile
from ckptjobs.formats import dcp
from ckptjobs.trainers.megatron import dist, legacy
from ckptjobs.trainers.megatron.checkpoint import MegatronCheckpoint
from ckptjobs.trainers.runs import Save


def is_megatron(save: Save) -> bool:
    if any(map(legacy.RANK_FOLDER.fullmatch, save.names)):
        return True
    if dist.BACKENDS in save.names and b"sharded_backend" in _bytes(save, dist.BACKENDS):
        return True
    return dcp.INDEX in save.names and b"embedding.word_embeddings.weight" in _bytes(save, dcp.INDEX)


def _bytes(save: Save, name: str) -> bytes:
    return SourceFile(save.folder / name).whole(limits.PICKLE_BYTES)


def read(save: Save) -> MegatronCheckpoint:
    """Headers alone. The files tell the format, since `args` may not."""
    if any(name in (dist.BACKENDS, dcp.INDEX) or name.endswith(".distcp") for name in save.names):
        return dist.Distributed(save.folder)
    if any(map(legacy.RANK_FOLDER.fullmatch, save.names)):
        return legacy.Legacy(save.folder, save.names)
    cause = f"this is no Megatron checkpoint, or its save did not finish: it holds {some(save.names) or 'nothing'}"
    raise Refusal(save.folder, cause, "Name the folder that Megatron's --save was given, or one finished iteration.")
