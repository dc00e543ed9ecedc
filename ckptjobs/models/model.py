"""A family with a config: Megatron's arguments for it, every tensor's names and shapes, and the moves between them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.models.config import Config
from ckptjobs.models.families import family_of
from ckptjobs.models.family import EXPERT, SHARD, Family, Holdings, Module, Place, Rule
from ckptjobs.models.formula_names import Scope, facts
from ckptjobs.models.formulas import Formula, is_constant
from ckptjobs.models.moves import Misfit, Move, Side
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.lazy import Lazy, zeros

Args = dict[str, Any]
Shapes = dict[str, Shape]
Tensors = dict[str, Lazy]

MOST_LAYERS = 10_000


class Model:
    def __init__(
        self,
        family: Family,
        config: Config,
        *,
        megatron_names: Collection[str] = (),
        argument_names: Collection[str] = (),
        on_disk: Mapping[str, Lazy] | None = None,
        mtp_layers: int | None = None,
        vocab_size: int | None = None,
    ) -> None:
        """The names of a checkpoint's tensors and arguments, and an origin's tensors, choose among the layouts.

        Without `mtp_layers`, there are as many multi-token-prediction layers as `on_disk` has.
        """
        self.family, self.config = family, config
        self._on_disk = on_disk or {}
        self._mtp_layers = mtp_layers
        self._room = limits.TENSORS
        known = facts(megatron_names, self._on_disk, argument_names)
        if vocab_size:
            known["vocab_size"] = vocab_size
        self.scope = Scope(family, config, known)
        self.scope["layers"]  # a config with too many is refused before any list of them is made
        for fault, condition in family.limits.items():
            if condition(self.scope):
                raise config.refuse(fault(self.scope))

    @cached_property
    def args(self) -> Args:
        """Under the names of Megatron's command line."""
        values = {name: self.scope[name] for name in self.family.settings}
        return {name: value for name, value in values.items() if value is not None}

    def beyond_flags(self) -> list[str]:
        """What this config says and Megatron's arguments cannot."""
        return self._beyond_flags(always=False)

    def built_by_trainer(self) -> list[str]:
        """What every model of the family has, and the trainer's own code builds, such as a vision tower."""
        return self._beyond_flags(always=True)

    def _beyond_flags(self, always: bool) -> list[str]:
        remarks = self.family.beyond_flags.items()
        return [what(self.scope) for what, when in remarks if is_constant(when.tree) == always and when(self.scope)]

    def saved_keys(self) -> dict[str, Any]:
        """The config's values for the family's `saved_keys`."""
        values = {key: self.scope.key(key) for key in self.family.saved_keys}
        return {key: value for key, value in values.items() if value is not None}

    @cached_property
    def main(self) -> list[Move]:
        """The moves of all but the multi-token-prediction layers and the copied towers."""
        return self._moves(mtp=False, depth=0)

    @cached_property
    def mtp(self) -> list[list[Move]]:
        """The moves of each multi-token-prediction layer."""
        if self._mtp_layers is not None:
            return [self._moves(mtp=True, depth=depth) for depth in range(self._mtp_layers)]
        layers: list[list[Move]] = []
        unclaimed = set(self._on_disk)
        while True:
            moves = self._moves(mtp=True, depth=len(layers))
            names = {name for move in moves for name in move.hf_shapes}
            if unclaimed.isdisjoint(names):
                return layers
            unclaimed -= names
            layers.append(moves)

    @cached_property
    def moves(self) -> list[Move]:
        return self.main + [move for layer in self.mtp for move in layer]

    @cached_property
    def megatron_shapes(self) -> Shapes:
        """Under the canonical names. The vocabulary is not padded."""
        return {name: shape for move in self.moves for name, shape in move.megatron_shapes.items()}

    @cached_property
    def hf_shapes(self) -> Shapes:
        """Under the names on disk. A tied output layer is not among them."""
        return {name: shape for move in self.moves for name, shape in move.hf_shapes.items()}

    @cached_property
    def head_name(self) -> str:
        """Hugging Face's name for the output layer, which it has even if that is tied."""
        for place, scope in self._places(mtp=False, depth=0):
            for module in self.family.modules_in(place):
                for rule in module.rules:
                    if "output_layer.weight" in rule.tensors:
                        return module.hf(scope) + next(iter(rule.forms[0].tensors))
        return "lm_head.weight"

    @cached_property
    def towers(self) -> dict[str, str]:
        """Megatron's prefix -> Hugging Face's."""
        return {tower.megatron: tower.hf(self.scope) for tower in self.family.towers if self.scope.holds(tower.when)}

    def copies(self, mtp: bool) -> dict[str, str]:
        """Hugging Face's names for repeated tensors -> Megatron's for the original. Not all origins have MTP's."""
        found: dict[str, str] = {}
        for depth in range(len(self.mtp) if mtp else 1):
            for place, scope in self._places(mtp, depth):
                found |= {place.hf(scope) + name: original(scope) for name, original in place.copies.items()}
        return found

    def _places(self, mtp: bool, depth: int) -> Iterator[tuple[Place, Scope]]:
        for place in self.family.places:
            if place.mtp != mtp or not self.scope.holds(place.when):
                continue
            count = place.count.count(self.scope, least=0) if place.count else 1
            if count > MOST_LAYERS:
                raise self.config.refuse(f"it has {count} layers, past the limit of {MOST_LAYERS}")
            for layer in range(count):
                yield place, self.scope.within(place.values, layer=layer, depth=depth)

    def _moves(self, mtp: bool, depth: int) -> list[Move]:
        moves = []
        for place, scope in self._places(mtp, depth):
            for module in self.family.modules_in(place):
                if scope.holds(module.when):
                    prefixes = (place.megatron(scope) + module.megatron(scope), place.hf(scope) + module.hf(scope))
                    rules = [rule for rule in module.rules if scope.holds(*rule.conditions)]
                    moves += [self._move(rule, module, scope, *prefixes) for rule in rules]
        return moves

    def _move(self, rule: Rule, module: Module, scope: Scope, megatron: str, hf: str) -> Move:
        experts = (module.experts.count(scope),) if module.experts else ()
        self._room -= experts[0] if experts else 1
        if self._room < 0:
            raise self.config.refuse(f"it calls for more than the limit of {limits.TENSORS} tensors")
        sizes = {part: size.count(scope) for part, size in rule.parts.items()}
        shape = [size.count(scope) if size else sum(sizes.values()) for size in rule.shape]

        def side(prefix: str, tensors: Holdings, groups: Formula | None) -> Side:
            made = Side({prefix + name: parts for name, parts in tensors.items()}, groups.count(scope) if groups else 1)
            if groups and any(sizes[part] % made.groups_of(parts) for parts in tensors.values() for part in parts):
                raise groups.refuse(
                    scope, f"parts of {some(sizes.values())} rows do not fall into {made.groups} groups"
                )
            return made

        ours = side(megatron, rule.tensors, rule.groups)
        axis = len(experts) + rule.shape.index(None)
        choices = []
        for form in rule.forms:
            theirs = replace(
                side(hf, form.tensors, form.groups),
                transposed=form.transposed,
                unsqueezed=form.unsqueezed,
                unused=form.unused,
                shards=min(form.shards.count(scope), limits.TENSORS) if form.shards else None,
            )
            choices.append(Move(ours, theirs, (*experts, *shape), axis, sizes, rule.minus_one))
        return max(choices, key=self._likeness) if len(choices) > 1 and self._on_disk else choices[0]

    def _likeness(self, move: Move) -> tuple[int, bool]:
        """How many of this form's tensors the origin has, if it has them all, and whether in this form's shapes."""
        shapes = move.hf_shapes
        names = [name.replace(EXPERT, "0").replace(SHARD, "0") for name in move.hf.tensors]
        if not all(name in self._on_disk for name in names):
            return 0, False
        return len(names), all(self._on_disk[name].shape == shapes[name] for name in names)

    def to_hf(self, tensors: Mapping[str, Lazy], where: str) -> tuple[Tensors, Tensors]:
        """The tensors under Hugging Face's names, and those that no rule takes. Absent ones are skipped."""
        self.require_shapes(tensors, self.megatron_shapes, where)
        left = dict(tensors)
        made: Tensors = {}
        for move in self.moves:
            held = _taken(left, move.megatron_shapes, where)
            try:
                made |= move.to_hf(held) if held else {}
            except Misfit as dtypes:
                raise _of_several_dtypes(where, dtypes) from None
        for ours, theirs in sorted(self.towers.items(), reverse=True):  # a longer prefix comes before its stem
            made |= _moved(left, ours, theirs)
        return made, left

    def to_megatron(self, tensors: Mapping[str, Lazy], where: str) -> tuple[Tensors, Tensors]:
        """The tensors under Megatron's canonical names, and those that no rule takes. Absent ones are skipped."""
        self.require_shapes(tensors, self.hf_shapes, where)
        left = dict(tensors)
        made: Tensors = {}
        for move in self.moves:
            held = _taken(left, move.hf_shapes, where)
            try:
                made |= move.to_megatron(held) if held else {}
            except Misfit as dtypes:
                raise _of_several_dtypes(where, dtypes) from None
            if not move.hf.tensors and made:
                dtype = next(iter(made.values())).dtype
                made |= {name: zeros(dtype, shape) for name, shape in move.megatron_shapes.items()}
        for theirs, ours in sorted(((hf, megatron) for megatron, hf in self.towers.items()), reverse=True):
            made |= _moved(left, theirs, ours)
        return made, left

    def require_shapes(self, tensors: Mapping[str, Lazy], shapes: Shapes, where: str) -> None:
        wrong = [name for name, tensor in tensors.items() if shapes.get(name, tensor.shape) != tensor.shape]
        if wrong:
            both = some(f"{name} ({list(tensors[name].shape)}, not {list(shapes[name])})" for name in wrong)
            cause = f"these tensors have other shapes than the config of {self.config.where} gives them: {both}"
            raise Refusal(where, cause, "Use the config of the model that was trained.")


def _taken(tensors: Tensors, names: Collection[str], where: str) -> Tensors:
    """Remove and give all of these tensors, or none."""
    held = {name: tensors.pop(name) for name in names if name in tensors}
    if held and len(held) < len(names):
        missing = sorted(set(names) - held.keys(), key=natural)
        raise Refusal(where, f"it lacks {some(missing)}", "Download or save the model again.")
    return held


def _of_several_dtypes(where: str, dtypes: Misfit) -> Refusal:
    return Refusal(where, f"the parts of one tensor must have one dtype, but {dtypes}", "Cast them to one first.")


def _moved(tensors: Tensors, old: str, new: str) -> Tensors:
    return {new + name.removeprefix(old): tensors.pop(name) for name in list(tensors) if name.startswith(old)}


def shapes_on_disk(hf_config: Mapping[str, Any], on_disk: Mapping[str, Lazy] | None = None) -> Shapes | None:
    """The tensors that a config calls for, or None where only transformers can say, as for a model with a tower.

    A tied `lm_head.weight` is not among them. `on_disk` chooses between forms, such as stacked experts, and says how
    many multi-token-prediction layers there are.
    """
    try:
        model = Model(*family_of(hf_config, "the config"), on_disk=on_disk)
        if model.towers or (model.family.unlisted and model.family.unlisted(model.scope)):
            return None
        return model.hf_shapes
    except Refusal:
        return None
