"""Hundreds of nights, in which anything may happen. After each step, `status` may exit with 0 only if all is well.

The truth is the test's own record of what was saved, and the tensors in the output folders.
"""

import json
import os
import random
import shutil
from collections import Counter

import pytest
from safetensors import SafetensorError

from tests.batch.inline import DAY
from tests.helpers import bits, hf_weights, save_dcp, tiny_model

NIGHTS = 60
SIZES = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 2, "num_hidden_layers": 1, "vocab_size": 20}
HOOK = ["sh", "-c", 'test ! -e hook-fails && echo "$0" >> after.log', "{iteration}"]
MANIFESTS = {
    "all": {"keep": {"last": 2, "every": 50}, "link": "newest"},
    "no keep": {"iterations": {"every": 20}},
    "latest": {"iterations": "latest", "keep": {"last": 2}, "link": "newest"},
    "fixed": {"iterations": "latest", "output": "hf/serve"},
}


class World:
    def __init__(self, nightly, keys, seed):
        self.project, self.keys, self.rng = nightly, keys, random.Random(seed)
        self.weights = tiny_model(**SIZES).state_dict()
        shutil.rmtree(nightly.home / "base")
        tiny_model(**SIZES).save_pretrained(nightly.home / "base")
        nightly.write(after=HOOK, **keys)
        self.folder, self.away = nightly.home / "runs/dense", nightly.home / "away"
        self.count, self.head = 0, 0
        self.saves = {}  # iteration -> the number of its latest save, which is in its weights
        self.line = []  # the iterations that lead to the head
        self.damaged, self.offered, self.accepted, self.evaluated = set(), set(), set(), set()  # numbers of saves
        self.seen = Counter()

    # What is true

    def output(self, iteration):
        return self.project.home / "hf/serve" if "output" in self.keys else self.project.output(iteration)

    def held(self, folder):
        """The number of the save whose tensors the folder holds, if it is whole."""
        try:
            found = hf_weights(folder)
        except SafetensorError:
            return None
        if found.keys() != self.weights.keys() or not (folder / "config.json").exists():
            return None
        number = int(found["model.norm.weight"][0]) * 100 + int(found["model.norm.weight"][1])
        assert all(bits(found[name]).equal(bits(tensor)) for name, tensor in self.tensors(number).items())
        return number

    def tensors(self, number):
        norm = self.weights["model.norm.weight"].clone()
        norm[0], norm[1] = divmod(number, 100)
        return self.weights | {"model.norm.weight": norm}

    def has_source(self, iteration):
        return any((folder / self.project.source(iteration).name).exists() for folder in (self.folder, self.away))

    def owed(self):
        """The iterations whose outputs the manifest promises, of those that a `run` has had the chance to see."""
        line = [at for at in self.line if at % 20 == 0] if self.keys is MANIFESTS["no keep"] else self.line
        if self.keys.get("iterations") == "latest":
            line = line[-1:]
        elif "keep" in self.keys:
            line = [at for at in line if at % 50 == 0 or at == line[-1]]
        return [at for at in line if self.saves[at] in self.offered - self.accepted]

    def check(self):
        result = self.project("status", json=True)
        assert result.status in (0, 1), result.err
        self.items = json.loads(result.out)
        self.seen[result.status] += 1
        for item in self.items:
            at = item["iteration"]
            if item["state"] == "done" and at in self.line and self.has_source(at) and self.folder.exists():
                assert self.held(self.output(at)) == self.saves[at], item
        if result.status == 0:
            assert self.folder.exists()
            for at in self.owed():
                assert self.held(self.output(at)) == self.saves[at], at
                assert self.saves[at] in self.evaluated, at

    # What happens

    def save(self, damaged=False):
        self.head, self.count = self.head + 10, self.count + 1
        source = self.project.source(self.head)
        shutil.rmtree(source, ignore_errors=True)
        save_dcp(self.tensors(self.count), source, sync_files=False)
        if damaged:
            self.project.damage(self.head)
            self.damaged.add(self.count)
        self.project.wait(3600)
        self.project.touch(source)
        self.project.wait(60)
        (self.folder / "latest_checkpointed_iteration.txt").write_text(str(self.head))
        self.saves[self.head] = self.count
        self.line.append(self.head)

    def save_damaged(self):
        self.save(damaged=True)

    def roll_back(self):
        abandoned = self.line[-self.rng.randint(1, 3) :] if len(self.line) > 3 else []
        for at in abandoned:
            self.line.remove(at)
            self.head -= 10
            if self.rng.random() < 0.5:
                shutil.rmtree(self.project.source(at), ignore_errors=True)
        self.save()

    def rotate(self):
        for at in self.line[:-3]:
            shutil.rmtree(self.project.source(at), ignore_errors=True)

    def touch(self):
        self.project.touch(self.folder)

    def move(self):
        self.folder.rename(self.away)

    def harm_an_output(self):
        if outputs := sorted(
            path.parent for path in self.project.home.glob("hf/**/model.safetensors") if "kept" not in str(path)
        ):
            output = self.rng.choice(outputs[-4:])
            weights = output / "model.safetensors"
            self.rng.choice([lambda: shutil.rmtree(output), weights.unlink, lambda: os.truncate(weights, 99)])()

    def break_the_hook(self):
        (self.project.home / "hook-fails").touch()

    def run(self, **flags):
        newest = self.output(self.head)
        had_it, calls = self.held(newest) == self.saves[self.head], len(self.project.after_calls())
        said = self.project("run", **flags).out
        assert f"pruned {newest}\n" not in said
        assert not had_it or self.held(newest) == self.saves[self.head], "the newest live save's output was deleted"
        self.evaluated |= {self.saves[int(at)] for at in self.project.after_calls()[calls:]}
        self.seen["pruned"] += said.count(": pruned ")
        if self.folder.exists():
            self.offered |= {
                self.saves[at]
                for at in self.line
                if self.has_source(at) and (at == self.head or self.keys.get("iterations") != "latest")
            }
        if "link" in self.keys and self.held(newest) == self.saves[self.head] and self.folder.exists():
            assert (self.project.home / "newest").resolve() == newest

    def mend(self):
        """What an operator does in the morning: mend what can be mended, try again, and accept the rest."""
        (self.project.home / "hook-fails").unlink(missing_ok=True)
        if self.away.exists():
            self.away.rename(self.folder)
        self.run(retry=True)
        self.check()
        for item in (item for item in self.items if item["alarm"]):
            at = item["iteration"]
            if at is None:
                assert "which is gone" in item["reason"], item
                (self.project.home / "newest").unlink()
                continue
            if "for you to delete" in item["reason"]:
                shutil.rmtree(item["output"])
                continue
            is_sound = at in self.line and self.has_source(at) and self.saves[at] not in self.damaged
            assert not is_sound, f"a false alarm: {item}"
            self.project.ok("skip", "dense", at)
            self.accepted.add(self.saves[at])
        self.run()
        assert self.project.is_well()

    def night(self):
        events = {self.save: 10, self.save_damaged: 1.5, self.roll_back: 2, self.rotate: 4, self.touch: 1}
        events |= {self.move: 0.7, self.harm_an_output: 2, self.break_the_hook: 0.7}
        for event in self.rng.choices(list(events), list(events.values()), k=self.rng.randint(1, 3)):
            if self.folder.exists():
                yield event
        yield self.run
        if any(item["alarm"] for item in self.items) and self.rng.random() < 0.6:
            yield self.mend
        self.project.wait(DAY)


@pytest.mark.parametrize("name", MANIFESTS)
def test_status_exits_with_0_only_if_every_output_is_there_and_up_to_date(nightly, name):
    world = World(nightly, MANIFESTS[name], seed=f"{name} {os.environ.get('NIGHTS_SEED', '')}")
    world.save()
    steps = []
    try:
        for _ in range(NIGHTS):
            for step in world.night():
                steps.append(step.__name__)
                step()
                steps[-1] += f" {world.head}"
                world.check()
    except AssertionError as error:
        raise AssertionError(f"after {steps[-12:]}:\n{nightly('status', all=True).out}") from error
    assert min(world.seen[0], world.seen[1]) > NIGHTS // 4
    assert world.seen["pruned"] or "keep" not in MANIFESTS[name]
