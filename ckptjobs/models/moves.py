"""A rule with its sizes worked out, which takes Megatron's lazy tensors to Hugging Face's, and back.

Every rule is the same move. A tensor is made of named parts along one axis, such as `q`, `k` and `v`. Each side says
which of its tensors holds which parts, and how often the parts take turns there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ckptjobs.core.errors import some
from ckptjobs.models.family import EXPERT, SHARD, Holdings
from ckptjobs.tensors.boxes import Shape, replaced
from ckptjobs.tensors.dtypes import FLOAT32, Array
from ckptjobs.tensors.lazy import Computed, Lazy, join, stack, zeros
from ckptjobs.tensors.reader import Reader


class Misfit(Exception):
    """Tensors that a rule joins differ in dtype. The text lists them."""


@dataclass(frozen=True)
class Side:
    tensors: Holdings
    groups: int = 1
    transposed: bool = False
    unsqueezed: bool = False
    unused: Mapping[str, str] = field(default_factory=dict)
    shards: int | None = None

    @cached_property
    def by_expert(self) -> bool:
        return any(EXPERT in name for name in self.tensors)

    def groups_of(self, parts: Sequence[str]) -> int:
        return self.groups if len(parts) > 1 else 1


@dataclass(frozen=True)
class Move:
    megatron: Side
    hf: Side
    shape: Shape
    """Of all parts together. Stacked experts are its first axis."""
    axis: int
    sizes: Mapping[str, int]
    """Each part's length along the axis."""
    minus_one: bool = False

    def _shape_of(self, parts: Sequence[str]) -> Shape:
        return replaced(self.shape, self.axis, sum(self.sizes[part] for part in parts))

    @cached_property
    def megatron_shapes(self) -> dict[str, Shape]:
        return {name: self._shape_of(parts) for name, parts in self.megatron.tensors.items()}

    @cached_property
    def hf_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, parts in self.hf.tensors.items():
            shape = self._shape_of(parts)
            if self.hf.transposed:
                shape = (*shape[:-2], shape[-1], shape[-2])
            if self.hf.by_expert:
                shapes |= dict.fromkeys(self._of_each_expert[name], shape[1:])
            elif self.hf.shards:
                shapes |= {each: (rows, *shape[1:]) for each, rows in self._shards(name, shape[0]).items()}
            else:
                shapes[name] = (1, *shape) if self.hf.unsqueezed else shape
        return shapes

    @cached_property
    def _of_each_expert(self) -> dict[str, list[str]]:
        """Each Hugging Face name, spelt out for every expert."""
        around = {name: name.partition(EXPERT) for name in self.hf.tensors}
        experts = range(self.shape[0])
        return {name: [f"{before}{n}{after}" for n in experts] for name, (before, _, after) in around.items()}

    def _shards(self, name: str, rows: int) -> dict[str, int]:
        """Each one's name and rows. 10 rows in 3 shards are 4, 4 and 2."""
        most = -(-rows // (self.hf.shards or 1))
        starts = enumerate(range(0, rows, most))
        return {name.replace(SHARD, str(shard)): min(most, rows - start) for shard, start in starts}

    def to_hf(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """`tensors` must have all of `megatron_shapes`."""
        held = {name: tensors[name] for name in self.megatron.tensors}
        made: dict[str, Lazy] = {}
        for name, tensor in self._regrouped(held, self.megatron, self.hf).items():
            if self.minus_one:
                tensor = shifted(tensor, 1)
            if self.hf.transposed:
                tensor = _transposed(tensor)
            if self.hf.by_expert:
                made |= zip(self._of_each_expert[name], tensor.unstack(), strict=True)
            elif self.hf.shards:
                shards = self._shards(name, tensor.shape[0])
                made |= dict(zip(shards, tensor.split(list(shards.values()), 0), strict=True))
            else:
                made[name] = tensor.unsqueeze() if self.hf.unsqueezed else tensor
        return made

    def to_megatron(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """`tensors` must have all of `hf_shapes`."""
        held = {}
        for name in self.hf.tensors:
            if self.hf.by_expert:
                tensor = stack(_of_one_dtype({each: tensors[each] for each in self._of_each_expert[name]}))
            elif self.hf.shards:
                stem = name.partition(SHARD)[0]
                tensor = join(_of_one_dtype({each: tensors[each] for each in self.hf_shapes if each.startswith(stem)}))
            else:
                tensor = tensors[name].select(0) if self.hf.unsqueezed else tensors[name]
            if self.hf.transposed:
                tensor = _transposed(tensor)
            held[name] = shifted(tensor, -1) if self.minus_one else tensor
        return self._regrouped(held, self.hf, self.megatron)

    def _regrouped(self, tensors: Mapping[str, Lazy], source: Side, target: Side) -> dict[str, Lazy]:
        if source.groups == target.groups and list(source.tensors.values()) == list(target.tensors.values()):
            return dict(zip(target.tensors, tensors.values(), strict=True))
        dtype = _of_one_dtype(tensors)[0].dtype
        parts: dict[str, Lazy] = {}
        for name, held in source.tensors.items():
            parts |= self._taken_apart(tensors[name], held, source.groups_of(held))
        for part, filler in source.unused.items():
            parts[part] = parts.get(filler) or zeros(dtype, self._shape_of([part]))
        return {name: self._put_together(parts, held, target.groups_of(held)) for name, held in target.tensors.items()}

    def _taken_apart(self, tensor: Lazy, parts: Sequence[str], groups: int) -> dict[str, Lazy]:
        if groups == 1:
            pieces = tensor.split([self.sizes[part] for part in parts], self.axis)
        else:
            pieces = [tensor.take(rows, self.axis) for rows in self._rows(parts, groups)]
        return dict(zip(parts, pieces, strict=True))

    def _put_together(self, pieces: Mapping[str, Lazy], parts: Sequence[str], groups: int) -> Lazy:
        end_to_end = join([pieces[part] for part in parts], self.axis)
        if groups == 1:
            return end_to_end
        return end_to_end.take(np.argsort(np.concatenate(self._rows(parts, groups))), self.axis)

    def _rows(self, parts: Sequence[str], groups: int) -> list[Array]:
        """Where each part's rows are. Parts of 4 and 2 rows in 2 groups have rows `[0, 1, 3, 4]` and `[2, 5]`."""
        ends = np.cumsum([self.sizes[part] // groups for part in parts])
        by_group = np.arange(groups * ends[-1]).reshape(groups, -1)
        return [rows.ravel() for rows in np.split(by_group, ends[:-1], axis=1)]


def _of_one_dtype(tensors: Mapping[str, Lazy]) -> list[Lazy]:
    examples = {tensor.dtype: name for name, tensor in tensors.items()}
    if len(examples) > 1:
        raise Misfit(some(f"{name} is {dtype}" for dtype, name in examples.items()))
    return list(tensors.values())


def _transposed(tensor: Lazy) -> Lazy:
    return tensor.permute(*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2)


def shifted(tensor: Lazy, amount: int) -> Lazy:
    """The sum is made and kept in float32. In bfloat16, adding 1 would round most of a small value away."""

    def compute(start: Shape, out: Array, reader: Reader) -> None:
        out.view(np.float32)[...] = tensor.crop(start, out.shape).values(reader).astype(np.float32) + np.float32(amount)

    return Computed(FLOAT32, tensor.shape, compute)


def shifts_exactly(tensor: Lazy, amount: int) -> bool:
    """Whether `shifted` can be undone. It reads the tensor, which is a norm and so small."""
    with Reader() as reader:
        values = tensor.values(reader).astype(np.float64)
        return bool(np.array_equal(shifted(tensor, amount).values(reader).astype(np.float64) - amount, values))
