"""How tensor parallelism cuts each of Megatron's tensors. The families' rules say which way."""

from collections.abc import Collection, Mapping
from typing import Any

from ckptjobs.models.family import Family
from ckptjobs.models.outline import Entry, Outline, nearest, pattern_of
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.megatron.names import is_routed
from ckptjobs.trainers.tensor_parallel import HALVES, WHOLE, Cut


def row_axis(name: str) -> int:
    """Routed experts are stacked on the first axis."""
    return 1 if is_routed(name) else 0


class Cuts:
    def __init__(self, names: Collection[str], family: Family | None = None) -> None:
        """For a checkpoint with these canonical names. Without its family, all of ours are asked, the nearest first."""
        self._outlines = [Outline(family, names)] if family else nearest(names)

    @property
    def family(self) -> Family:
        return self._outlines[0].family

    def in_tower(self, name: str) -> bool:
        """Whether the tensor belongs to a module of transformers that the trainer runs as it is."""
        return name.startswith(self._outlines[0].towers)

    def _entry(self, name: str) -> tuple[Outline, Entry] | None:
        pattern = pattern_of(name)
        knowing = (outline for outline in self._outlines if pattern in outline.entries)
        outline = None if self.in_tower(name) else next(knowing, None)
        return (outline, outline.entries[pattern]) if outline else None

    def of(self, name: str, tensors: Mapping[str, Lazy], transformer_engine: bool) -> Cut | None:
        """None for a tensor that we do not know. `tensors` may be one rank's or whole."""
        found = self._entry(name)
        if found is None:
            return WHOLE if self.in_tower(name) else None
        rows = row_axis(name)
        match found[1].rule.cut:
            case "rows":
                return Cut(rows)
            case "columns":
                return Cut(rows + 1)
            case "rows_if_local":
                return WHOLE if transformer_engine else Cut(rows)
            case "gated_rows":
                return _first_linear_of_mlp(name, tensors)
        return WHOLE

    def is_separate(self, name: str) -> bool:
        """Whether a norm keeps its own name in every kind of layer."""
        found = self._entry(name)
        return found is not None and found[1].separate

    def fused(self, name: str) -> tuple[str, list[str]] | None:
        """For a part such as `mixer.in_proj.weight.z`, the tensor in which a rank keeps it, and all its parts."""
        found = self._entry(name)
        if found is None or found[1].rule.fused is None:
            return None
        rule = found[1].rule
        own = next(part for part in (*rule.tensors, found[1].rule.fused) if name.endswith(part))
        prefix = name.removesuffix(own)
        return prefix + found[1].rule.fused, [prefix + part for part in rule.tensors]

    def part_sizes(self, name: str, args: Mapping[str, Any], where: str) -> list[int]:
        """The whole model's rows of each part of a fused tensor."""
        found = self._entry(name)
        assert found is not None
        return found[0].part_sizes(found[1].rule, args, where)


def _first_linear_of_mlp(name: str, tensors: Mapping[str, Lazy]) -> Cut | None:
    """With a gate it has twice as many rows as the second linear layer has columns."""
    module = name.rpartition("linear_fc1.")[0]
    second = tensors.get(f"{module}linear_fc2.weight")
    if second is None or not second.ndim:
        return None
    rows = row_axis(name)
    gated = tensors[name].shape[rows : rows + 1] == (2 * second.shape[-1],)
    return Cut(rows, HALVES) if gated else Cut(rows)
