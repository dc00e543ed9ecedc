"""What the names in a family's formulas stand for, given a config."""

from collections.abc import Collection, Mapping
from typing import Any

from ckptjobs.models.config import Config
from ckptjobs.models.family import Family
from ckptjobs.models.formulas import Formula

CONFIG = "config."
"""`config.head_dim` is the config's key, even if a setting or a value has that name."""

_MOST_DEPTH = 30


def facts(
    megatron_names: Collection[str] = (), hf_names: Collection[str] = (), argument_names: Collection[str] = ()
) -> dict[str, Any]:
    """What `in_megatron`, `in_hf` and `in_args` look through, to choose among a family's layouts."""
    return {"megatron_names": megatron_names, "hf_names": hf_names, "argument_names": argument_names}


class Scope:
    """A name is the first that there is of: a given fact such as `layer`, a value, a setting, a key of the config, a
    default. Else it is null. In its own formula a name is the config's key, as in `hidden_size: count(hidden_size)`."""

    def __init__(self, family: Family, config: Config, facts: Mapping[str, Any]) -> None:
        self.family, self.config, self.where = family, config, config.where
        self._facts = facts
        self._values = family.values
        self._known = dict(facts)
        self._model = self
        self._open: list[str] = []

    def within(self, values: Mapping[str, Formula], **facts: int) -> "Scope":
        """The scope of one layer. Settings stay those of the whole model."""
        inner = type(self)(self.family, self.config, {**self._facts, **facts})
        inner._values = {**self._values, **values}
        inner._model = self._model
        return inner

    def __getitem__(self, name: str) -> Any:
        if self._open[-1:] == [name]:
            return self.key(name)
        if name not in self._known:
            self._known[name] = self._looked_up(name)
        return self._known[name]

    def _looked_up(self, name: str) -> Any:
        if name in self._values:
            return self._worked_out(name, self._values[name])
        if name not in self.family.settings:
            return self.key(name.removeprefix(CONFIG))
        if self._model is not self:
            return self._model[name]
        return self._worked_out(name, self.family.settings[name])

    def key(self, name: str) -> Any:
        try:
            return self.config[name]
        except KeyError:
            default = self.family.defaults.get(name)
            return None if default is None else self._worked_out(name, default)

    def _worked_out(self, name: str, formula: Formula) -> Any:
        if len(self._open) == _MOST_DEPTH:
            raise formula.refuse(self, f"the family's formulas for {name} go round in a circle")
        self._open.append(name)
        try:
            return formula(self)
        finally:
            self._open.pop()

    def holds(self, *conditions: Formula | None) -> bool:
        return all(condition is None or condition(self) for condition in conditions)
