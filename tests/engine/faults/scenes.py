"""For each job that writes: two inputs of different weights, the command line that converts either, and a judge.

The judge holds an output to the model that was saved. No input and no right answer comes from ckptjobs.
"""

import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tests.engine.faults.injection import Run
from tests.helpers import assert_same_tensors, hf_weights, ok, save_dcp, snapshot, tiny_model, words
from tests.targets.migrate import adam
from tests.targets.migrate.saving import save_legacy_run, trained
from tests.trainers.megatron.writer import EMBEDDING, OUTPUT, save_megatron
from tests.trainers.megatron_llm import saving as megatron_llm
from tests.trainers.megatron_llm.comparing import assert_same_trees
from tests.trainers.sat import saving as sat


def _llama(seed):
    return tiny_model(seed=seed, intermediate_size=40, head_dim=6)


def _hf(folder, seed):
    _llama(seed).save_pretrained(folder)


def _dcp(folder, seed):
    save_dcp({"model": _llama(seed).state_dict()}, folder, thread_count=2)


def _megatron(folder, seed):
    save_megatron(_llama(seed), folder, format="legacy", tp=2)


def _trained(seed):
    return trained(_llama(seed))


def _megatron_run(folder, seed):
    save_legacy_run(*_trained(seed), folder)


def _sat(folder, seed):
    sat.save_sat(folder, tp=2, iteration=seed, model=sat.Model(seed=seed))


def _megatron_llm(folder, seed):
    megatron_llm.save_megatron_llm(folder, iteration=seed, model=megatron_llm.Model(seed=seed))


def _load_dcp(folder):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}
    loaded = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in tensors.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    return loaded


def _megatron_weights(run):
    """By rank and name, in either format, without the rows that pad the vocabulary."""
    ranks = {path.parent.name: torch.load(path, weights_only=False)["model"] for path in run.glob("*/mp_rank_*/*.pt")}
    for index in run.glob("*/.metadata"):
        ranks["all"] = _load_dcp(index.parent)
    vocabulary = _llama(0).config.vocab_size
    return {
        (rank, name): tensor[:vocabulary] if name in (EMBEDDING, OUTPUT) else tensor
        for rank, held in ranks.items()
        for name, tensor in held.items()
        if "_extra_state" not in name
    }


def _judge_hf(out, seed):
    assert_same_tensors(hf_weights(out), _llama(seed).state_dict())


def _judge_dcp(out, seed):
    assert_same_tensors(_load_dcp(out), _llama(seed).state_dict())


def _judge_broadcast(out, seed):
    assert_same_tensors(_load_dcp(out), {f"model.{name}": t for name, t in _llama(seed).state_dict().items()})


def _judge_megatron(**layout):
    def judge(out, seed):
        want = save_megatron(_llama(seed), out.parent.parent / f"want{seed}", **layout)
        assert_same_tensors(_megatron_weights(out), _megatron_weights(want))

    return judge


def _judge_resumed(out, seed):
    adam.assert_resumes_as(out, *_trained(seed), _llama(0).float())


def _judge_sat(out, seed):
    assert_same_trees(sat.load_ranks(out), sat.Model(seed=seed).ranks(4))


def _judge_megatron_llm(out, seed):
    want = megatron_llm.rank_trees(megatron_llm.Model(seed=seed), tp=2, pairs=True, iteration=seed)
    assert_same_trees(megatron_llm.load_trees(out), want)


# job -> (makes an input, the flag that names it, further flags, judges an output)
JOBS = {
    "convert": (_megatron, "input_dir", {"origin_hf_dir": "origin", "to": "dcp"}, _judge_dcp),
    "migrate": (_megatron_run, "input_dir", {"origin_hf_dir": "origin", "to": "dcp"}, _judge_resumed),
    "fsdp-to-hf": (_dcp, "input_dir", {"origin_hf_dir": "origin", "max_shard_size": "12kB"}, _judge_hf),
    "megatron-to-hf": (_megatron, "load", {"hf_checkpoint": "origin", "max_shard_size": "12kB"}, _judge_hf),
    "hf-to-megatron": (_hf, "input_dir", {"format": "legacy", "target_pp": 3}, _judge_megatron(format="legacy", pp=3)),
    "hf-to-dcp": (_hf, "input_dir", {}, _judge_dcp),
    "megatron-reshard": (_megatron, "input_dir", {"format": "torch_dist"}, _judge_megatron(format="torch_dist")),
    "sat-reshard": (_sat, "input_folder", {"target_tp": 4}, _judge_sat),
    "permute-qkv": (_megatron_llm, "input_dir", {}, _judge_megatron_llm),
    "broadcast-load": (_dcp, "input_dir", {"origin_hf_dir": "origin"}, _judge_broadcast),
}
# The receipt holds file times, and torch puts a random id in the index of a DCP that it saves.
_VARYING = {"broadcast-load": ("ckptjobs.json", ".metadata")}


@dataclass
class Scene:
    """`out` holds the old input's result, and the job under test is to replace that with the new input's."""

    job: str
    root: Path

    def __post_init__(self):
        make, _, _, judge = JOBS[self.job]
        _hf(self.root / "origin", seed=0)
        self.out = self.root / "outputs" / "out"
        self.inputs, self.right = {}, {}
        for which, seed in {"old": 1, "new": 2}.items():
            self.inputs[which] = self.root / f"in{seed}"
            make(self.inputs[which], seed)
            self.clean = self.run(which)
            assert self.clean.result.status == 0, self.clean.result.err
            judge(self.out, seed)
            self.right[which] = self._contents()
            if which == "old":
                shutil.copytree(self.out, self.root / "old output")
        assert self.right["old"] != self.right["new"]
        shutil.copytree(self.inputs["new"], self.root / "new input")
        self._input = snapshot(self.inputs["new"])

    def words(self, which="new", force=True):
        _, input_flag, flags, _ = JOBS[self.job]
        flags = {key: self.root / value if value == "origin" else value for key, value in flags.items()}
        flags["output_folder" if self.job == "sat-reshard" else "output_dir"] = self.out
        flags["overwrite_ok" if self.job == "permute-qkv" else "force"] = force
        return words(self.job, **{input_flag: self.inputs[which]}, **flags)

    def run(self, which="new", fault=None, kill_after=None, force=True):
        return Run(self.words(which, force), self.root, fault).wait(kill_after)

    def suffer(self, fault):
        """Convert the new input under the fault, which must fire. Gives the result, or None after a kill."""
        run = self.run(fault=fault)
        assert run.fired, fault
        return run.result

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
