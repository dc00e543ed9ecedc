"""For each job that writes: two inputs of different weights, and the command line that converts either."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.faults.injection import Run
from tests.helpers import assert_same_tensors, hf_weights, ok, randomized, save_dcp, snapshot, tiny_model, words
from tests.qkv import saving as megatron_llm
from tests.sat import saving as sat


def _llama(root, seed):
    model = randomized(tiny_model(intermediate_size=40, head_dim=6), seed)
    model.save_pretrained(root / f"hf{seed}")
    return model, root / f"hf{seed}"


def _dcp(root, seed):
    return save_dcp({"model": _llama(root, seed)[0].state_dict()}, root / f"in{seed}", thread_count=2)


def _megatron(root, seed):
    ok("hf-to-megatron", input_dir=_llama(root, seed)[1], output_dir=root / f"in{seed}", format="legacy", target_tp=2)
    return root / f"in{seed}"


def _sat(root, seed):
    sat.save_sat(root / f"in{seed}", tp=2, iteration=seed)
    return root / f"in{seed}"


def _megatron_llm(root, seed):
    megatron_llm.save_megatron_llm(root / f"in{seed}", iteration=seed)
    return root / f"in{seed}"


# job -> (makes an input, the flag that names it, further flags)
JOBS = {
    "fsdp-to-hf": (_dcp, "input_dir", {"origin_hf_dir": "hf1", "max_shard_size": "12kB"}),
    "megatron-to-hf": (_megatron, "load", {"hf_checkpoint": "hf1", "max_shard_size": "12kB"}),
    "hf-to-megatron": (lambda root, seed: _llama(root, seed)[1], "input_dir", {"format": "legacy", "target_pp": 3}),
    "hf-to-dcp": (lambda root, seed: _llama(root, seed)[1], "input_dir", {}),
    "megatron-reshard": (_megatron, "input_dir", {"format": "torch_dist"}),
    "sat-reshard": (_sat, "input_folder", {"target_tp": 4}),
    "permute-qkv": (_megatron_llm, "input_dir", {}),
    "broadcast-load": (_dcp, "input_dir", {"origin_hf_dir": "hf1"}),
}
# The receipt holds file times, and torch puts a random id in the index of a DCP that it saves.
_VARYING = {"broadcast-load": ("ckptjobs.json", ".metadata")}


@dataclass
class Scene:
    """`out` holds the old input's result, and the job under test is to replace that with the new input's."""

    job: str
    root: Path

    def __post_init__(self):
        make, _, _ = JOBS[self.job]
        self.inputs = {"old": make(self.root, 1), "new": make(self.root, 2)}
        self.out = self.root / "outputs" / "out"
        self.right = {}
        for which in self.inputs:
            self.clean = self.run(which)
            assert self.clean.result.status == 0, self.clean.result.err
            self.right[which] = self._contents()
            if which == "old":
                shutil.copytree(self.out, self.root / "old output")
        assert self.right["old"] != self.right["new"]
        if self.job.endswith("to-hf"):
            assert_same_tensors(hf_weights(self.out), hf_weights(self.root / "hf2"))
        shutil.copytree(self.inputs["new"], self.root / "new input")
        self._input = snapshot(self.inputs["new"])

    def words(self, which="new", force=True):
        _, input_flag, flags = JOBS[self.job]
        flags = {key: self.root / value if value == "hf1" else value for key, value in flags.items()}
        flags["output_folder" if self.job == "sat-reshard" else "output_dir"] = self.out
        flags["overwrite_ok" if self.job == "permute-qkv" else "force"] = force
        return words(self.job, **{input_flag: self.inputs[which]}, **flags)

    def run(self, which="new", fault=None, kill_after=None, force=True):
        return Run(self.words(which, force), self.root, fault).wait(kill_after)

    def reset(self, with_old=True):
        shutil.rmtree(self.out.parent, ignore_errors=True)
        self.out.parent.mkdir()
        if with_old:
            shutil.copytree(self.root / "old output", self.out)

    def restore_input(self):
        shutil.copytree(self.root / "new input", self.inputs["new"], dirs_exist_ok=True)

    def _contents(self):
        return snapshot(self.out, _VARYING.get(self.job, ("ckptjobs.json",)))

    def state(self):
        """`absent`, `old` or `new`. Anything else is a failure, as is a changed input."""
        assert snapshot(self.inputs["new"]) == self._input
        if not self.out.exists():
            return "absent"
        ok("verify", self.out)
        return {str(right): which for which, right in self.right.items()}[str(self._contents())]

    def assert_the_next_run_finishes(self):
        result = self.run().result
        assert result.status == 0, result.err
        assert self.state() == "new"
        assert [path.name for path in self.out.parent.iterdir()] == ["out"]
        return result
