"""Making a `Family` of its file's data. Each mistake is refused with its line."""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import cast, get_args

from ckptjobs.core.errors import some
from ckptjobs.models.family import (
    EXPERT,
    SHARD,
    WHOLE_TENSOR,
    CutKind,
    Family,
    Form,
    Holdings,
    Module,
    Place,
    Rule,
    Template,
    Tower,
)
from ckptjobs.models.formulas import Formula
from ckptjobs.models.yaml_text import Items, Table, Text, Value, refuse

VERSION = 2
"""Of the format. A file without a number is of version 1."""

_FAMILY_KEYS = (
    *("extends", "name", "model_type", "architecture", "rank", "sections", "wrapper", "defaults", "values"),
    *("settings", "limits", "beyond_flags", "unlisted", "places", "modules", "towers", "built_by", "caveat"),
    *("stacked_by_window", "version", "saved_keys", "server_keys"),
)
_PLACE_KEYS = ("holds", "megatron", "hf", "count", "when", "mtp", "values", "copies")
_MODULE_KEYS = ("in", "megatron", "hf", "when", "experts", "rules")
_FORM_KEYS = ("hf", "hf_groups", "transposed", "unsqueezed", "unused", "shards")
_RULE_KEYS = (*_FORM_KEYS, "shape", "cut", "when", "bias", "groups", "or", "fused", "separate", "minus_one")
_BRACES = re.compile(r"(.*)\{(.*)\}(.*)")


def _table(value: Value | None, keys: Collection[str] = ()) -> Table:
    if value is None:
        return Table()
    if not isinstance(value, Table):
        raise refuse(value, "this must hold `key: value` entries", "Check the indentation and the colons.")
    for key in value:
        if keys and key not in keys:
            nearest = difflib.get_close_matches(key[:100], keys, 1, 0)[0]
            raise refuse(key, f"{key!r:.100} is not a key here", f"The nearest valid key is `{nearest}`.")
    return value


def _text(value: Value) -> Text:
    if not isinstance(value, Text):
        raise refuse(value, "this must be a piece of text", "Put it in quotes if it begins with { or [.")
    return value


def listed(value: Value | None) -> list[Value]:
    """One value stands for a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, Items) else [value]


def _formula(value: Value) -> Formula:
    if isinstance(value, Items):
        return Formula(f"[{', '.join(_formula(item).text for item in value)}]", value.where)
    return Formula(_text(value), value.where)


def _optional(table: Table, key: str) -> Formula | None:
    return _formula(table[key]) if key in table else None


def _formulas(value: Value | None) -> dict[str, Formula]:
    return {str(name): _formula(entry) for name, entry in _table(value).items()}


def _remarks(value: Value | None) -> dict[Template, Formula]:
    return {Template.parse(text, when.where): when for text, when in _formulas(value).items()}


def _texts(value: Value | None) -> dict[str, str]:
    return {str(name): str(_text(entry)) for name, entry in _table(value).items()}


def _template(table: Table, key: str) -> Template:
    return Template.parse(_text(table[key]), table[key].where) if key in table else Template()


def _word(table: Table, key: str, default: str, choices: Collection[str] = ()) -> str:
    if key not in table:
        return default
    word = _text(table[key])
    if choices and word not in choices:
        raise refuse(word, f"{key} is {word!r:.100}", f"Write one of {', '.join(choices)}.")
    return str(word)


def _flag(table: Table, key: str) -> bool:
    return _word(table, key, "false", ("true", "false")) == "true"


def _holdings(value: Value, parts: Collection[str]) -> Holdings:
    """One name holds all parts, `{q,k,v}_proj` names a tensor for each, and a table says which holds which."""
    if isinstance(value, Table):
        return {str(name): tuple(map(str, map(_text, listed(held)))) for name, held in value.items()}
    braces = _BRACES.fullmatch(_text(value))
    if not braces:
        return {str(value): tuple(parts)}
    names = [braces[1] + word.strip() + braces[3] for word in braces[2].split(",")]
    if len(set(names)) != len(parts):
        cause = f"{value} names {len(set(names))} tensors, but the shape has {len(parts)} parts"
        raise refuse(value, cause, "Name the parts in the shape, as in [{gate: width, up: width}, hidden_size].")
    return {name: (part,) for name, part in zip(names, parts, strict=True)}


def _form(table: Table, name: Text, parts: Collection[str], stacked: bool) -> Form:
    unused = _texts(table.get("unused"))
    used = [part for part in parts if part not in unused]
    if not unused.keys() <= set(parts) or not set(unused.values()) <= {*used, "zeros"}:
        raise refuse(table["unused"], "this names a part that the shape lacks", f"The parts are {some(parts)}.")
    hf = table.get("hf", name)
    tensors = _holdings(hf, used)
    held = [part for its_parts in tensors.values() for part in its_parts]
    if sorted(held) != sorted(used) or not all(tensors.values()):
        raise refuse(hf, f"these tensors hold {some(held) or 'nothing'}", f"Give each of {some(used)} one place.")
    by_expert = [EXPERT in name for name in tensors]
    if any(by_expert) and not (all(by_expert) and stacked):
        raise refuse(hf, f"{EXPERT} is out of place", "Write it in every name, and give the module `experts`.")
    form = Form(tensors, _optional(table, "hf_groups"), _flag(table, "transposed"), _flag(table, "unsqueezed"), unused)
    shards = _optional(table, "shards")
    if any((SHARD in name) != bool(shards) for name in tensors) or (shards and (any(by_expert) or form.unsqueezed)):
        fix = f"Write it in every name and give `shards`, with no {EXPERT} and no `unsqueezed`."
        raise refuse(hf, f"{SHARD} is missing or out of place", fix)
    return replace(form, shards=shards)


def _shape(name: Text, table: Table) -> tuple[list[Formula | None], dict[str, Formula]]:
    """The axes, and the parts along one of them."""
    axes = listed(table.get("shape"))
    if not axes:
        raise refuse(name, f"the rule for {name} has no shape", "Add one, such as `shape: [hidden_size]`.")
    in_parts = [axis for axis in axes if isinstance(axis, Table)]
    if len(in_parts) > 1 or not all(in_parts):
        raise refuse(in_parts[-1], "one axis at most may have parts, and one part at least", "Fix the shape.")
    if not in_parts:
        return [None, *map(_formula, axes[1:])], {WHOLE_TENSOR: _formula(axes[0])}
    return [None if isinstance(axis, Table) else _formula(axis) for axis in axes], _formulas(in_parts[0])


def _rule(name: Text, table: Table, stacked: bool) -> Rule:
    shape, parts = _shape(name, table)
    ways = [table, *(_table(other, _FORM_KEYS) for other in listed(table.get("or")))]
    forms = [_form(way, name, parts, stacked) for way in ways]
    cut = _word(table, "cut", "whole", get_args(CutKind))
    if len(shape) < 2 and (cut == "columns" or any(form.transposed for form in forms)):
        raise refuse(name, f"{name} has one axis, so no columns", "Fix the shape or the rule.")
    return Rule(
        _holdings(name, parts),
        forms,
        shape,
        parts,
        cut=cast(CutKind, cut),
        conditions=[_formula(table["when"])] if "when" in table else [],
        groups=_optional(table, "groups"),
        fused=_word(table, "fused", "") or None,
        separate=_optional(table, "separate"),
        minus_one=_flag(table, "minus_one"),
    )


def _bias_of(rule: Rule, when: Formula) -> Rule:
    """The same rule for the weight's first axis alone."""

    def as_bias(name: str) -> str:
        return "bias".join(name.rsplit("weight", 1))

    def renamed(tensors: Holdings) -> Holdings:
        return {as_bias(name): parts for name, parts in tensors.items()}

    return replace(
        rule,
        tensors=renamed(rule.tensors),
        forms=[replace(form, tensors=renamed(form.tensors), transposed=False) for form in rule.forms],
        shape=[None],
        cut="whole" if rule.cut == "columns" else rule.cut,
        conditions=[*rule.conditions, when],
        fused=rule.fused and as_bias(rule.fused),
    )


def _rules(value: Value | None, stacked: bool) -> Iterator[Rule]:
    for name, entry in _table(value).items():
        table = _table(entry, _RULE_KEYS)
        rule = _rule(cast(Text, name), table, stacked)
        yield rule
        if "bias" not in table:
            continue
        if rule.shape[0] is not None or "weight" not in name:
            raise refuse(table["bias"], f"{name} is no weight with its parts in rows", "Give the bias its own rule.")
        bias = _bias_of(rule, _formula(table["bias"]))
        yield replace(bias, forms=[form for form in bias.forms if all("bias" in name for name in form.tensors)])


def _module(value: Value, places: Collection[str]) -> Module:
    table = _table(value, _MODULE_KEYS)
    return Module(
        [rule for rule in _rules(table.get("rules"), "experts" in table) if rule.forms],
        _word(table, "in", "layer", places),
        _template(table, "megatron"),
        _template(table, "hf"),
        _optional(table, "when"),
        _optional(table, "experts"),
    )


def _place(name: str, value: Value) -> Place:
    table = _table(value, _PLACE_KEYS)
    copies = _table(table.get("copies"))
    return Place(
        _word(table, "holds", str(name)),
        _template(table, "megatron"),
        _template(table, "hf"),
        _optional(table, "count"),
        _optional(table, "when"),
        _flag(table, "mtp"),
        _formulas(table.get("values")),
        {str(copy): _template(copies, copy) for copy in copies},
    )


def _tower(prefix: str, value: Value) -> Tower:
    table = _table(value, ("hf", "when"))
    hf = _template(table, "hf") if "hf" in table else Template((str(prefix),))
    return Tower(str(prefix), hf, _optional(table, "when"))


def version_of(data: Table) -> int:
    version = _word(data, "version", "1")
    if version not in map(str, range(1, VERSION + 1)):
        cause = f"its format is of version {version:.20}, and this ckptjobs reads 1 to {VERSION}"
        raise refuse(data["version"], cause, "Upgrade ckptjobs, or correct the number.")
    return int(version)


def family_from(data: Table) -> Family:
    _table(data, _FAMILY_KEYS)
    places = [_place(name, entry) for name, entry in _table(data.get("places")).items()]
    values, settings = _formulas(data.get("values")), _formulas(data.get("settings"))
    if not places or "layers" not in values or not settings.keys() >= {"num_layers", "vocab_size"}:
        fix = "Start from one of ours, as with `extends: llama`. `ckptjobs families` lists them."
        raise refuse(data, "a family needs places, the value `layers`, and the settings num_layers and vocab_size", fix)
    model_type = _word(data, "model_type", "")
    held = sorted({place.holds for place in places})
    return Family(
        name=_word(data, "name", model_type or "user's"),
        model_type=model_type,
        architecture=_word(data, "architecture", "") or None,
        built_by=_word(data, "built_by", "") or None,
        caveat=_word(data, "caveat", "") or None,
        version=version_of(data),
        rank=int(_word(data, "rank", "5", tuple("123456789"))),
        sections=[str(_text(section)) for section in listed(data.get("sections"))],
        defaults=_formulas(data.get("defaults")),
        values=values,
        settings=settings,
        saved_keys=[str(_text(key)) for key in listed(data.get("saved_keys"))],
        server_keys=_formulas(data.get("server_keys")),
        limits=_remarks(data.get("limits")),
        beyond_flags=_remarks(data.get("beyond_flags")),
        unlisted=_optional(data, "unlisted"),
        wrapper=_word(data, "wrapper", ""),
        stacked_by_window=_flag(data, "stacked_by_window"),
        places=places,
        modules=[_module(entry, held) for entry in _table(data.get("modules")).values()],
        towers=[_tower(prefix, entry) for prefix, entry in _table(data.get("towers")).items()],
        data=data,
    )
