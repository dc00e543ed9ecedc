"""Reading a manifest into checked, typed runs. Nothing here looks at a checkpoint."""

import difflib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from xxhash import xxh3_64_hexdigest

from ckptjobs import jobs, storage
from ckptjobs.batch import clock
from ckptjobs.batch.manifest.settings import Container, Keep, Range, Slurm, Verify
from ckptjobs.batch.manifest.template import Template
from ckptjobs.core import yaml_tree
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.options import BestOrFinal, JobOptions, location
from ckptjobs.core.yaml_tree import Node
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.location import Location, Url, located, normal, under

VERSION = "1"
MOST_RUNS = 2_000
MOST_DEGREES = 16

_TOP_KEYS = ("version", "state_dir", "slurm", "container", "defaults", "runs")
_RUN_KEYS = (
    *("job", "input", "output", "iterations", "target_tp", "options", "slurm", "keep", "after", "verify"),
    *("on_failure", "max_age", "link", "finished"),
)
_OF_AN_ALERT = ("output", "state", "reason", "log")
_STORED_NAMES = {("megatron-to-hf", "origin_hf_dir"): "hf_checkpoint"}
"""Digests in receipts and ledgers are made of an option's name, so it keeps the spelling that it first had there."""
_PLACEHOLDERS = ("run", "iteration", "target_tp")

Selection = Literal["latest", "all"] | Range | frozenset[Iteration]
_LATEST: tuple[Selection, tuple[BestOrFinal, ...]] = ("latest", ())


def digest(value: object) -> str:
    return xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


@dataclass(frozen=True)
class Variant:
    """A run's options at one target degree."""

    target_tp: int | None
    options: Mapping[str, object]
    """By field, as they are written."""
    digest: str
    """Of what decides the output's bytes. A default that is spelt out, or a moved project, changes nothing."""
    folders: Mapping[str, Location]
    """The inputs that the options name, such as the origin, as absolute paths."""
    uses_hub: bool
    placeless: str = ""
    """`digest`, but for where the `folders` are."""
    window: tuple[int, int | None] | None = None
    """`last` and `every`, for a job that averages."""


@dataclass(frozen=True)
class Run:
    name: str
    manifest: Path
    line: int
    job: str
    input: Template
    output: Template
    iterations: Selection
    variants: tuple[Variant, ...]
    slurm: Slurm
    container: Container | None
    keep: Keep | None
    after: tuple[Template, ...]
    verify: Verify | None
    on_failure: tuple[Template, ...] = ()
    max_age: float | None = None
    link: Template | None = None
    finished: bool = False
    entry: str = ""
    """The name of the pattern that found it, if one did."""
    words: tuple[BestOrFinal, ...] = ()
    """The saves that `iterations` names by these words. They come on top of those that it lists by number."""

    @property
    def is_pattern(self) -> bool:
        """It stands for every run that its `input` finds, and {run} is whatever the folder is called."""
        has_star = "*" in self.name or any("*" in literal for literal, _, _ in self.input.pieces)
        return has_star and self.input.uses("run") and not self.entry

    @property
    def is_for_the_hub(self) -> bool:
        return self.output.scheme == "hf"

    def refuse(self, cause: str, fix: str) -> Refusal:
        return Node(None, self.manifest, self.line).refuse(cause, fix)


@dataclass(frozen=True)
class Manifest:
    path: Path
    state: Path
    """This manifest's own folder in `state_dir`."""
    runs: Mapping[str, Run]
    """As they are written, patterns too."""

    def require_among(self, name: str, others: Iterable[str]) -> None:
        """Refuse a name that is neither an entry's nor one of the others."""
        known = dict.fromkeys([*self.runs, *others])
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1, 0)[0]
            raise Refusal(self.path, f"it has no run {name!r}, only {some(known)}", f"Did you mean {nearest}?")


def load(path: Path) -> Manifest:
    return parse(storage.read_bytes(path, yaml_tree.MOST_BYTES + 1), storage.real(path))


def parse(data: bytes, path: Path) -> Manifest:
    """The manifest that these bytes are, if they lie at this absolute path."""
    root = yaml_tree.parse(data, path, "manifest")
    version = root.mapping().get("version")
    if version and version.value != VERSION:
        cause = f"this manifest has version {version.plain()!r:.50}, and we know {VERSION}"
        raise version.refuse(cause, f"Write `version: {VERSION}`, or upgrade ckptjobs.")
    top = root.mapping(_TOP_KEYS)
    if not version:
        raise root.refuse("the manifest lacks the key `version`", f"Begin it with `version: {VERSION}`.")
    top = _given(top)
    named = top["runs"].mapping() if "runs" in top else {}
    if not 0 < len(named) <= MOST_RUNS:
        fix = "Name a run under `runs`. One entry with an `input` such as teams/*/{run} finds many."
        raise top.get("runs", root).refuse(f"`runs` must name from 1 to {MOST_RUNS} runs, not {len(named)}", fix)
    defaults = top["defaults"].mapping(_RUN_KEYS) if "defaults" in top else {}
    slurm = top["slurm"].typed(Slurm) if "slurm" in top else Slurm()
    container = _container(top["container"]) if "container" in top else None
    state_dir = top["state_dir"].path() if "state_dir" in top else "state"
    runs = {name: _run(name, node, defaults, slurm, container) for name, node in named.items()}
    _require_own_links(runs.values())
    return Manifest(path, _beside(path, state_dir) / path.stem, runs)


def _require_own_links(runs: Iterable[Run]) -> None:
    owners: dict[str, tuple[str, int | None]] = {}
    for run in runs:
        for degree in (variant.target_tp for variant in run.variants if run.link):
            assert run.link
            place = normal(located(run.link.fill({"run": run.name, "target_tp": degree})))
            if owners.setdefault(place, (run.name, degree)) != (run.name, degree):
                fix = "Put {run} and {target_tp} into `link` until they differ."
                raise run.refuse(f"the outputs of several runs or degrees would have one link, {place}", fix)


def _given(entries: Mapping[str, Node]) -> dict[str, Node]:
    return {key: node for key, node in entries.items() if node.value is not None}


def _beside(manifest: Path, text: str | Path) -> Path:
    return manifest.parent / os.path.expanduser(text)


def _container(node: Node) -> Container:
    container = node.typed(Container)
    if container.image_is_file:
        return container.model_copy(update={"image": str(_beside(node.file, container.image))})
    if container.image.startswith("-"):
        raise node.refuse(f"{container.image!r} is not the name of an image", "Flags belong in `args`.")
    return container


def _run(name: str, node: Node, defaults: Mapping[str, Node], slurm: Slurm, container: Container | None) -> Run:
    if name in ("", ".", "..") or "/" in name or yaml_tree.has_control(name):
        raise node.refuse(f"the run's name {name!r} cannot be a folder's name", "Use no slash or control character.")
    own = node.mapping(_RUN_KEYS)
    keys = _given({**defaults, **own})
    if missing := [key for key in ("job", "input", "output") if key not in keys]:
        raise node.refuse(
            f"the run {name!r} lacks {some(f'`{key}`' for key in missing)}", "Set it here or in `defaults`."
        )
    job = keys["job"].text().lower()
    if job not in jobs.JOBS:
        nearest = difflib.get_close_matches(job[:100], jobs.JOBS, 1, 0.4)
        choice = f"The nearest is {nearest[0]}," if nearest else "Choose one"
        raise keys["job"].refuse(f"there is no job {job!r}", f"{choice} of {', '.join(jobs.JOBS)}.")
    kind = jobs.options_of(job)
    options = keys.get("options", replace(node, value=None))
    if "target_tp" in keys and not kind.takes_target_tp({key: one.value for key, one in options.mapping().items()}):
        if "target_tp" in own:
            fix = "Remove the key, or set `to: megatron`." if "target_tp" in kind.model_fields else "Remove the key."
            raise own["target_tp"].refuse(f"{job} has no target_tp here", fix)
        del keys["target_tp"]
    variants = _variants(job, options, keys.get("target_tp"))
    iterations, words = _selection(keys["iterations"]) if "iterations" in keys else _LATEST
    names = _PLACEHOLDERS if variants[0].target_tp else _PLACEHOLDERS[:2]
    run = Run(
        name=name,
        manifest=node.file,
        line=node.line,
        job=job,
        input=Template.parse(keys["input"], _location(keys["input"]), _PLACEHOLDERS[:2]),
        output=Template.parse(keys["output"], _location(keys["output"]), names),
        iterations=iterations,
        words=words,
        variants=variants,
        slurm=_slurm(job, slurm, keys.get("slurm"), is_own="slurm" in own),
        container=container,
        keep=_keep(keys["keep"]) if "keep" in keys else None,
        after=_command(keys["after"], (*names, "output", "results")) if "after" in keys else (),
        verify=_verify(keys["verify"]) if "verify" in keys else None,
    )
    run = _watched(run, keys, names)
    _require_separate_outputs(run, keys)
    return _suited_to_its_store(run, keys, own)


def _require_known(text: str) -> None:
    storage.require_known(location(text))


def _location(node: Node) -> str:
    text = node.path(_require_known)
    place = located(text)
    if isinstance(place, Url) and re.search("[{*]", place.host):
        raise node.refuse(f"the name {place.host} has a placeholder or a `*`", "Put those after the next slash.")
    return text


def _suited_to_its_store(run: Run, keys: Mapping[str, Node], own: Collection[str]) -> Run:
    if run.link and run.link.scheme != run.output.scheme:
        raise keys["link"].refuse("`link` and `output` are in different kinds of store", "Put `link` beside `output`.")
    if not run.is_for_the_hub:
        return run
    unfit = {
        "link": run.link,
        "verify": run.verify,
        "keep": run.keep and "keep" in own,
        "after": any(word.uses("results") for word in run.after),
    }
    for key in (key for key, is_unfit in unfit.items() if is_unfit):
        what = "{results}" if key == "after" else f"`{key}`"
        raise keys[key].refuse(f"{what} does not apply to an output on the Hub", f"Remove it, or set `{key}: null`.")
    return replace(run, keep=None, slurm=run.slurm.model_copy(update={"tasks": 1}))


def _watched(run: Run, keys: Mapping[str, Node], names: tuple[str, ...]) -> Run:
    """The run, with the keys that are for its operator."""
    link, of_a_link = keys.get("link"), [name for name in names if name != "iteration"]
    return replace(
        run,
        on_failure=_command(keys["on_failure"], (*_PLACEHOLDERS, *_OF_AN_ALERT)) if "on_failure" in keys else (),
        max_age=_span(keys["max_age"]) if "max_age" in keys else None,
        link=Template.parse(link, _location(link), of_a_link) if link else None,
        finished=_truth(keys["finished"], "true or false") if "finished" in keys else False,
    )


def _require_separate_outputs(run: Run, keys: Mapping[str, Node]) -> None:
    name, variants = run.name, run.variants
    if run.is_pattern:
        _require_usable_pattern(run, keys)
    if run.words and run.input.uses("iteration"):
        cause = f"only the folder of a Trainer's run says which save is the {run.words[0]}"
        raise keys["iterations"].refuse(cause, "Name that folder as the `input`, without {iteration}.")
    listed = len(run.iterations) + len(run.words) if isinstance(run.iterations, frozenset) else None
    one = run.iterations == "latest" or listed == 1
    for placeholder, varies in (("iteration", not one), ("target_tp", len(variants) > 1)):
        if varies and not run.output.uses(placeholder):
            cause = f"several items of the run {name!r} would have one output"
            raise keys["output"].refuse(cause, f"Put {{{placeholder}}} into `output`.")


def _require_usable_pattern(run: Run, keys: Mapping[str, Node]) -> None:
    for key, template in (("output", run.output), ("link", run.link)):
        if template and not template.uses("run"):
            raise keys[key].refuse(
                f"the runs that {run.name!r} finds would have one {key}", f"Put {{run}} into `{key}`."
            )
    parts = run.input.fill({"run": "*", "iteration": "\0"}).split("/")
    of_a_save = next((parts[place:] for place, part in enumerate(parts) if "\0" in part), [])
    if "*" in "".join(of_a_save) or any("**" in part for part in parts):
        fix = "Write it like teams/*/{run}/step_{iteration}. A `*` stands for a part of one name."
        raise keys["input"].refuse("each `*` and {run} must stand alone, in a folder above that of {iteration}", fix)


def _span(node: Node) -> float:
    try:
        return clock.parse_span(node.value if isinstance(node.value, str) else "")
    except ValueError as error:
        raise node.refuse(f"{node.key} is {node.plain()!r:.100}, but {error}") from None


def _truth(node: Node, allowed: str) -> bool:
    if not isinstance(node.value, str) or node.value.lower() not in ("true", "yes", "false", "no"):
        raise node.refuse(f"{node.key} must be {allowed}")
    return node.value.lower() in ("true", "yes")


def _selection(node: Node) -> tuple[Selection, tuple[BestOrFinal, ...]]:
    if _word(node) == "latest":
        return _LATEST
    if _word(node) == "all":
        return "all", ()
    if isinstance(node.value, dict):
        return node.typed(Range), ()
    chosen: set[Iteration] = set()
    words = tuple(word for word in get_args(BestOrFinal) if word in map(_word, _one_or_more(node)))
    for entry in (entry for entry in _one_or_more(node) if _word(entry) not in words):
        if _word(entry) == "release":
            chosen.add("release")
        elif isinstance(entry.value, str) and re.fullmatch(r"[0-9]{1,18}", entry.value):
            chosen.add(int(entry.value))
        else:
            fix = "Write latest, all, best, final, a list such as [500, release], or {every: 2000, from: 10000}."
            raise entry.refuse(f"{entry.plain()!r:.100} is no iteration", fix)
    if len(chosen) > 1 and 0 in chosen and any(re.fullmatch("00+", str(e.value)) for e in _one_or_more(node)[1:]):
        raise node.refuse("this list seems to have a comma inside a number", "Write 10000, not 10,000.")
    return frozenset(chosen), words


def _word(node: Node) -> str | None:
    return node.value.lower() if isinstance(node.value, str) else None


def _one_or_more(node: Node) -> list[Node]:
    if node.value == []:
        raise node.refuse(f"{node.key} is an empty list", "Give a value, or remove the key.")
    return node.value if isinstance(node.value, list) else [node]


def _variants(job: str, options: Node, degrees: Node | None) -> tuple[Variant, ...]:
    kind = jobs.options_of(job)
    instead = {
        "input_dir": "input",
        "output_dir": "output",
        "iteration": "iterations",
        "more_inputs": "input",
    }
    spellings = kind.spellings()
    spellings |= {key.replace("_", "-"): field for key, field in spellings.items()}
    fields: dict[str, Node] = {}
    for key, node in _given(options.mapping(spellings)).items():
        field = spellings[key]
        if field in (*instead, "force", "dry_run"):
            fix = f"Use the run's `{instead[field]}`." if field in instead else "Remove it."
            raise node.refuse(f"the manifest itself decides the option {key}", fix)
        if field in fields or (field == "target_tp" and degrees):
            raise node.refuse(f"the option {field} is given twice", "Keep one.")
        fields[field] = node
    degrees = fields.pop("target_tp", degrees)
    if not degrees:
        return (_variant(job, options, fields),)
    listed = _one_or_more(degrees)
    if len(listed) > MOST_DEGREES:
        raise degrees.refuse(f"target_tp has more than the limit of {MOST_DEGREES} degrees")
    variants = tuple(_variant(job, options, fields | {"target_tp": degree}) for degree in listed)
    if len({variant.target_tp for variant in variants}) < len(variants):
        raise degrees.refuse("target_tp names a degree twice, so two items would have one output", "Keep one.")
    return variants


def _typed(kind: type[JobOptions], place: Node, fields: Mapping[str, Node]) -> JobOptions:
    try:
        return kind.of({name: node.plain() for name, node in fields.items()} | {"input_dir": ".", "output_dir": "."})
    except Refusal as refusal:
        field = next((field for field in kind.model_fields if refusal.where in kind.flags_of(field)), None)
        name = field or refusal.where
        raise fields.get(field or "", place).refuse(f"{name}: {refusal.cause}", refusal.fix) from None


def _variant(job: str, place: Node, fields: Mapping[str, Node]) -> Variant:
    kind = jobs.options_of(job)
    typed = _typed(kind, place, fields)

    def stored(name: str) -> str:
        return _STORED_NAMES.get((job, name), name)

    folders, uses_hub, values = {}, False, dict(typed)
    for name in fields:
        value = getattr(typed, name)
        if name == "origin_hf_dir" and _is_hub_id(value, place.file):
            uses_hub = True
        elif name == "origin_hf_dir" or isinstance(value, Path | Url):
            if "://" in str(value):
                fields[name].path(_require_known)
            folders[stored(name)] = under(place.file.parent, os.path.expanduser(str(value)))
    unusual = typed.model_dump(exclude_defaults=True).keys() - {"input_dir"}
    decisive = {stored(name): value for name, value in typed.recorded().items() if name in unusual}
    if "family" in folders and storage.is_file(folders["family"]):
        decisive["family"] = xxh3_64_hexdigest(storage.read_bytes(folders["family"], 1 << 20))
    return Variant(
        target_tp=getattr(typed, "target_tp", None),
        options={stored(name): node.plain() for name, node in fields.items()},
        digest=digest([job, decisive]),
        folders=folders,
        uses_hub=uses_hub,
        placeless=digest([job, {name: None if name in folders else value for name, value in decisive.items()}]),
        window=(values["last"], values["every"]) if values.get("last") else None,
    )


def _is_hub_id(text: str, manifest: Path) -> bool:
    looks_like_one = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./+-]*)?", text, re.ASCII)
    return bool(looks_like_one) and storage.status(_beside(manifest, text), follow_links=False) is None


def _slurm(job: str, shared: Slurm, node: Node | None, is_own: bool) -> Slurm:
    """A job either runs on ranks or can be spread over tasks. What is meant for the other kind is ignored."""
    given = node.typed(Slurm) if node else Slurm()
    unused = ("tasks",) if "nproc" in jobs.options_of(job).model_fields else ("nodes", "tasks_per_node")
    if node and is_own and (wrong := [key for key in unused if getattr(given, key) > 1]):
        fix = "broadcast-load takes `nodes` and `tasks_per_node`, and every other job takes `tasks`."
        raise node.mapping()[wrong[0]].refuse(f"{job} cannot use slurm.{wrong[0]}", fix)
    return shared.under(given).model_copy(update=dict.fromkeys(unused, 1))


def _keep(node: Node) -> Keep:
    if node.value == {}:
        raise node.refuse("`keep` says nothing about what to keep", "Give `last` or `every`, or remove the key.")
    return node.typed(Keep)


def _verify(node: Node) -> Verify | None:
    if isinstance(node.value, dict):
        return node.typed(Verify)
    return Verify() if _truth(node, "true, false, or entries such as {values: true, load: true}") else None


def _command(node: Node, names: tuple[str, ...]) -> tuple[Template, ...]:
    if not isinstance(node.value, list) or not all(isinstance(word.value, str) for word in node.value):
        raise node.refuse(f"{node.key} must be a list of words", 'Write it like [sbatch, eval.sbatch, "{output}"].')
    return tuple(Template.parse(word, str(word.value), names) for word in node.value)
