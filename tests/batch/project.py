"""A user's project folder: a trainer that saves real DCP checkpoints, an origin, and a manifest."""

import functools
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.helpers import assert_same_tensors, cli, hf_weights, randomized, save_dcp, tiny_model, words

REPOSITORY = Path(__file__).parents[2]
FAULTS = os.pathsep.join([str(Path(__file__).with_name("faults")), str(REPOSITORY)])
"""A PYTHONPATH."""
RECORD_AFTER = ["sh", "-c", 'printf "%s\\n" "$1" >> after.log', "sh", "{output}"]
RECORD_ALERT = [
    "sh",
    "-c",
    'printf "%s\\0" "$@" >> alerts.log',
    "sh",
    "{run}",
    "{iteration}",
    "{state}",
    "{reason}",
    "{log}",
]


@functools.cache
def _model():
    return tiny_model()


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return result


def metrics(text):
    """Prometheus's text format, read strictly: (name, labels, value) for each sample."""
    label = r'([a-z_]+)="((?:[^"\\\n]|\\[\\"n])*)"'
    found = []
    for line in text.removesuffix("\n").split("\n"):
        if not re.fullmatch(r"# (HELP \w+ .+|TYPE \w+ gauge)", line):
            name, labels, value = re.fullmatch(r"(\w+)\{(.*)\} ([0-9.]+)", line).groups()
            assert re.fullmatch(rf"{label}(,{label})*", labels), line
            texts = {key: json.loads(f'"{text}"', strict=False) for key, text in re.findall(label, labels)}
            found.append((name.removeprefix("ckptjobs_"), texts, float(value)))
    assert len({(name, str(labels)) for name, labels, _ in found}) == len(found)
    return found


class Project:
    def __init__(self, home):
        self.home, self.manifest, self.saved = home, home / "nightly.yaml", {}
        self._saves = 0
        randomized(_model()).save_pretrained(home / "base")

    def save(self, *iterations, run="dense", tracker=True):
        """Each save has weights of its own."""
        for iteration in iterations:
            self._saves += 1
            weights = {name: t.clone() for name, t in randomized(_model(), self._saves).state_dict().items()}
            save_dcp(weights, self.source(iteration, run))
            self.saved[run, iteration] = weights
            if tracker:
                (self.home / "runs" / run / "latest_checkpointed_iteration.txt").write_text(str(iteration))

    def source(self, iteration, run="dense"):
        return self.home / "runs" / run / f"iter_{iteration:07d}"

    def output(self, iteration, run="dense"):
        return self.home / "hf" / run / f"{iteration:07d}"

    def write(self, top=None, runs=("dense",), **keys):
        """`keys` go into `defaults`. `runs` is names, or names with their own keys."""
        defaults = {"job": "fsdp-to-hf", "input": "runs/{run}", "output": "hf/{run}/{iteration:07d}"}
        defaults |= {"iterations": "all", **keys, "options": {"origin_hf_dir": "base", **keys.get("options", {})}}
        top = {"version": 1, "slurm": {"cpus": 1}, **(top or {})}
        runs = runs if isinstance(runs, dict) else {name: {} for name in runs}
        self.manifest.write_text(yaml.safe_dump(top | {"defaults": defaults, "runs": runs}, sort_keys=False))

    def __call__(self, command, *args, **flags):
        return cli(command, self.manifest, *args, **flags)

    def ok(self, command, *args, **flags):
        result = self(command, *args, **flags)
        assert result.status == 0, f"{result.out}{result.err}{self.logs()}"
        return result

    def logs(self):
        return "\n".join(path.read_text(errors="replace") for path in self.home.glob("state/*/logs/*/*.out"))

    def line(self, command, *args, **flags):
        return [sys.executable, "-m", "ckptjobs", *words(command, self.manifest, *args, **flags)]

    def start(self, command, env=None, **flags):
        """Run a command as a process of its own."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(self.line(command, **flags), env=os.environ | (env or {}), **pipes)

    def items(self, **flags):
        return json.loads(self("status", json=True, **flags).out)

    def item(self, iteration, run="dense"):
        (found,) = (item for item in self.items() if (item["run"], item["iteration"]) == (run, iteration))
        return found

    def states(self):
        return {item["iteration"]: item["state"] for item in self.items()}

    def receipt(self, iteration, run="dense"):
        return json.loads((self.output(iteration, run) / "ckptjobs.json").read_text())

    def conversions(self):
        """How many times a worker was started."""
        return self.logs().count(": fsdp-to-hf of ")

    def after_calls(self):
        log = self.home / "after.log"
        return log.read_text().splitlines() if log.exists() else []

    def alerts(self):
        """The words that each call of `RECORD_ALERT` got."""
        log = self.home / "alerts.log"
        words = log.read_text().split("\0")[:-1] if log.exists() else []
        return [tuple(words[first : first + 5]) for first in range(0, len(words), 5)]

    def history(self, **flags):
        return json.loads(self.ok("history", json=True, **flags).out)

    def assert_converted(self, *iterations, run="dense"):
        for iteration in iterations:
            assert_same_tensors(hf_weights(self.output(iteration, run)), self.saved[run, iteration])


class Gate:
    """Holds each worker after its first unit."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "closed").touch()

    def arrivals(self):
        """The pid of each worker that came -> its index in its array."""
        return {int(path.stem): path.read_text() for path in self.folder.glob("*.pid")}

    def wait_for(self, count):
        return until(lambda: len(found := self.arrivals()) >= count and found)

    def open(self):
        (self.folder / "closed").unlink(missing_ok=True)
