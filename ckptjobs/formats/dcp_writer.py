"""Laying out a PyTorch distributed checkpoint, which `dcp.load` reshards onto any ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from ckptjobs.engine.plan import File, Part, size_of
from ckptjobs.formats import dcp, torch_file
from ckptjobs.formats.dcp_index_writer import IndexWriter, Place
from ckptjobs.tensors.boxes import Shape, regions
from ckptjobs.tensors.lazy import Lazy

FILES = r"(__[0-9]+)?\.metadata|(?P<weights>__[0-9]+_[0-9]+\.distcp)"
"""Matches the name of any file of a DCP folder."""

_CHUNK_BYTES = 256 << 20  # `dcp.load` reads a whole chunk for any part of it
_FILE_BYTES = 2 << 30

Cut = Callable[[str, Lazy], Iterable[tuple[Shape, Shape]]]
"""Gives the offsets and shape of each chunk to store for a tensor."""


def by_rows(name: str, tensor: Lazy) -> Iterator[tuple[Shape, Shape]]:
    return regions(tensor.shape, _CHUNK_BYTES // tensor.dtype.size)


@cache
def _data_file(number: int) -> str:
    return f"__{number}_0.distcp"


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
    index = IndexWriter()
    archives: dict[object, tuple[list[Part], int]] = {}

    def store(name: str, tree: Any, rank: int = 0) -> Place:
        kind = (tree.dtype, tree.shape) if isinstance(tree, Lazy) else id(tree)
        if kind not in archives:  # chunks of one shape differ in their data alone
            archives[kind] = (made := torch_file.parts(tree)), sum(map(size_of, made))
        parts, size = archives[kind]
        if isinstance(tree, Lazy):
            parts = [tree if isinstance(part, Lazy) else part for part in parts]
            chunks_stored.append(tree)
            chunk_names.append(name)
        if not ranks and ends[-1] and ends[-1] + size > _FILE_BYTES:
            contents.append([])
            ends.append(0)
        number = rank if ranks else len(contents) - 1
        contents[number] += parts
        ends[number] += size
        return _data_file(number), ends[number] - size, size

    for name, tensor in tensors.items():
        boxes = enumerate(cut(name, tensor))
        chunks = ((start, shape, store(name, tensor.crop(start, shape), rank)) for rank, (start, shape) in boxes)
        index.add_tensor(name, tensor.dtype, tensor.shape, chunks)
    for name, tree in (objects or {}).items():
        index.add_object(name, store(name, tree))

    index_file = File(folder + dcp.INDEX, [index.pickled(paths)])
    names = cache(lambda: dict(zip(chunks_stored, chunk_names, strict=True)))
    return [*(File(folder + _data_file(number), parts, names) for number, parts in enumerate(contents)), index_file]
