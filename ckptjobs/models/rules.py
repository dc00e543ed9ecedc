"""The rules of which a family's table is made. Each takes one whole Megatron tensor to Hugging Face's, and back.

In a name, `{a,b}` stands for several tensors, a last `*` for `weight` and for `bias`, and `#` for an expert's number.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ckptjobs.core.dtypes import Array
from ckptjobs.core.errors import some
from ckptjobs.core.lazy import Lazy, join, stack
from ckptjobs.models.config import Config


class Misfit(Exception):
    """A tensor has not the shape that a rule needs. The text says what it needs."""


def _require(holds: bool, need: str) -> None:
    if not holds:
        raise Misfit(need)


def _require_joinable(parts: Sequence[Lazy]) -> None:
    kinds = {(part.dtype, part.shape[1:]) for part in parts}
    _require(len(kinds) == 1 and all(part.ndim for part in parts), "one dtype and one width")


@dataclass(frozen=True)
class Same:
    """The tensor changes its name and nothing else. The other rules build on this one."""

    megatron: str
    hf: str
    beside: str = field(default="", kw_only=True)
    """Going to Megatron, the rule holds only in a layer that has this tensor too."""

    @cached_property
    def _hf_names(self) -> list[str]:
        braces = re.fullmatch(r"(.*)\{(.*)\}(.*)", self.hf)
        return [braces[1] + word + braces[3] for word in braces[2].split(",")] if braces else [self.hf]

    def hf_names(self, config: Config) -> list[str]:
        return self._hf_names

    def to_hf(self, tensor: Lazy, config: Config) -> list[Lazy]:
        return [tensor]

    def to_megatron(self, parts: Sequence[Lazy], config: Config) -> Lazy:
        return parts[0]


class GluHalves(Same):
    """Megatron has the gate's rows, then the up projection's."""

    def to_hf(self, tensor: Lazy, config: Config) -> list[Lazy]:
        _require(tensor.ndim > 0 and tensor.shape[0] % 2 == 0, "an even number of rows")
        return tensor.chunk(2)

    def to_megatron(self, parts: Sequence[Lazy], config: Config) -> Lazy:
        _require_joinable(parts)
        _require(parts[0].shape == parts[1].shape, "halves of one shape")
        return join(parts)


class GroupedQKV(Same):
    """Megatron has, for each key-value head in turn, its query heads, its key and its value."""

    gates = 0

    def _rows(self, config: Config) -> list[Array]:
        """Where in Megatron's tensor each row of the query, key and value projections is."""
        queries = config.heads // config.groups
        heads = np.arange(sum(self._sizes(config))).reshape(config.groups, -1, config.head)
        query = heads[:, :-2].reshape(config.groups, 1 + self.gates, queries, config.head).swapaxes(1, 2)
        return [query.ravel(), heads[:, -2].ravel(), heads[:, -1].ravel()]

    def _sizes(self, config: Config) -> list[int]:
        return [heads * config.head for heads in (config.heads * (1 + self.gates), config.groups, config.groups)]

    def _need(self, config: Config) -> str:
        rows = " + ".join(map(str, self._sizes(config)))
        return f"{rows} rows, for {config.heads} heads and {config.groups} key-value heads of size {config.head}"

    def to_hf(self, tensor: Lazy, config: Config) -> list[Lazy]:
        _require(tensor.shape[:1] == (sum(self._sizes(config)),) and tensor.nbytes > 0, self._need(config))
        return [tensor.take(rows) for rows in self._rows(config)]

    def to_megatron(self, parts: Sequence[Lazy], config: Config) -> Lazy:
        _require_joinable(parts)
        _require([part.shape[0] for part in parts] == self._sizes(config) and parts[0].nbytes > 0, self._need(config))
        return join(parts).take(np.argsort(np.concatenate(self._rows(config))))


class GatedQKV(GroupedQKV):
    """Megatron has a group's output gates after its queries, and `q_proj` has each head's gate after that head."""

    gates = 1


class SwappedColumns(Same):
    """The left and right halves change places."""

    def to_hf(self, tensor: Lazy, config: Config) -> list[Lazy]:
        _require(tensor.ndim == 2 and tensor.shape[1] % 2 == 0, "an even number of columns")
        return [join(tensor.chunk(2, 1)[::-1], 1)]

    def to_megatron(self, parts: Sequence[Lazy], config: Config) -> Lazy:
        return self.to_hf(parts[0], config)[0]


class RotaryRowsLast(Same):
    """In each head of a sparse-attention indexer, Megatron has the rotary rows last and Hugging Face has them first."""

    def _rolled(self, tensor: Lazy, config: Config, direction: int) -> Lazy:
        head, rotary = config.count("index_head_dim"), config.count("qk_rope_head_dim")
        _require(tensor.ndim > 0 and tensor.nbytes > 0 and tensor.shape[0] % head == 0, f"heads of {head} rows")
        return tensor.take(np.roll(np.arange(tensor.shape[0]).reshape(-1, head), direction * rotary, 1).ravel())

    def to_hf(self, tensor: Lazy, config: Config) -> list[Lazy]:
        return [self._rolled(tensor, config, 1)]

    def to_megatron(self, parts: Sequence[Lazy], config: Config) -> Lazy:
        return self._rolled(parts[0], config, -1)


@dataclass(frozen=True)
class TransposedExperts(Same):
    """Experts stay stacked, and Hugging Face has each one's outputs on the last axis."""

    alternating: bool = False
    """Hugging Face has gate and up outputs in turn."""

    def _swapped(self, tensor: Lazy) -> Lazy:
        _require(tensor.ndim in (2, 3) and tensor.nbytes > 0, "a matrix or a bias for each expert")
        return tensor.permute(0, 2, 1) if tensor.ndim == 3 else tensor

    def _turns(self, tensor: Lazy) -> Array:
        _require(tensor.shape[1] % 2 == 0, "an even number of outputs")
        return np.arange(tensor.shape[1]).reshape(2, -1).T.ravel()

    def to_hf(self, tensor: Lazy, config: Config) -> list[Lazy]:
        swapped = self._swapped(tensor)
        return [self._swapped(tensor.take(self._turns(tensor), 1)) if self.alternating else swapped]

    def to_megatron(self, parts: Sequence[Lazy], config: Config) -> Lazy:
        tensor = self._swapped(parts[0])
        return tensor.take(np.argsort(self._turns(tensor)), 1) if self.alternating else tensor


@dataclass(frozen=True)
class EachExpert(Same):
    """Megatron's experts are stacked, and Hugging Face has them one by one, each by the rule `each`."""

    each: type[Same] = Same

    def hf_names(self, config: Config) -> list[str]:
        return [name.replace("#", str(n)) for n in range(max(config.experts, 1)) for name in self._hf_names]

    def to_hf(self, tensor: Lazy, config: Config) -> list[Lazy]:
        _require(config.experts > 0 and tensor.shape[:1] == (config.experts,), f"{config.experts} experts")
        rule = self.each(self.megatron, self.hf)
        return [part for expert in range(config.experts) for part in rule.to_hf(tensor.select(expert), config)]

    def to_megatron(self, parts: Sequence[Lazy], config: Config) -> Lazy:
        rule, step = self.each(self.megatron, self.hf), len(self._hf_names)
        experts = [rule.to_megatron(parts[first : first + step], config) for first in range(0, len(parts), step)]
        kinds = dict.fromkeys(map(repr, experts))
        _require(len(kinds) == 1, f"experts of one dtype and shape, not {some(kinds)}")
        return stack(experts)
