"""Every kind of job, from a manifest, on Slurm."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.batch.cluster.conftest import box
from tests.batch.project import until
from tests.helpers import assert_same_tensors, hf_weights, tiny_model
from tests.trainers.megatron.writer import on_disk, save_megatron
from tests.trainers.megatron_llm import saving as qkv
from tests.trainers.megatron_llm.comparing import assert_same_trees
from tests.trainers.sat import saving as sat


def test_one_manifest_runs_the_four_conversions_on_the_gpu_partition(project):
    runs, model = project.home / "runs", tiny_model(seed=77)
    project.save(100)
    save_megatron(model, runs / "mega", 200, format="legacy", tp=2)
    sat.save_sat(runs / "glm", tp=3, iteration=300)
    qkv.save_megatron_llm(runs / "falcon", tp=2, iteration=400)
    project.manifest.write_text("""
        version: 1
        slurm: {partition: gpu, gpus: 1, cpus: 1, mem: 2G, time: 0:10:00, max_parallel: 3}
        defaults:
          input: runs/{run}
          output: hf/{run}/{iteration:07d}
          verify: true
          after: [sh, -c, 'echo "$CUDA_VISIBLE_DEVICES" >> after.log']
        runs:
          dense: {job: fsdp-to-hf, options: {origin_hf_dir: base}}
          mega: {job: megatron-to-hf, options: {hf_checkpoint: base}}
          glm: {job: sat-reshard, target_tp: [4, 2], output: "sat/tp{target_tp}"}
          falcon: {job: permute-qkv, output: permuted}
    """)

    assert project.ok("submit", wait=True).out.splitlines()[-1] == "5 done"

    project.assert_converted(100)
    assert_same_tensors(hf_weights(project.output(200, "mega")), on_disk(model))
    for tp in (4, 2):
        for got, want in zip(sat.load_ranks(project.home / f"sat/tp{tp}"), sat.Model().ranks(tp), strict=True):
            assert_same_tensors(got, want)
    permuted = qkv.rank_trees(qkv.Model(), tp=2, pairs=True, iteration=400)
    assert_same_trees(qkv.load_trees(project.home / "permuted"), permuted)
    assert [gpu in ("0", "1") for gpu in project.after_calls()] == [True] * 5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("runtime", "tasks_per_node"), [(None, 2), ("apptainer", 1)])
def test_broadcast_load_runs_on_both_nodes(project, runtime, tasks_per_node):
    project.save(100)
    ranks = {"nodes": 2, "tasks_per_node": tasks_per_node, "retries": 0}
    project.write({"container": runtime and box(runtime)}, job="broadcast-load", slurm=ranks)

    project.ok("submit")
    until(lambda: (project.item(100)["reason"] or "").startswith("on 127.0.0.[1-2]"), seconds=60)
    project.ok("submit", wait=True)

    (index,) = project.output(100).rglob(".metadata")
    assert len(list(index.parent.glob("*.distcp"))) == 2 * tasks_per_node
    loaded = {name: torch.zeros_like(tensor) for name, tensor in project.saved["dense", 100].items()}
    dcp.load(loaded, checkpoint_id=index.parent, no_dist=True)
    assert_same_tensors(loaded, project.saved["dense", 100])


def test_docker_is_refused_gpus_on_several_nodes(project):
    project.save(100)
    ranks = {"nodes": 2, "partition": "gpu", "gpus": 1}
    project.write({"container": {"runtime": "docker", "image": "app"}}, job="broadcast-load", slurm=ranks)

    project("submit", wait=True)

    assert project.item(100)["state"] == "refused" and "each node's GPUs" in project.item(100)["reason"]
