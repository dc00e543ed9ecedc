"""Print the log of an item's latest attempt, or of an earlier one."""

import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ckptjobs.batch import items, manifest, survey
from ckptjobs.batch.commands import history
from ckptjobs.batch.commands.shared import OnRun
from ckptjobs.batch.ledger import Ledger
from ckptjobs.core import exits, storage
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import ItemIteration, Positional
from ckptjobs.trainers.save import order


class Options(OnRun):
    iteration: Annotated[ItemIteration | None, Positional] = None
    """A number, or release. The default is the newest iteration that has a log."""
    attempt: Annotated[int, Field(ge=1)] | None = None
    """Which attempt, as `ckptjobs history` numbers them. The default is the latest that has a log."""


def _with_logs(tried: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The latest attempt that has a log at each degree, of the newest iteration that has one."""
    found: dict[object, dict[str, Any]] = {}
    for entry in reversed(sorted(tried, key=lambda entry: order(entry["iteration"]))):  # noqa: C413
        if any(entry["iteration"] != other["iteration"] for other in found.values()):
            break
        if logs := [path for path in map(Path, entry["logs"]) if storage.exists(path)]:
            found.setdefault(entry["target_tp"], entry | {"logs": logs})
    return list(reversed(found.values()))


def _no_log(ledger: Ledger, options: Options, tried: list[dict[str, Any]]) -> Refusal:
    name = items.name_of((options.run, options.iteration, None))
    if tried and options.attempt and all(entry["attempt"] != options.attempt for entry in tried):
        return Refusal(name, f"it has had no attempt {options.attempt}", "`ckptjobs history` lists the attempts.")
    state = tried[-1]["what"] if tried else survey.take(ledger).of(options.run, options.iteration)[-1].state
    fix = "A log appears when a job starts, if its node can write to `state_dir`."
    return Refusal(name, f"this item is {state}, and has no log", fix)


def main(options: Options) -> int:
    ledger = Ledger(manifest.load(options.manifest))
    tried = [entry for entry in history.entries(ledger) if entry["run"] == options.run and entry["attempt"]]
    tried = [entry for entry in tried if options.iteration in (None, entry["iteration"])]
    chosen = _with_logs([entry for entry in tried if options.attempt in (None, entry["attempt"])])
    if not chosen:
        raise _no_log(ledger, options, tried)
    for entry in chosen:
        for path in entry["logs"]:
            print(f"==> {items.name_of((options.run, entry['iteration'], entry['target_tp']))}: {path} <==")
            with open(path, encoding="utf-8", errors="replace") as file:
                shutil.copyfileobj(file, sys.stdout)
    return exits.DONE
