"""A manifest's runs with their saves: those that it names, and those that an `input` with a `*` finds."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ckptjobs import storage
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.manifest import Run, digest, items
from ckptjobs.batch.status.item_status import Notice, Verdict
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.engine.receipt import Iteration
from ckptjobs.storage.location import Location, Url, located, normal, under
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.save import Save

_NAME = "\0"

_Match = tuple[str, tuple[str, ...]]
"""A run's name, and what each `*` stands for."""


@dataclass(frozen=True)
class Seen:
    run: Run
    saves: Mapping[Iteration, Save]
    trouble: Verdict | None = None
    """Why the run's folder cannot be read."""
    absent: bool = False
    """The trouble is that there is no such folder."""
    tracked: int | None = None


def _look(run: Run) -> Seen:
    try:
        return Seen(run, items.sources(run), tracked=items.tracked(run))
    except (Refusal, OSError) as error:
        return Seen(run, {}, Verdict.of(error), _is_absent(items.input_root(run)))


def _is_absent(path: Location) -> bool:
    """Known to be, that is."""
    try:
        return not storage.exists(path)
    except OSError:
        return False


def look(ledger: Ledger) -> tuple[list[Seen], list[Notice]]:
    """The runs, and what is wrong with the patterns. Runs that are found go into the ledger, to be missed later."""
    entries = ledger.manifest.runs.values()
    seen = overlapped(_look, [run for run in entries if not run.is_pattern])
    notices: list[Notice] = []
    for entry in (run for run in entries if run.is_pattern):
        troubles: list[Refusal | OSError] = []
        seen += _found_by(entry, ledger, seen, troubles)
        notices += [Notice(entry.name, digest(str(trouble)), Verdict.of(trouble)) for trouble in troubles]
    return seen, notices


def remembered_of(ledger: Ledger, name: str) -> list[str]:
    """The runs that the entry with this name has found so far."""
    entry = ledger.manifest.runs.get(name)
    return [run.run for run in ledger.runs.values() if entry and run.pattern == digest(entry.input.pieces)]


def _found_by(entry: Run, ledger: Ledger, taken: list[Seen], troubles: list[Refusal | OSError]) -> list[Seen]:
    pattern = digest(entry.input.pieces)
    remembered = {(run.run, run.stars) for run in ledger.runs.values() if run.pattern == pattern}
    matches = sorted({*_matches(entry, troubles), *remembered}, key=lambda match: (natural(match[0]), match[1]))
    if "*" in entry.name:
        matches = [match for match in matches if fnmatchcase(match[0], entry.name)]
    runs = [replace(entry, name=name, input=entry.input.starred(stars), entry=entry.name) for name, stars in matches]
    roots = {_root(other.run) for other in taken}
    by_name: dict[str, dict[_Match, Seen]] = {}
    for match, seen in zip(matches, overlapped(_look, runs), strict=True):
        if match in remembered or seen.saves or (seen.trouble and not seen.absent):
            rivals = by_name.setdefault(match[0], {})
            if _root(seen.run) not in roots:  # else the manifest has its own entry for this folder
                rivals[match] = seen
    if not by_name and not troubles and not entry.finished:
        where = under(entry.manifest.parent, entry.input.fill({"run": "{run}", "iteration": "{iteration}"}))
        troubles.append(
            Refusal(where, "no folder that holds a save matches this", f"Check the `input` of {entry.name!r}.")
        )
    names, found = {other.run.name for other in taken}, []
    for name, rivals in by_name.items():
        if owner := _owner(name, rivals, remembered, names, troubles):
            ledger.put_run(replace(ledger.run(name), pattern=pattern, stars=owner[1]))
            found.append(rivals[owner])
    return found


def _root(run: Run) -> str:
    return normal(items.input_root(run))


def _owner(
    name: str,
    rivals: Mapping[_Match, Seen],
    remembered: set[_Match],
    taken: set[str],
    troubles: list[Refusal | OSError],
) -> _Match | None:
    """Which of the folders with one name is that run: the one that was so far, unless it has moved."""
    there = [match for match, seen in rivals.items() if not seen.absent] or list(rivals)
    if not all(map(_is_text, (_root(rivals[match].run) for match in there))):
        troubles.append(Refusal(ascii(_root(rivals[there[0]].run)), "this path is not UTF-8", "Rename the folder."))
        return None
    claimants = [] if name in taken else [match for match in there if match in remembered or len(there) == 1]
    owner = claimants[0] if claimants else None
    if others := [_root(rivals[match].run) for match in there if match != owner]:
        fix = "Rename the folder, or give it an entry of its own under another name."
        troubles.append(Refusal(some(others), f"this is not converted, as another run is named {name!r} too", fix))
    return owner


def _is_text(path: str) -> bool:
    return not any("\ud800" <= letter <= "\udfff" for letter in path)


def _matches(entry: Run, troubles: list[Refusal | OSError]) -> list[_Match]:
    """One team's folder that cannot be listed does not hide the others'."""
    pattern = located(entry.input.fill({"run": _NAME, "iteration": "0"}))
    start = pattern.parents[-1] if isinstance(pattern, Url) else entry.manifest.parent
    parts = pattern.key.split("/") if isinstance(pattern, Url) else list(pattern.parts)
    while "*" not in parts[-1] and _NAME not in parts[-1]:
        parts.pop()

    def entered(place: tuple[Location, _Match], part: str) -> list[tuple[Location, _Match]]:
        try:
            return list(_inside(*place, part))
        except OSError as error:
            troubles.append(error)
            return []

    places: list[tuple[Location, _Match]] = [(start, ("", ()))]
    for part in parts:
        found = overlapped(lambda place: entered(place, part), places)  # noqa: B023
        places = [place for inner in found for place in inner]
    return [match for _, match in places]


def _inside(folder: Location, match: _Match, part: str) -> Iterator[tuple[Location, _Match]]:
    """The folders in this one that a part of the pattern stands for. Hidden ones are nobody's runs."""
    name, stars = match
    signs = re.findall(f"[*{_NAME}]", part)
    if not signs:
        yield folder / part, match
        return
    pattern = re.compile("(.*)".join(map(re.escape, re.split(f"[*{_NAME}]", part))), re.DOTALL)
    for inner in storage.names(folder):
        if inner.startswith(".") or not (found := pattern.fullmatch(inner)):
            continue
        texts = list(zip(signs, found.groups(), strict=True))
        names = {text for sign, text in texts if sign == _NAME} | ({name} if name else set())
        if len(names) <= 1 and not names & {"", ".", ".."} and storage.is_dir(folder / inner):
            yield folder / inner, (min(names, default=""), (*stars, *(text for sign, text in texts if sign == "*")))
