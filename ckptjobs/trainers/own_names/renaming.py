"""A model under a trainer's own names, turned into transformers' by that trainer's `Naming`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.core.patterns import Patterns
from ckptjobs.hf.origin import RIGHT_ORIGIN, Origin, is_derived
from ckptjobs.hf.weights import prefixes
from ckptjobs.hf.weights.matching import Found, unknown_names
from ckptjobs.models.family import EXPERT
from ckptjobs.models.training.state import State, Tensors
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.reader import Reader
from ckptjobs.trainers.own_names.layouts import LAYOUTS, Heads, Misfit, evens_then_odds
from ckptjobs.trainers.own_names.naming import Naming, Rule, shipped

_IN_STATE_DICTS = ("olmo_core", "torchtune", "torchtitan")
"""The first whose mark is there counts. torchtune has torchtitan's mark too."""


def naming_of(names: Collection[str], origin: Origin) -> Naming | None:
    """None if the names are to be taken for transformers' own."""
    naming = next((naming for naming in map(shipped, _IN_STATE_DICTS) if naming.marks(names)), None)
    if naming is None or str(origin.config.get("model_type")) in naming.model_types:
        return naming
    if not origin.headers or naming.marks(origin.headers):  # a model with code of its own may have any names
        return None
    return naming


def require_model_type(naming: Naming, origin: Origin, where: Location) -> None:
    model_type = str(origin.config.get("model_type"))
    if model_type not in naming.model_types:
        cause = f"it has {naming.trainer}'s names, and we do not know how they map to those of a {model_type}"
        raise Refusal(where, cause, f"{RIGHT_ORIGIN} The model types that work are {', '.join(naming.model_types)}.")
    for key, value in naming.model_types[model_type].settings.items():
        if origin.config.get(key, value) != value:
            cause = f"its {key} is {origin.config[key]!s:.50}, and {naming.trainer} computes as if it were {value}"
            raise Refusal(origin.name, cause, RIGHT_ORIGIN)


def find(naming: Naming, state: State, origin: Origin, prefix: str | None, drop: Patterns, where: Location) -> Found:
    require_model_type(naming, origin, where)
    renaming = _Renaming(naming, origin, where)
    found = Found.under(prefixes.match(state.weights, renaming.endings(state.weights), prefix, where), state, where)
    renaming.require_known(found.state.weights, drop)
    renamed = found.state.rearranged(renaming.to_hf)
    found = replace(found, state=renamed, unbuilt=renaming.of_mtp_layers(renamed.weights))
    if any(name.endswith(".experts.gate_up_proj") and name not in renamed.weights for name in origin.headers):
        return replace(found, state=renamed.rearranged(origin.require_architecture().to_memory), on_disk=False)
    return found


class _Renaming:
    def __init__(self, naming: Naming, origin: Origin, where: Location) -> None:
        self._naming, self._origin, self._config, self._where = naming, origin, origin.config, where
        self._variant = naming.model_types[origin.config["model_type"]]
        self._heads = _heads(origin.config, origin.name)

    def endings(self, names: Iterable[str]) -> set[str]:
        """The endings of these names that have a rule, by which to find the model's prefix."""
        endings = {name.split(".", start)[-1] for name in names for start in range(name.count(".") + 1)}
        return {ending for ending in endings if self._naming.rule(ending, self._config)}

    def _must_be_zero(self, name: str) -> bool:
        place = self._naming.in_layer(name, self._config)
        return place is not None and place[1] in self._variant.must_be_zero

    def require_known(self, tensors: Tensors, drop: Patterns) -> None:
        ruleless = [name for name in tensors if not self._naming.rule(name, self._config) and not drop.match(name)]
        ruleless.sort(key=natural)
        unknown = [name for name in ruleless if not self._must_be_zero(name) and not is_derived(name, tensors[name])]
        if any(self._naming.in_layer(name, self._config) for name in unknown):
            raise unknown_names(self._where, unknown, f"{self._naming.trainer}'s for a {self._config['model_type']}")
        with Reader() as reader:
            used = [name for name in filter(self._must_be_zero, ruleless) if tensors[name].values(reader).any()]
        if used:
            cause = f"it routes tokens with {some(used, 2)}, and transformers' {self._config['model_type']} cannot"
            fix = "Without them the model would choose other experts. Train with load_balance_coeff set to None."
            raise Refusal(self._where, cause, fix)

    def to_hf(self, tensors: Tensors) -> Tensors:
        """Names that have no rule stay, for `--drop` or for the check against the origin."""
        renamed: dict[str, Lazy] = {}
        for name, tensor in tensors.items():
            rule = self._naming.rule(name, self._config)
            if rule is None and self._must_be_zero(name):
                continue
            try:
                made = dict(self._apply(rule, tensor)) if rule else {name: tensor}
            except Misfit as expected:
                cause = f"{name} is {tensor}, where the config of {self._origin.name} calls for {expected}"
                raise Refusal(self._where, cause, RIGHT_ORIGIN) from None
            if not renamed.keys().isdisjoint(made):
                cause = f"it holds {some(renamed.keys() & made, 2)} twice, as {name} and under another name"
                raise Refusal(self._where, cause, "Use a save as the trainer writes it.")
            renamed |= made
        return renamed | self._mtp_copies(renamed)

    def _apply(self, rule: Rule, tensor: Lazy) -> Iterator[tuple[str, Lazy]]:
        if EXPERT in rule.names[0]:
            if not tensor.ndim or tensor.shape[0] > limits.TENSORS:
                raise Misfit("a stack of experts")
            for number, expert in enumerate(tensor.unstack()):
                names = [name.replace(EXPERT, str(number)) for name in rule.names]
                yield from self._apply(Rule(rule.layout, names), expert)
            return
        rotated = {"q_proj": self._heads.queries, "k_proj": self._heads.keys} if self._variant.pairs_rotary_rows else {}
        for name, part in zip(rule.names, LAYOUTS[rule.layout](tensor, len(rule.names), self._heads), strict=True):
            module = name.rpartition(".")[0].rpartition(".")[2]
            yield name, evens_then_odds(part, rotated[module]) if module in rotated else part

    def of_mtp_layers(self, names: Iterable[str]) -> set[str]:
        """Known by their `eh_proj`, so that a model with more layers than the origin is still refused."""
        if not self._variant.mtp_layers:
            return set()
        return {name for layer in _mtp_layers(names) for name in names if name.startswith(layer)}

    def _mtp_copies(self, tensors: Tensors) -> dict[str, Lazy]:
        return {
            layer + name: tensors[original]
            for layer in _mtp_layers(tensors)
            for name, original in self._variant.mtp_copies.items()
            if layer + name in self._origin.headers and original in tensors
        }


def _mtp_layers(names: Iterable[str]) -> list[str]:
    return [name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight")]


def _heads(config: Mapping[str, Any], origin: str) -> Heads:
    queries = config.get("num_attention_heads")
    keys = config.get("num_key_value_heads") or queries
    if type(queries) is not int or type(keys) is not int or min(queries, keys) < 1:
        raise Refusal(origin, "its config does not give the number of attention heads", RIGHT_ORIGIN)
    return Heads(queries, keys)
