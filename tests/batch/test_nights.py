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

NIGHTS = int(os.environ.get("NIGHTS", 30))
SIZES = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 2, "num_hidden_layers": 1, "vocab_size": 20}
_SCRIPT = 'test ! -e hook-fails && echo "$0" >> after.log && (test ! -e hook-writes || touch "$1/score")'
HOOK = ["sh", "-c", _SCRIPT, "{iteration}", "{output}"]
SECOND = {"job": "convert", "input": "hf/dense/{iteration:07d}", "output": "second/{iteration}", "after": None}
MANIFESTS = {
    "all": {"keep": {"last": 2, "every": 50}, "link": "newest"},
    "no keep": {"iterations": {"every": 20}},
    "latest": {"iterations": "latest", "keep": {"last": 2}, "link": "newest"},
    "fixed": {"iterations": "latest", "output": "hf/serve"},
    "no tracker": {"keep": {"last": 1}, "link": "newest"},
    "chain": {"keep": {"last": 1}, "runs": {"dense": {}, "second": SECOND}},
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
        self.archive, self.has_tracker = nightly.home / "archive", keys is not MANIFESTS["no tracker"]
        self.archive.mkdir()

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
            line = [at for at in line if at % self.keys["keep"].get("every", 1 + self.head) == 0 or at == line[-1]]
        return [at for at in line if self.saves[at] in self.offered - self.accepted]

    def converted(self):
        """Of the newest iterations that lead to the head, those that have the right output."""
        return {at for at in self.line[-30:] if self.held(self.output(at)) == self.saves[at]}

    def with_a_place(self, iterations):
        if "keep" not in self.keys:
            return {max(iterations)} if iterations and "output" in self.keys else iterations
        every, newest = self.keys["keep"].get("every"), sorted(iterations)[-self.keys["keep"]["last"] :]
        return {at for at in iterations if at in newest or (every and at % every == 0)}

    def check(self):
        result = self.project("status", json=True)
        assert result.status in (0, 1), result.err
        self.items = json.loads(result.out)
        self.seen[result.status] += 1
        for item in self.items:
            at = item["iteration"]
            is_recent = at in self.line[-30:] and item["run"] == "dense"
            if item["state"] == "done" and is_recent and self.has_source(at) and self.folder.exists():
                assert self.held(self.output(at)) == self.saves[at], item
        if result.status == 0:
            assert self.folder.exists()
            for at in self.owed():
                assert self.held(self.output(at)) == self.saves[at], at
                assert self.saves[at] in self.evaluated, at
            for at in self.line if self.keys is MANIFESTS["no keep"] else ():
                is_lost = at % 20 == 0 and not self.has_source(at) and not self.output(at).exists()
                assert not is_lost or self.saves[at] in self.accepted, at

    # What happens

    def save(self, damaged=False, diverged=False):
        self.head, self.count = self.head + 10, self.count + 1
        source = self.project.source(self.head)
        shutil.rmtree(source, ignore_errors=True)
        tensors = self.tensors(self.count)
        if diverged:
            tensors["lm_head.weight"] = tensors["lm_head.weight"] * float("nan")
        save_dcp(tensors, source, sync_files=False)
        if damaged:
            self.project.damage(self.head)
        if damaged or diverged:
            self.damaged.add(self.count)
        self.project.wait(3600)
        self.project.touch(source)
        self.project.wait(60)
        if self.has_tracker:
            (self.folder / "latest_checkpointed_iteration.txt").write_text(str(self.head))
        self.saves[self.head] = self.count
        self.line.append(self.head)

    def save_damaged(self):
        self.save(damaged=True)

    def diverge(self):
        self.save(diverged=True)

    def stop_cron(self):
        for _ in range(2):
            self.save()
            self.project.wait(2.1 * DAY)
        assert not self.project.is_well()

    def roll_back(self):
        abandoned = self.line[-self.rng.randint(1, 3) :] if len(self.line) > 3 else []
        for at in abandoned:
            self.line.remove(at)
            self.head -= 10
            shutil.rmtree(self.archive / str(at), ignore_errors=True)
            if self.rng.random() < 0.5 or not self.has_tracker:
                shutil.rmtree(self.project.source(at), ignore_errors=True)
        self.save(diverged=self.rng.random() < 0.15)

    def rotate(self):
        for at in filter(self.has_source, self.line[:-3] if self.has_source(self.head) else ()):
            shutil.rmtree(self.archive / str(at), ignore_errors=True)
            self.project.source(at).rename(self.archive / str(at))

    def copy_back(self):
        """An old save returns with new times, and now and then scratch has just been purged of the newest."""
        archived = [at for at in self.line[-12:] if (self.archive / str(at)).exists() and not self.has_source(at)]
        if archived:
            at = self.rng.choice(archived)
            shutil.copytree(self.archive / str(at), self.project.source(at))
            self.project.touch(self.project.source(at))
            for later in self.line[self.line.index(at) + 1 :] if self.rng.random() < 0.5 else ():
                shutil.rmtree(self.project.source(later), ignore_errors=True)

    def touch_an_old_save(self):
        if present := list(filter(self.has_source, self.line[:-1])):
            self.project.touch(self.project.source(self.rng.choice(present)))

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

    def let_the_hook_write(self):
        (self.project.home / "hook-writes").touch()

    def run(self, **flags):
        before = self.converted()
        newest = self.output(self.head)
        had_it, calls = self.held(newest) == self.saves[self.head], len(self.project.after_calls())
        said = self.project("run", **flags).out
        assert f"pruned {newest}\n" not in said
        assert not had_it or self.held(newest) == self.saves[self.head], "the newest live save's output was deleted"
        after = self.converted()
        lost = self.with_a_place(before | after) - after
        assert not lost, f"the outputs of {lost} were deleted, although `keep` should hold them"
        self.evaluated |= {self.saves[int(at)] for at in self.project.after_calls()[calls:]}
        self.seen["pruned"] += said.count(": pruned ")
        if self.folder.exists():
            self.offered |= {
                self.saves[at]
                for at in self.line
                if self.has_source(at) and (at == self.head or self.keys.get("iterations") != "latest")
            }
        has_newest = self.held(newest) == self.saves[self.head] and self.folder.exists()
        if "link" in self.keys and has_newest and self.has_tracker:
            assert (self.project.home / "newest").resolve() == newest
        if "link" in self.keys and (served := self.held(self.project.home / "newest")):
            assert served not in self.damaged
        if "runs" in self.keys and has_newest:
            assert self.held(self.project.home / f"second/{self.head}") == self.saves[self.head]
        holders = {at for at in after if self.saves[at] in self.evaluated}
        surplus = holders - self.with_a_place(holders) if "keep" in self.keys and self.has_tracker else set()
        if any((self.output(at) / "score").exists() and self.saves[at] not in self.accepted for at in surplus):
            self.seen["undeletable"] += 1
            assert not self.project.is_well()

    def mend(self):
        """What an operator does in the morning: mend what can be mended, try again, and accept the rest."""
        for path in [*self.project.home.glob("hook-*"), *self.project.home.glob("hf/**/score")]:
            path.unlink()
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
            is_superseded = "output" in self.keys and at != self.head  # its failure shows until another is converted
            assert is_superseded or not is_sound, f"a false alarm: {item}"
            self.project.ok("skip", item["run"], at)
            self.accepted.add(self.saves[at])
        self.run()
        assert self.project.is_well()

    def night(self):
        events = {self.save: 10, self.save_damaged: 1.5, self.roll_back: 2, self.rotate: 4, self.touch: 1}
        events |= {self.move: 0.7, self.harm_an_output: 2, self.break_the_hook: 0.7}
        events |= {self.copy_back: 2, self.touch_an_old_save: 1, self.diverge: 1, self.stop_cron: 0.5}
        events |= {self.let_the_hook_write: 0.7}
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
