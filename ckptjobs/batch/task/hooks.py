"""Running `after` and `on_failure`: a list of words, in the manifest's folder, with no shell."""

import os
import shutil
import subprocess
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from ckptjobs import storage
from ckptjobs.batch import slurm
from ckptjobs.batch.manifest import Run
from ckptjobs.batch.manifest.template import Template
from ckptjobs.batch.task.launch import how_it_ended
from ckptjobs.core.errors import Refusal, log

_ALERT_SECONDS = 300
_LONGEST_REASON = 4000  # the kernel limits the length of a word
_SCRIPTS = (".sbatch", ".slurm", ".sh", ".py")
_SCRIPT_RUNNERS = ("sbatch", "sh", "bash", "python", "python3")


@contextmanager
def outside_any_job(hidden: Container[str] = ()) -> Iterator[None]:
    """Hide this job's variables, which would confuse one that is started from here.

    The way to the cluster stays, and so do the user's defaults for `sbatch`, unless they are among the `hidden`.
    """
    import submitit

    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
    values = {name: os.environ[name] for name in kept if name in os.environ}
    values |= {name: value for name, value in slurm.users_defaults().items() if name not in hidden}
    with submitit.helpers.clean_env():
        os.environ.update(values)
        yield


def filled(command: Sequence[Template], values: Mapping[str, object]) -> list[str]:
    """What does not apply is empty."""
    texts = {name: "" if value is None else value for name, value in values.items()}
    return [word.fill(texts).replace("\0", " ") for word in command]


def call(words: Sequence[str], folder: Path, seconds: float | None = None) -> str:
    """How the command failed, or nothing."""
    try:
        with outside_any_job():
            status = subprocess.run(words, cwd=folder, stdin=subprocess.DEVNULL, timeout=seconds).returncode
    except OSError as error:
        return f"cannot start: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"was stopped after {seconds} s"
    return how_it_ended(status) if status else ""


def alert(run: Run, values: Mapping[str, object]) -> bool:
    """Run `on_failure`, and say whether it succeeded."""
    words = filled(run.on_failure, {**values, "reason": str(values["reason"])[:_LONGEST_REASON]})
    if failure := call(words, run.manifest.parent, _ALERT_SECONDS):
        log.warning("%s: `on_failure` (%s) %s; the next `run` or `submit` calls it again", run.name, words[0], failure)
    return not failure


def require_runnable(key: str, command: Sequence[Template], run: Run) -> None:
    """Refuse a command whose program is not there, or the script that it hands to `sbatch`, a shell or Python."""
    known = takewhile(lambda word: word.placeholders <= {"run"}, command)  # the others differ from item to item
    words = filled(list(known), {"run": run.name})
    if not words:
        return
    folder, program = run.manifest.parent, words[0]
    if not shutil.which(folder / program if "/" in program else program):
        where = "is no file that can be run" if "/" in program else "is not on PATH"
        fix = "Fix the name or PATH. Write a script beside the manifest as ./NAME, and make it executable."
        raise run.refuse(f"the `{key}` of the run {run.name!r} starts {program!r}, which {where}", fix)
    script = words[1] if words[1:] and Path(program).name in _SCRIPT_RUNNERS else ""
    if script.endswith(_SCRIPTS) and not script.startswith("-") and not storage.is_file(folder / script):
        raise Refusal(folder / script, f"the `{key}` of the run {run.name!r} needs this script", "Fix its path.")
