"""DCP saved as safetensors and not consolidated: each rank's files give its chunks' offsets, and there is no index."""

import re
from collections.abc import Iterable

from ckptjobs.core.errors import Refusal, some
from ckptjobs.formats import safetensors_file
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE, SourceFile, parse_json
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.stored import checked_shape
from ckptjobs.tensors.tiles import assemble

_SHARD = re.compile(r"shard-([0-9]+)-model-[0-9]+-of-[0-9]+\.safetensors")


def shards_among(names: Iterable[str]) -> list[str]:
    return list(filter(_SHARD.fullmatch, names))


def rank_count(names: Iterable[str]) -> int:
    return max(int(found[1]) for found in map(_SHARD.fullmatch, names) if found)


def read(folder: Location, names: Iterable[str]) -> tuple[dict[str, Lazy], list[tuple[str, Lazy, Lazy]]]:
    """The tensors, and for each chunk that was saved twice its name, the copy used and the other.

    Whole shapes are not stored. The farthest chunk gives them, so a missing last rank shows as a wrong shape.
    """
    chunks: dict[str, dict[tuple[Shape, Shape], Lazy]] = {}
    replicas = []
    paths = [folder / name for name in shards_among(names)]
    for file, contents in overlapped(lambda path: (SourceFile(path), safetensors_file.read(path)), paths):
        path = file.path
        places = parse_json(str(contents.metadata.get("DCP_SHARDING_INFO", "{}")).encode(errors="replace"), path)
        if unplaced := [name for name in contents.tensors if not isinstance(places.get(name), dict)]:
            raise Refusal(path, f"its header does not give the offsets of {some(unplaced)}", RESTORE)
        for name, chunk in contents.tensors.items():
            offsets = checked_shape(places[name].get("saved_offsets"), file, "offsets")
            used = chunks.setdefault(name, {}).setdefault((offsets, chunk.shape), chunk)
            if used is not chunk:
                replicas.append((name, used, chunk))
    tensors = {}
    for name, found in chunks.items():
        boxes = [box for box in found if 0 not in box[1]] or list(found)
        shape = tuple(map(max, zip(*(map(int.__add__, *box) for box in boxes), strict=False)))
        tiles = [(offsets, chunk) for (offsets, _), chunk in found.items()]
        tensors[name] = assemble(tiles[0][1].dtype, shape, tiles, folder, name)
    return tensors, replicas
