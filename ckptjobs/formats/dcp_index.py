"""A DCP folder's `.metadata`, unpickled in little memory: a large run's lists a million chunks."""

from typing import Any, TypeVar

from ckptjobs.core import limits
from ckptjobs.core.sources import SourceFile
from ckptjobs.formats import pickles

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
        self.size: Any = state.get("length")
        self.transformed = bool(state.get("transform_descriptors"))


Entry = TypeVar("Entry", Box, Key, Place)


def seen_as(kind: type[Entry], value: object) -> Entry:
    """A trainer with a writer of its own, such as OLMo-core, has classes of its own with the same attributes."""
    if type(value) is kind:
        return value
    made = kind()
    made.__setstate__(pickles.attributes(value))
    return made


def is_sound(key: Key, place: Place) -> bool:
    if not (hasattr(key, "name") and hasattr(place, "file")):
        return False
    has_names = type(key.name) is type(place.file) is str
    return has_names and type(place.start) is type(place.size) is int and min(place.start, place.size) >= 0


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
        (_METADATA, "MetadataIndex"): Key,
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): Place,
    }
    return pickles.attributes(pickles.loads(_bytes_of(file), file, builders))
