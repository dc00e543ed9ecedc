"""How SwissArmyTransformer cuts a model over tensor-parallel ranks: GLM-130B's layer, and the default one."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.storage.location import Location
from ckptjobs.tensors.dtypes import INT8
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.tensor_parallel import WHOLE, Cut

GLM, DEFAULT = "GLM-130B", "SAT default"
SCALE = "_scale"
EMBEDDING = "transformer.word_embeddings.weight"
POSITIONS = "transformer.position_embeddings.weight"
QKV, DENSE = "attention.query_key_value.weight", "attention.dense.weight"
UP, GATE, DOWN = "mlp.dense_h_to_4h.weight", "mlp.dense_h_to_4h_gate.weight", "mlp.dense_4h_to_h.weight"
LINEAR = (QKV, DENSE, UP, DOWN)
"""The weights that every layer has, and that quantisation changes."""

_LAYER = re.compile(r"transformer\.layers\.(0|[1-9][0-9]{0,8})\.(.*)", re.DOTALL)

# Each tensor's axes. `hidden` and `any` are whole on every rank, and `Layout.blocks` says how the others are cut.
_IN_A_LAYER = {
    QKV: ("qkv", "hidden"),
    "attention.query_key_value.bias": ("qkv",),
    DENSE: ("hidden", "attention"),
    "attention.dense.bias": ("hidden",),
    "attention.rotary_emb.inv_freq": ("any",),
    UP: ("up", "hidden"),
    "mlp.dense_h_to_4h.bias": ("up",),
    GATE: ("inner", "hidden"),
    "mlp.dense_h_to_4h_gate.bias": ("inner",),
    DOWN: ("hidden", "inner"),
    "mlp.dense_4h_to_h.bias": ("hidden",),
}
_OUTSIDE = {
    EMBEDDING: ("vocabulary", "hidden"),
    POSITIONS: ("any", "hidden"),
    "mixins.rotary-embedding.rotary_emb.inv_freq": ("any",),
}
_NORM = re.compile(r"transformer\.(layers\.[0-9]+\.)?\w*layernorm\.(weight|bias)")
_CLASSES = {"GLM130B": GLM, "BaseModel": DEFAULT}
_FOREIGN = "Only GLM-130B's layer and SAT's default layer can be resharded."


def in_layer(name: str) -> str:
    """The name within its layer. Empty for a tensor outside the layers."""
    match = _LAYER.fullmatch(name)
    return match[2] if match else ""


def _first(name: str) -> str:
    return f"transformer.layers.0.{name}"


def _axes(name: str) -> tuple[str, ...] | None:
    weight = in_layer(name).removesuffix(SCALE)
    if weight in LINEAR and name.endswith(SCALE):
        return _IN_A_LAYER[weight][:1]
    return ("hidden",) if _NORM.fullmatch(name) else _IN_A_LAYER.get(in_layer(name)) or _OUTSIDE.get(name)


def has_own_scales(name: str) -> bool:
    """The scales of a weight that is cut by columns look like copies, but each rank has its own."""
    return in_layer(name) in (DENSE + SCALE, DOWN + SCALE)


@dataclass(frozen=True)
class Layout:
    """What the shapes of a checkpoint's ranks say. Sizes that are cut are a rank's, with int4 columns unpacked."""

    ranks: Sequence[Mapping[str, Lazy]]
    family: str
    hidden: int
    attention: int
    keys: int
    """The rows of K, and of V: fewer than `attention` with multi-query heads."""
    inner: int
    bits: int | None
    whole_vocabulary: bool = False

    @property
    def tp(self) -> int:
        return len(self.ranks)

    @property
    def names(self) -> list[str]:
        return list(self.ranks[0])

    @cached_property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        glm = self.family == GLM
        vocabulary = {} if self.whole_vocabulary else {"vocabulary": self.ranks[0][EMBEDDING].shape[:1]}
        return vocabulary | {
            "qkv": (3 * self.attention,) if glm else (self.attention, self.keys, self.keys),
            "attention": (self.attention,),
            "up": (self.inner, self.inner) if glm else (self.inner,),
            "inner": (self.inner,),
        }

    def _packing(self, name: str, axis: int) -> int:
        return 2 if self.bits == 4 and axis == 1 and in_layer(name) in LINEAR else 1

    def cut(self, name: str) -> Cut:
        for axis, role in enumerate(_axes(name) or ()):
            if role in self.blocks:
                return Cut(axis, tuple(size // self._packing(name, axis) for size in self.blocks[role]))
        return WHOLE

    def copies(self, name: str) -> list[Lazy]:
        return [rank[name] for rank in self.ranks]

    def feeders(self, rank: int, tp: int) -> range:
        """The saved ranks that give `rank` of `tp` its rows and columns."""
        return range(rank * self.tp // tp, -(-(rank + 1) * self.tp // tp))

    def shards(self, name: str, tp: int) -> list[Lazy]:
        """What each of `tp` ranks holds. The degree must fit."""
        held, cut = self.copies(name), self.cut(name)
        if cut is WHOLE or tp == self.tp:
            return [held[self.feeders(rank, tp)[0]] for rank in range(tp)]
        return cut.split(cut.join(held), tp)

    def misfits(self) -> Iterator[str]:
        sizes = {"hidden": self.hidden} | {role: sum(blocks) for role, blocks in self.blocks.items()}
        for name, tensor in self.ranks[0].items():
            axes = _axes(name) or ()
            wanted = [sizes[role] // self._packing(name, at) if role in sizes else None for at, role in enumerate(axes)]
            fits = tensor.ndim == len(axes) and all(w in (None, n) for w, n in zip(wanted, tensor.shape, strict=True))
            packed = bool(self.bits) and in_layer(name) in LINEAR
            if not fits:
                yield f"{name} is {list(tensor.shape)}, not [{', '.join(str(size or 'any') for size in wanted)}]"
            elif not (tensor.dtype is INT8 if packed else tensor.dtype.floating):
                yield f"{name} is {tensor.dtype}, not {'int8' if packed else 'floating-point'}"
            elif packed and name + SCALE not in self.ranks[0]:
                yield f"{name} is quantised, but has no {name}{SCALE}"
            elif name.endswith(SCALE) and not self.bits:
                yield f"{name} is a scale, but the weights are not quantised"


def _require_known_names(rank: Mapping[str, Lazy], where: Location) -> None:
    if unknown := sorted((name for name in rank if _axes(name) is None), key=natural):
        fix = "A mixin may cut its tensors in any way. Remove them, or merge them into the model's own weights."
        raise Refusal(where, f"no rule says how these tensors are cut over ranks: {some(unknown)}", fix)
    layers = len({match[1] for match in map(_LAYER.fullmatch, rank) if match})
    needed = [EMBEDDING, *(f"transformer.layers.{layer}.{name}" for layer in range(layers or 1) for name in LINEAR)]
    if missing := [name for name in needed if name not in rank]:
        raise Refusal(where, f"these weights are missing: {some(missing)}", "Use a checkpoint of the whole model.")
    if odd := [f"{name} is {rank[name]}" for name in needed if rank[name].ndim != 2 or not rank[name].nbytes]:
        raise Refusal(where, f"these weights are no matrices: {some(odd)}", _FOREIGN)


def recognise(ranks: Sequence[Mapping[str, Lazy]], config: Mapping[str, Any], where: Location) -> Layout:
    """Tell the layout from the shapes, on which the ranks must agree, and check every tensor against it."""
    rank = ranks[0]
    _require_known_names(rank, where)
    qkv, dense, up, down = (rank[_first(name)] for name in LINEAR)
    hidden = dense.shape[0]
    bits = None if qkv.dtype is not INT8 else 4 if 2 * qkv.shape[1] == hidden else 8
    attention, inner = (weight.shape[1] * (2 if bits == 4 else 1) for weight in (dense, down))
    keys = (qkv.shape[0] - attention) // 2
    family = GLM if up.shape[0] == 2 * inner else DEFAULT
    extras = [name for name in (POSITIONS, _first(GATE)) if name in rank]
    if family == GLM and extras:
        cause = f"{_first(UP)} has two halves, as GLM-130B's has, but GLM-130B has no {some(extras)}"
        raise Refusal(where, cause, _FOREIGN)
    named = config.get("model_class")
    if isinstance(named, str) and _CLASSES.get(named, family) != family:
        cause = f"its config has model_class {named}, but the shapes are those of the {family} layer"
        raise Refusal(where, cause, "The two order QKV differently. Put this model's own model_config.json beside it.")
    layout = Layout(ranks, family, hidden, attention, keys if 0 < keys < attention else attention, inner, bits)
    if misfits := list(layout.misfits()):
        raise Refusal(where, f"these tensors do not fit the {family} layer: {some(misfits)}", _FOREIGN)
    return layout
