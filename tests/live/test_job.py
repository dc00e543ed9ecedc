import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptjobs
from ckptjobs import jobs
from ckptjobs.engine.execute import Context
from ckptjobs.jobs.broadcast_load.proof import prove
from ckptjobs.live.ranks import Ranks
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.lazy import Held
from tests.helpers import assert_refused, assert_same_tensors, cli, ok, on_ranks, save_dcp, snapshot, tiny_model, words


def trained(folder, edit=lambda state: None, **config):
    """The flags for a run whose norms are float32 and whose other weights are bfloat16, and those weights."""
    model = tiny_model(**config)
    model.config.save_pretrained(folder / "origin")
    weights = {name: t.float() if "norm" in name else t for name, t in model.state_dict().items()}
    edit(saved := dict(weights))
    save_dcp({"model_state": {"model": saved}, "optimizer": {"step": 3}}, folder / "run/iter_0000020")
    (folder / "run/latest_checkpointed_iteration.txt").write_text("20")
    return {"input_dir": folder / "run", "origin_hf_dir": folder / "origin"}, weights


def assert_saved(folder, weights, ranks):
    state = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    with pytest.warns(UserWarning):
        dcp.load({"model_state": {"model": state}}, checkpoint_id=folder, no_dist=True)
    assert_same_tensors(state, weights)
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert [entries[f"model_state.model.{name}"].properties.dtype for name in weights] == [
        t.dtype for t in weights.values()
    ]
    rows = [chunk.sizes[0] for chunk in entries["model_state.model.lm_head.weight"].chunks]
    assert rows == [len(part) for part in weights["lm_head.weight"].chunk(ranks)]
    assert sorted(path.name for path in folder.glob("*.distcp")) == [f"__{rank}_0.distcp" for rank in range(ranks)]


def test_alone_it_starts_its_ranks_and_saves_at_their_number(tmp_path):
    flags, weights = trained(tmp_path, lambda state: state.pop("lm_head.weight"), tie_word_embeddings=True)
    before = snapshot(tmp_path / "run")

    result = ok("broadcast-load", **flags, nproc=2, output_dir=tmp_path / "out")

    assert "on 2 ranks" in result.out and "peak memory" in result.out
    assert_saved(tmp_path / "out", weights, 2)
    receipt = json.loads((tmp_path / "out/ckptjobs.json").read_text())
    assert (receipt["source"]["iteration"], receipt["details"]) == (20, {"prefix": "model_state.model.", "ranks": 2})
    assert snapshot(tmp_path / "run") == before


@pytest.mark.slow
def test_under_torchrun_it_uses_the_launchers_ranks(tmp_path):
    flags, weights = trained(tmp_path)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "ckptjobs"]
    subprocess.run([*launcher, *words("broadcast-load", **flags, output_dir=tmp_path / "out")], check=True, timeout=600)
    assert_saved(tmp_path / "out", weights, 2)


def as_one_of_the_ranks(flags, out):
    if dist.get_rank():
        flags = flags | {"input_dir": out / "not mounted here"}
    foreseen = ckptjobs.convert("broadcast-load", **flags, output_dir=out, dry_run=True)
    assert foreseen is None if dist.get_rank() else ".metadata" in foreseen["files"]
    assert not out.exists()
    seen, options = [], jobs.options_of("broadcast-load").of(flags | {"output_dir": out})
    receipt = jobs.run("broadcast-load", options, Context(batch={"run": "a"}, before_publishing=seen.append))
    with pytest.raises(ckptjobs.Refusal, match="--force"):
        ckptjobs.convert("broadcast-load", **flags, output_dir=out)

    values = torch.arange(14.0).view(7, 2)
    held = distribute_tensor(values.clone(), init_device_mesh("cpu", (3,)), [Shard(0)])
    held.to_local()[0, 0] += dist.get_rank() == 2
    with pytest.raises(ckptjobs.Difference, match=r": weight on rank 2$"):
        prove(Ranks(), {"weight": held}, {"weight": Held(values.numpy(), FLOAT32)})
    return receipt and receipt.batch, len(seen)


@pytest.mark.slow
def test_rank_0_alone_reads_and_publishes_and_all_share_a_refusal_or_a_wrong_byte(tmp_path):
    flags, weights = trained(tmp_path)
    assert on_ranks(3, as_one_of_the_ranks, flags, tmp_path / "out") == [({"run": "a"}, 1), (None, 0), (None, 0)]
    assert_saved(tmp_path / "out", weights, 3)


@pytest.mark.slow
def test_without_an_output_it_proves_and_writes_nothing(tmp_path):
    flags, _ = trained(tmp_path)
    before = snapshot(tmp_path)
    assert "proved" in ok("broadcast-load", **flags).out
    assert "would be loaded on 4 ranks" in ok("broadcast-load", **flags, nproc=4, dry_run=True).out
    assert snapshot(tmp_path) == before and not dist.is_initialized()


@pytest.mark.parametrize(
    ("edit", "mention"),
    [
        (lambda state: state.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda state: state.update({"value_head.weight": torch.ones(1, 24)}), "has no value_head.weight"),
        (lambda state: state.update({"model.norm.weight": torch.ones(25)}), "[25], not [24]"),
        (lambda state: state.update({"lm_head.weight": state["lm_head.weight"] + 1}), "tie_word_embeddings"),
    ],
)
@pytest.mark.slow
def test_it_is_strict(tmp_path, edit, mention):
    flags, _ = trained(tmp_path, edit, tie_word_embeddings=True)
    assert_refused(cli("broadcast-load", **flags, nproc=2, output_dir=tmp_path / "out"), mention)
    assert not (tmp_path / "out").exists()


def wait_for(find):
    deadline = time.monotonic() + 300
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("victim", ["parent", "child"])
@pytest.mark.slow
def test_when_one_process_is_killed_the_other_ends_and_nothing_is_published(tmp_path, victim):
    line = words("broadcast-load", **trained(tmp_path)[0], nproc=2, output_dir=tmp_path / "out")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-m", "ckptjobs", *line], stderr=subprocess.PIPE, env=environment) as job:
        wait_for(lambda: list(tmp_path.glob("ckptjobs-*")))
        child = int(wait_for(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text))
        os.kill(job.pid if victim == "parent" else child, signal.SIGKILL)
        said = job.communicate(timeout=300)[1].decode()
    wait_for(lambda: has_ended(child))
    assert "Traceback" not in said and not (tmp_path / "out").exists()
    assert victim == "parent" or (job.returncode == 1 and "rank 1" in said)


def test_a_finished_checkpoint_of_another_format_is_refused_with_the_way_round(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert_refused(cli("broadcast-load", input_dir=tmp_path, origin_hf_dir=tmp_path), "no DCP", "convert --to dcp")
