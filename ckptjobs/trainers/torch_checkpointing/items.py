"""The items of a save, such as `model` and `optimizer`, with the ranks' shards put together."""

from collections.abc import Iterator, Sequence
from typing import Any

from ckptjobs.core import limits
from ckptjobs.formats import safetensors_file, sharded_tensors, torch_file
from ckptjobs.formats.sharded_tensors import Held
from ckptjobs.models.training.state import Replica
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import dotted
from ckptjobs.trainers.fsdp import rank_files
from ckptjobs.trainers.torch_checkpointing.metadata import SAFETENSORS, ItemFile, Metadata


class Items(dict[str, Lazy]):
    """Whole tensors as `ITEM.NAME`. Nested keys are joined by dots, as DCP joins them."""

    def __init__(self, folder: Location, files: Sequence[ItemFile], metadata: Metadata | None) -> None:
        super().__init__()
        self.folder, self._metadata = folder, metadata
        self.objects: dict[str, Any] = {}
        """The values that are no tensors, as the first rank that has them saved them."""
        self.replicas: list[Replica] = []
        shards: dict[str, list[Held]] = {}
        for entries in overlapped(self._entries, files):
            for name, value in entries.items():
                if isinstance(value, Held):
                    shards.setdefault(name, []).append(value)
                else:
                    self.objects.setdefault(name, value)
        for name, ranks in shards.items():
            self._add(name, ranks)

    def load(self, name: str) -> Any:
        return self.objects[name]

    def _entries(self, file: ItemFile) -> dict[str, Any]:
        source = SourceFile(self.folder / file.name)
        if file.serialization == SAFETENSORS and self._metadata:
            shards = safetensors_file.read(source.path).tensors.items()
            return {f"{file.item}.{name}": self._metadata.placed(file, name, shard, source) for name, shard in shards}
        entries = {}
        for name, value in _flattened((file.item,), torch_file.read(source.path).tree, source):
            is_tensor = isinstance(value, Lazy) or torch_file.subclass_of(value)
            if not name.endswith("._extra_state"):
                entries[name] = sharded_tensors.held_in(value, name, source) if is_tensor else value
        return entries

    def _add(self, name: str, ranks: Sequence[Held]) -> None:
        """Plain tensors, such as a rank's own metrics, may differ in shape. Only the model's are compared."""
        if all(len(held.tiles) == 1 and held.tiles[0][1].shape == held.shape for held in ranks):
            self[name], *copies = (held.tiles[0][1] for held in ranks)
            self.replicas += [Replica(name, self[name], copy) for copy in copies]
        else:
            self[name], replicas = rank_files.whole(name, ranks, self.folder)
            self.replicas += replicas


def _flattened(keys: tuple[object, ...], tree: Any, file: SourceFile) -> Iterator[tuple[str, Any]]:
    """A list of plain values, such as Adam's betas, stays one value."""
    todo = [(keys, tree)]
    for _ in range(8 * limits.TENSORS):
        if not todo:
            return
        keys, value = todo.pop()
        if len(keys) > limits.NESTING or len(todo) > 8 * limits.TENSORS:
            break
        if isinstance(value, dict):
            todo += reversed([((*keys, key), inner) for key, inner in value.items()])
        elif isinstance(value, list | tuple) and not all(isinstance(inner, int | float | str) for inner in value):
            todo += reversed([((*keys, index), inner) for index, inner in enumerate(value)])
        else:
            yield dotted(keys), value
    raise file.damaged(f"its values nest more than {limits.NESTING} deep, or number more than {8 * limits.TENSORS}")
