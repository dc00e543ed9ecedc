"""Which folders a job may put its output in place of."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckptjobs.core import receipt
from ckptjobs.core.errors import Refusal, natural, some

_ELSEWHERE = "Choose another output folder."


class OutputExists(Refusal, FileExistsError):
    """The output folder is not empty, and the job was not told to replace it."""


def files_under(folder: Path) -> list[str]:
    """Every file and link below the folder, by its path there. Links are not followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [os.path.relpath(os.path.join(parent, name), folder) for name in files + links]
    return sorted(found, key=natural)


def require_apart(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output, given by its real path, that is an input or holds one."""
    if os.path.exists(output):
        for path in inputs:
            for seen in (path.resolve(), path.parent.resolve() / path.name):
                if seen.is_relative_to(output) and ".." not in seen.parts:
                    raise Refusal(output, f"this output is, or holds, the job's input {path}", _ELSEWHERE)


def require_replaceable(
    output: Path, *, force: bool, flag: str, names: Iterable[str], patterns: Sequence[str], sources: Iterable[Path]
) -> None:
    """Pass if the output is absent or empty, or if it is forced and holds one checkpoint and nothing more.

    `names` are the files about to be written, `patterns` are `Plan.replaces`, and `sources` are input folders.
    """
    if not output.exists():
        if not (parent := next(parent for parent in output.parents if parent.exists())).is_dir():
            raise Refusal(output, f"{parent} is a file, so this folder cannot be made", _ELSEWHERE)
        return
    if not output.is_dir():
        raise Refusal(output, "this output is a file, not a folder", _ELSEWHERE)
    if os.path.ismount(output):
        raise Refusal(output, "this output is a mount point, which cannot be renamed", "Name a folder inside it.")
    if not any(output.iterdir()):
        return
    if not force:
        raise OutputExists(output, "this output exists and is not empty", f"Pass {flag} to replace it.")
    fix = f"{flag} replaces one checkpoint and nothing more. Move the rest away, or choose another output folder."
    old = receipt.read(output)
    if old is None and (source := next((s for s in sources if output.is_relative_to(s.resolve())), None)):
        raise Refusal(output, f"this output is a part of the input {source}", _ELSEWHERE)
    known = {receipt.NAME, *names, *(old.files if old else ())}
    iterations, strays = set(), []
    for name in files_under(output):
        if match := next(filter(None, (re.fullmatch(pattern, name) for pattern in patterns)), None):
            iterations.add(match.groupdict().get("iteration"))
        elif name not in known:
            strays.append(name)
    if len(found := sorted(filter(None, iterations), key=natural)) > 1:
        raise Refusal(output, f"this output is a run with several iterations: {some(found)}", fix)
    if strays:
        raise Refusal(output, f"this output holds files that are no part of such a checkpoint: {some(strays)}", fix)
