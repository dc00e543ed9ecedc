"""Laying out a PyTorch distributed checkpoint, which `dcp.load` reshards onto any ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from ckptjobs.engine.plan import File, Part, size_of
from ckptjobs.formats import dcp, pickles, torch_file
from ckptjobs.formats.pickles import Foreign, Size, instance, named
from ckptjobs.tensors.boxes import Shape, regions
from ckptjobs.tensors.lazy import Lazy

FILES = r"(__[0-9]+)?\.metadata|(?P<weights>__[0-9]+_[0-9]+\.distcp)"
"""Matches the name of any file of a DCP folder."""

_CHUNK_BYTES = 256 << 20  # `dcp.load` reads a whole chunk for any part of it
_FILE_BYTES = 2 << 30
_METADATA = "torch.distributed.checkpoint.metadata"

Cut = Callable[[str, Lazy], Iterable[tuple[Shape, Shape]]]
"""Gives the offsets and shape of each chunk to store for a tensor."""


def by_rows(name: str, tensor: Lazy) -> Iterator[tuple[Shape, Shape]]:
    return regions(tensor.shape, _CHUNK_BYTES // tensor.dtype.size)


@cache
def _data_file(number: int) -> str:
    return f"__{number}_0.distcp"


def _properties(tensor: Lazy) -> Foreign:
    layout = named("torch.serialization", "_get_layout")("torch.strided")
    contiguous = named(_METADATA, "_MEM_FORMAT_ENCODING")(0)
    return instance(
        _METADATA, "TensorProperties", (named("torch", tensor.dtype.name), layout, False, contiguous, False)
    )


def _classes(tensors: Iterable[Lazy]) -> list[type[Foreign]]:
    """All that an index names."""
    own = ("Metadata", "MetadataIndex", "TensorProperties", "_MEM_FORMAT_ENCODING")
    own_too = (f"{kind}StorageMetadata" for kind in ("Tensor", "Chunk", "Bytes"))
    return [
        *(named(_METADATA, name) for name in (*own, *own_too)),
        *(named("torch", name) for name in ("Size", *sorted({tensor.dtype.name for tensor in tensors}))),
        named("torch.serialization", "_get_layout"),
        named("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ]


def files(
    tensors: Mapping[str, Lazy],
    objects: Mapping[str, Any] | None = None,
    *,
    paths: Mapping[str, tuple[Any, ...]] | None = None,
    cut: Cut = by_rows,
    folder: str = "",
    ranks: int | None = None,
) -> list[File]:
    """The data files and the index. `objects` are trees of `torch_file`, and `folder` is put before each name.

    With `ranks` there is a file for each rank, which holds the chunks that `cut` gives at that place in its order.
    """
    contents: list[list[Part]] = [[] for _ in range(ranks or 1)]
    ends = [0] * len(contents)
    chunks_stored: list[Lazy] = []
    chunk_names: list[str] = []
    entries: dict[str, Foreign] = {}
    places: dict[Foreign, Foreign] = {}

    archives: dict[object, tuple[list[Part], int]] = {}
    size_object = cache(Size)  # the index then spells equal ones once

    def store(tree: Any, **key: Any) -> None:
        kind = (tree.dtype, tree.shape) if isinstance(tree, Lazy) else id(tree)
        if kind not in archives:  # chunks of one shape differ in their data alone
            archives[kind] = (made := torch_file.parts(tree)), sum(map(size_of, made))
        parts, size = archives[kind]
        if isinstance(tree, Lazy):
            parts = [tree if isinstance(part, Lazy) else part for part in parts]
            chunks_stored.append(tree)
            chunk_names.append(key["fqn"])
        if not ranks and ends[-1] and ends[-1] + size > _FILE_BYTES:
            contents.append([])
            ends.append(0)
        number = (key["index"] or 0) if ranks else len(contents) - 1
        contents[number] += parts
        place = {"relative_path": _data_file(number), "offset": ends[number], "length": size}
        places[instance(_METADATA, "MetadataIndex", key)] = instance(
            "torch.distributed.checkpoint.filesystem", "_StorageInfo", place
        )
        ends[number] += size

    for name, tensor in tensors.items():
        chunks = []
        for index, (offsets, shape) in enumerate(cut(name, tensor)):
            corner = size_object(offsets)
            store(tensor.crop(offsets, shape), fqn=name, index=index, offset=corner)
            chunks.append(instance(_METADATA, "ChunkStorageMetadata", {"offsets": corner, "sizes": size_object(shape)}))
        fields = {"properties": _properties(tensor), "size": Size(tensor.shape), "chunks": chunks}
        entries[name] = instance(_METADATA, "TensorStorageMetadata", fields)
    for name, tree in (objects or {}).items():
        store(tree, fqn=name, index=None)
        entries[name] = instance(_METADATA, "BytesStorageMetadata", None)

    metadata = {
        "state_dict_metadata": entries,
        "planner_data": dict(paths or {name: (name,) for name in entries}),
        "storage_data": places,
        "storage_meta": None,
        "version": "1.0.0",
    }
    index_bytes = pickles.dumps_quickly(instance(_METADATA, "Metadata", metadata), _classes(tensors.values()))
    index_file = File(folder + dcp.INDEX, [index_bytes])
    names = cache(lambda: dict(zip(chunks_stored, chunk_names, strict=True)))
    return [*(File(folder + _data_file(number), parts, names) for number, parts in enumerate(contents)), index_file]
