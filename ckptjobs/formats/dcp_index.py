"""A DCP folder's `.metadata`, unpickled in little memory: a large run's lists a million chunks."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

from ckptjobs.core import limits
from ckptjobs.formats import pickles
from ckptjobs.storage.sources import SourceFile
from ckptjobs.tensors.boxes import shared

_METADATA = "torch.distributed.checkpoint.metadata"

# An unpickler keeps all that a pickle memoizes. Nothing refers back to an object's dict of attributes, or to the tuples
# that a `torch.Size` is made from. These have the same length and memoize the finished object in their place.
_UNMEMOIZED = {
    b")\x81\x94}\x94": b")\x81\x94\x94}",
    **{closing + b"\x94\x85\x94R\x94": closing + b"\x85R\x94\x94\x94" for closing in (b"\x85", b"\x86", b"\x87", b"t")},
}


class Box:
    """`ChunkStorageMetadata`. In these three classes any value may be of any type."""

    __slots__ = ("offsets", "sizes")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.offsets, self.sizes = state.get("offsets"), state.get("sizes")


class Key:
    """`MetadataIndex`."""

    __slots__ = ("name", "offsets")
    name: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.name, self.offsets = state.get("fqn"), state.get("offset") or ()


class Place:
    """`_StorageInfo`."""

    __slots__ = ("file", "size", "start", "transformed")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.file: Any = state.get("relative_path")
        self.start: Any = state.get("offset")
        size = state.get("length")
        self.size: Any = shared(size) if type(size) is int else size
        self.transformed = bool(state.get("transform_descriptors"))


class NoTensor:
    """`BytesStorageMetadata`. Megatron has one for each linear layer of each expert."""

    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        """It has none."""


Entry = TypeVar("Entry", Box, Key, Place)


def seen_as(kind: type[Entry], values: Iterable[object]) -> list[Entry]:
    """A trainer with a writer of its own, such as OLMo-core, has classes of its own with the same attributes."""

    def converted(value: object) -> Entry:
        made = kind()
        made.__setstate__(pickles.attributes(value))
        return made

    return [value if type(value) is kind else converted(value) for value in values]


def are_sound(keys: Sequence[Key], places: Sequence[Place]) -> bool:
    try:
        names = chain(map(attrgetter("name"), keys), map(attrgetter("file"), places))
        counts = [*map(attrgetter("start"), places), *map(attrgetter("size"), places)]
        return set(map(type, names)) <= {str} and set(map(type, counts)) <= {int} and min(counts, default=0) >= 0
    except AttributeError:  # the pickle gave one no state
        return False


def _bytes_of(file: SourceFile) -> bytes:
    data = file.whole(limits.PICKLE_BYTES)
    for memoized, plain in _UNMEMOIZED.items():
        data = data.replace(memoized, plain)
    return data


def read(file: SourceFile) -> dict[str, Any]:
    """The attributes of its `Metadata`. Shapes are tuples, and equal ones are one object."""
    shapes: dict[Any, Any] = {}

    def shape(counts: Any = ()) -> Any:
        return shapes.setdefault(counts, counts) if type(counts) is tuple else pickles.size(counts)

    builders: pickles.Builders = {
        ("torch", "Size"): shape,
        (_METADATA, "ChunkStorageMetadata"): Box,
        (_METADATA, "BytesStorageMetadata"): NoTensor,
        (_METADATA, "MetadataIndex"): Key,
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): Place,
    }
    return pickles.attributes(pickles.loads(_bytes_of(file), file, builders))
