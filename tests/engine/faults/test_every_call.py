"""Whichever file-system call fails, nothing is lost, and the next run finishes the job. `-s` prints the counts."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.batch.project import REPOSITORY
from tests.engine.faults.every_call import contents
from tests.helpers import assert_same_tensors, hf_weights, ok, save_dcp, tiny_model, words


class Scene:
    """Three saves. `right[step]` is an output whose tensors are those of the model that was saved."""

    def __init__(self, root):
        self.root, self.outputs, self.right = root, root / "outputs", {}
        sizes = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 2, "num_hidden_layers": 1, "vocab_size": 20}
        tiny_model(**sizes).save_pretrained(root / "inputs/origin")
        (root / "inputs/origin/generation_config.json").unlink()
        for step in (1, 2, 3):
            weights = tiny_model(seed=step, **sizes).state_dict()
            save_dcp(weights, root / f"inputs/run/step_{step}")
            ok(*self.convert(step))
            assert_same_tensors(hf_weights(self.outputs / "out"), weights)
            self.right[step] = contents(self.outputs / "out")
        shutil.rmtree(self.outputs / "out")

    def convert(self, step):
        folders = {"input_dir": self.root / f"inputs/run/step_{step}", "origin_hf_dir": self.root / "inputs/origin"}
        return words("fsdp-to-hf", **folders, output_dir=self.outputs / "out", force=True, workers=1)

    def add_results(self, output):
        (output / "evals").mkdir()
        (output / "evals/results.json").write_text("three days of work")
        return contents(output)

    def sweep(self, line, status, *states):
        """A fault may leave any of the states. The last is where the command ends."""
        inputs = {"inputs": contents(self.root / "inputs")}
        allowed = [inputs | {f"outputs/{name}": held for name, held in state.items()} for state in states]
        scene = {"root": str(self.root), "words": line, "status": status, "allowed": allowed, "finished": allowed[-1]}
        driver = [sys.executable, "-m", "tests.engine.faults.every_call", json.dumps(scene)]
        counts = json.loads(subprocess.check_output(driver, cwd=REPOSITORY))
        print(counts)
        assert {"stat", "lstat", "listdir", "open", "read"} <= set(counts["kinds"])
        return counts


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path / "project")


def test_a_forced_conversion_leaves_the_old_output_or_the_new_one(scene):
    ok(*scene.convert(1))
    counts = scene.sweep(scene.convert(2), 0, {"out": scene.right[1]}, {"out": scene.right[2]})
    assert {"preadv", "pwrite", "fsync", "mkdir", "rename", "unlink", "rmdir"} <= set(counts["kinds"])


def test_a_forced_conversion_never_takes_the_users_files_for_absent(scene):
    ok(*scene.convert(1))
    scene.sweep(scene.convert(2), 2, {"out": scene.add_results(scene.outputs / "out")})


def test_a_run_with_keep_deletes_only_its_own_and_only_when_the_new_output_is_whole(scene):
    run = {"job": "fsdp-to-hf", "input": "../inputs/run", "output": "{iteration}", "slurm": {"retries": 0}}
    run["options"] = {"origin_hf_dir": "../inputs/origin", "workers": 1}
    manifest = scene.outputs / "m.yaml"
    manifest.write_text(json.dumps({"version": 1, "runs": {"a": run | {"iterations": [1, 2]}}}))
    ok("run", manifest)
    manifest.write_text(json.dumps({"version": 1, "runs": {"a": run | {"iterations": "all", "keep": {"last": 1}}}}))
    theirs = scene.add_results(scene.outputs / "1")

    scene.sweep(
        words("run", manifest, retry=True),
        0,
        {"1": theirs, "2": scene.right[2], "3": None},
        {"1": theirs, "2": scene.right[2], "3": scene.right[3]},
        {"1": theirs, "2": None, "3": scene.right[3]},
    )
